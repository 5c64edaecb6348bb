"""Calls that a lookup makes again for their results, since their code can't be traced or may not
run: a cached function, or a question about the machine such as `os.path.exists`."""

import contextlib
import importlib.machinery
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from megaaot.torch._calls.trees import field_name
from megaaot.torch._key import natives, values
from megaaot.torch._key.walk import Walker

# Inference mode, grad mode, and for each kind of device autocast's type, or None if it is off.
Modes = tuple[bool, bool, tuple[torch.dtype | None, ...]]

_DEVICES = ("cuda", "cpu")
_COMPARED_BY_VALUE = (*natives.SCALARS, torch.dtype, importlib.machinery.ModuleSpec)


def current_modes() -> Modes:
    types = [
        torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in _DEVICES
    ]
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), tuple(types)


@contextlib.contextmanager
def _under(modes: Modes) -> Iterator[None]:
    is_inference, has_grad, types = modes
    with contextlib.ExitStack() as entered:
        entered.enter_context(torch.inference_mode(is_inference))
        entered.enter_context(torch.set_grad_enabled(has_grad))
        for device, dtype in zip(_DEVICES, types, strict=True):
            if dtype is not None or torch.is_autocast_enabled(device):
                entered.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        yield


class Question(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # A lookup may be what fills a function's cache, so it calls it as the step would have.
    modes: Modes | None
    line: str = ""

    def answer(self) -> Any:
        """The result of the call, or the class of the error that it raises."""
        try:
            with contextlib.nullcontext() if self.modes is None else _under(self.modes):
                return self.function(*self.args, **self.kwargs)
        except Exception as error:
            return type(error)

    def to_json(self, known: Callable[[Any], values.Tree | None]) -> list[values.Tree]:
        """Raises values.UnstorableError. Leaves out the modes if the answer is a number or a name:
        they can't change that, and entering them costs time at each call."""
        has_modes = self.modes is not None and not isinstance(self.answer(), natives.SELF_EVIDENT)
        parts = self.function, self.args, self.kwargs, self.modes if has_modes else None
        return [values.encode(part, known) for part in parts]


def _are_equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _COMPARED_BY_VALUE and bool(a == b))


def take(walker: Walker, tree: list[values.Tree]) -> None:
    """Asks a read list's question. The list may be another program's, and name what isn't here."""
    known = {"object": walker.objects.__getitem__}

    def answer() -> Any:
        try:
            return Question(*(values.decode(part, known) for part in tree)).answer()
        except Exception as error:
            return type(error)

    first = answer()
    walker.guard.probes.append(lambda: _are_equal(answer(), first))
    name = ".".join(tree[0][1:]).removesuffix(":cache")
    given = [*tree[1][1:], *tree[2][1:]]
    shown = ",".join(str(one[-1] if isinstance(one, list) else one) for one in given)
    walker.add(f"{field_name(name)}({field_name(shown)[:200]})", first)
