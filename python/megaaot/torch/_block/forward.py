"""What takes the place of a module's `forward`: it finds the bundle for each call."""

import collections
import itertools
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

from megaaot._errors import UsageError
from megaaot._handles import Arena, Request, Scalar
from megaaot.torch import _finder, _settings, _tensors
from megaaot.torch._block import key, launch, record
from megaaot.torch._block.passes import Subject
from megaaot.torch._call import Call, parameter_names

M = TypeVar("M", bound=torch.nn.Module)

_C: Any = torch._C
# Training, evaluation and a reentrant checkpoint's first pass each have a key, and alternate.
_KEYS_KEPT = 4

# Past the last they are used again, which costs time and nothing else.
_own_areas = itertools.cycle(range(1, 256))
_arenas: "weakref.WeakValueDictionary[object, Arena]" = weakref.WeakValueDictionary()
_loaded: "weakref.WeakValueDictionary[str, launch.Loaded]" = weakref.WeakValueDictionary()


def _arena_for(device: torch.device, slot: int | None) -> Arena:
    """It has no state: a block's tensors stay where PyTorch keeps them."""
    arena = _arenas.get((device, slot))
    if arena is None:
        arena = _arenas[device, slot] = Arena([], slot)
        arena.move(0)
    return arena


def _is_checkpointed() -> bool:
    """Or in any other way asked to keep little for the backward pass."""
    has_hooks = _C._autograd._top_saved_tensors_default_hooks(True) is not None
    return has_hooks or bool(_C._current_graph_task_id() != -1)


class Forward:
    def __init__(
        self,
        module: torch.nn.Module,
        own: Callable[..., Any] | None,
        name: str,
        config: dict[str, Any],
        on_miss: str,
        slot: int | None,
    ) -> None:
        self._arguments = (module, own, name, config, on_miss, slot)
        self._module, self._own, self._name, self._config, _, self._slot = self._arguments
        self._on_miss = _settings.miss_policy(on_miss)
        self._names = parameter_names(self.__wrapped__)
        self._area = next(_own_areas)
        self._recent: collections.deque[key.Contents] = collections.deque(maxlen=_KEYS_KEPT)
        self._changes = _finder.Changes()
        self._by_call: dict[object, launch.Loaded | None] = {}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or types.MethodType(type(self._module).forward, self._module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a block of its own, on its own weights."""
        return Forward, self._arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _C._len_torch_dispatch_stack():
            raise UsageError(
                f"the block '{self._name}' is called under a TorchDispatchMode, such as selective "
                "checkpointing, which can't see into a graph; use plain checkpointing"
            )
        contents, call = self._refresh(), Call(self._names, args, kwargs)
        self._changes.calls += 1
        subject = Subject(self._module, self.__wrapped__, call, contents, self._take, None)
        tensors = subject.tensors()
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors.values()):
            subject.area = launch.SHARED_AREA if _is_checkpointed() else self._area
        known = (contents.survey.identity, call.signature, subject.area)
        if known not in self._by_call:
            self._by_call[known] = self._find(subject)
        loaded = self._by_call[known]
        if loaded is None:
            return subject.forward(*args, **kwargs)
        for name in contents.overlapping & loaded.changed.keys():
            raise UsageError(
                f"the block changes {name}, which shares memory with another of its tensors; "
                "give it memory of its own"
            )
        return loaded(tensors)

    def _take(self) -> key.Contents:
        return key.take(self._module, self._own, self._config)

    def _refresh(self) -> key.Contents:
        for contents in self._recent:
            if contents.survey.watch.holds():
                return contents
        taken = self._take()
        # One that holds replaced tensors would keep their memory.
        ids = [*map(id, (taken.parameters | taken.others).values())]
        for old in list(self._recent):
            if [*map(id, (old.parameters | old.others).values())] != ids:
                self._recent.remove(old)
        self._recent.appendleft(taken)
        return taken

    def _fields(self, subject: Subject) -> dict[str, Scalar]:
        contents, call = subject.contents, subject.call
        call.check_names(contents.parameters | contents.others)
        for name, tensor in subject.tensors().items():
            _tensors.check_plain(name, tensor)
            _tensors.check_memory(name, tensor)
            if tensor.device != contents.device:
                raise UsageError(
                    f"{name} is on {tensor.device}; move it to {contents.device} before the block"
                )
        flags = {f"requires_grad:{name}": t.requires_grad for name, t in call.tensors.items()}
        return contents.survey.fields | call.fields() | flags

    def _find(self, subject: Subject) -> launch.Loaded | None:
        """None stands for a miss that is run plainly."""
        device, source = subject.contents.device, subject.contents.survey.source
        fields, dims = self._fields(subject), subject.call.dims()
        identity = repr((self._name, device, self._slot, source, fields, dims, subject.area))
        loaded = _loaded.get(identity)
        if loaded is not None:
            return loaded
        self._changes.check_settled(fields)

        def record_it() -> None:
            with launch.recording(subject.area):
                record.record(request, subject)

        with torch.cuda.device(device):
            # This makes the context current on this thread.
            torch.cuda.current_stream().query()
            # Emptying PyTorch's cache at every layer would slow the first step.
            free, total = torch.cuda.mem_get_info()
            if free < total // 4:
                torch.cuda.empty_cache()
            request = Request(self._name, source, _arena_for(device, self._slot), dims, fields)
            request.set_option("share_modules", "1")
            # It is one block already, and the loader refuses to split a recording.
            if os.environ.get("MEGAAOT_GRAPHS") == "block":
                request.set_option("graphs", "whole")
            if subject.area is not None:
                request.use_saved_area(subject.area)
            bundle = _finder.obtain(request, self._on_miss, record_it, None)
            if bundle is None:
                return None
            loaded = _loaded[identity] = launch.Loaded(bundle, request.arena, subject)
        return loaded


def block(
    module: M,
    *,
    name: str = "block",
    config: dict[str, Any] | None = None,
    on_miss: Literal["record", "error", "eager"] = "record",
    slot: int | None = None,
) -> M:
    """Makes a module's forward and backward passes run as stored CUDA graphs, and returns it.

    The module is changed in place, and keeps its parameters, its hooks and its `state_dict`. It may
    be the result of torch.compile. On a hit its own `forward` is never called.

    name: of the program, in the cache and the lock file. Give like layers the same one.
    config: whatever else the graphs depend on that the key can't see.
    on_miss: "record", raise MissError, or run the module ("eager"). MEGAAOT_ON_MISS overrides it.
    slot: of the scratch that blocks share, from 0 to 7. By default, the first that is free.
    """
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"a block is made from a module, not from {type(module).__name__}")
    own = vars(module).get("forward")
    if isinstance(own, Forward):
        raise UsageError(f"the {type(module).__name__} is a block already; wrap it once")
    if module._compiled_call_impl is not None:
        raise UsageError(
            "module.compile() compiles the hooks together with the forward pass, and a block "
            "leaves those out; use block(torch.compile(module))"
        )
    backend = getattr(vars(module).get("dynamo_ctx"), "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    if getattr(backend, "config", {}).get("triton.cudagraphs"):
        raise UsageError(
            "the module is compiled with graphs of its own, which can't lie inside a block's; use "
            'the default mode, or "max-autotune-no-cudagraphs"'
        )
    if not _settings.is_disabled():
        vars(module)["forward"] = Forward(
            module, own, name, {} if config is None else config, on_miss, slot
        )
    return module
