"""`megaaot.torch.compile`: torch.compile, put off until the model is really called.

Calling torch.compile imports Inductor, which takes most of a second. A hit never calls the
model, so it needn't pay that. The key has the arguments, and never sees what they make.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import UsageError
from megaaot.torch import _compat, _settings
from megaaot.torch._compat import patches

F = TypeVar("F", bound=Callable[..., Any])
Options = dict[str, Any]

# A recording is a graph already, and can't hold Inductor's own.
_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_CALL = "_megaaot_call"

_function_options = WeakIdKeyDictionary()


class _Call:
    """Compiles at its first call. A copy, or one that is unpickled, starts afresh."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._made: tuple[Any, Callable[..., Any]] | None = None

    def __reduce__(self) -> Any:
        return _Call, (self.options,)

    def __call__(self, original: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        if self._made is None or self._made[0] is not original:
            # Calls PyTorch's own function. A wrapper such as Lightning's would run inside the
            # traced step, where the key can't find it, and the step would be refused.
            compiled = inspect.unwrap(torch.compile)(original, **self.options)
            # The hooks that count are those of `Compiled`, so PyTorch's wrapper isn't called.
            self._made = original, compiled.forward if isinstance(compiled, Module) else compiled
        return self._made[1](*args, **kwargs)


class Compiled(Module):
    """Stands for a module as torch.compile's wrapper does, with the same `state_dict`."""

    def __init__(self, module: Module, options: Options) -> None:
        super().__init__()
        _compat.children_of(self)[_compat.COMPILED_CHILD] = module
        vars(self)[_CALL] = _Call(options)
        del vars(self)["training"]

    def _inner(self) -> Any:
        return _compat.children_of(self)[_compat.COMPILED_CHILD]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[_CALL](self._inner(), args, kwargs)

    def _is_own(self, name: str) -> bool:
        """The class's names include __class__, which fully_shard assigns."""
        is_ready = _CALL in vars(self)
        is_named = name in (*vars(self), _compat.COMPILED_CHILD) or hasattr(type(self), name)
        return not is_ready or is_named

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if self._is_own(name) else getattr(self._inner(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self._inner(), name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self._inner(), name)

    def __len__(self) -> int:
        return len(self._inner())

    def __bool__(self) -> bool:
        return bool(self._inner())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner())


def options_of(value: object) -> Options | None:
    """The arguments that `compile` made this module or function with, or None if it didn't."""
    options: Options | None = (
        vars(value)[_CALL].options if isinstance(value, Compiled) else _function_options.get(value)
    )
    return options


@overload
def compile(model: F, **options: Any) -> F: ...
@overload
def compile(model: None = None, **options: Any) -> Callable[[F], F]: ...
def compile(model: Any = None, **options: Any) -> Any:
    """Takes the place of torch.compile, with the same arguments. None of that is done on a hit.

    The modes that make CUDA graphs are taken without them, since a recording is a graph already.
    """
    try:
        inspect.signature(torch.compile).bind(model, **options)
    except TypeError as error:
        raise UsageError(
            f"megaaot.torch.compile takes torch.compile's arguments, and {error}"
        ) from None
    if _settings.is_disabled():
        return torch.compile(model, **options)
    if model is None:
        return functools.partial(compile, **options)
    if not callable(model):
        raise UsageError(f"only a module or a function can be compiled, not {type(model).__name__}")
    patches.patch_as_compile_does()
    if options.get("mode") in _WITHOUT_GRAPHS:
        options["mode"] = _WITHOUT_GRAPHS[options["mode"]]
    if isinstance(model, Module):
        return Compiled(model, options)
    call = _Call(options)

    @functools.wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call(model, args, kwargs)

    _function_options[compiled] = options
    return compiled
