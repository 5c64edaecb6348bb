"""`megaaot.torch.block`: replaces a module's `forward` with one that launches a bundle."""

import functools
import os
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Arena, Bundle, Request
from megaaot.torch import _compat, _settings
from megaaot.torch._block import areas, autograd
from megaaot.torch._block.contents import Contents, carriers_of, check_tensors, find_contents
from megaaot.torch._block.launcher import BlockLauncher
from megaaot.torch._calls.call import Call, parameter_names
from megaaot.torch._compat import release
from megaaot.torch._engine.finder import Finder, Found, Search
from megaaot.torch._key.reading import Reading, vouched_names
from megaaot.torch._tensors import Tensors

M = TypeVar("M", bound=torch.nn.Module)

_arenas: "weakref.WeakValueDictionary[object, Arena]" = weakref.WeakValueDictionary()
_loaded: "weakref.WeakValueDictionary[tuple[str, ...], BlockLauncher]" = (
    weakref.WeakValueDictionary()
)


def _arena_for(device: torch.device, slot: int | None) -> Arena:
    """The arena that blocks share. It has no state, since their tensors stay with PyTorch."""
    arena = _arenas.get((device, slot))
    if arena is None:
        with torch.cuda.device(device):
            # This makes the context current on this thread.
            torch.cuda.current_stream().query()
            arena = _arenas[device, slot] = Arena([], slot)
            arena.move(0)
    return arena


def _is_checkpointed() -> bool:
    """Whether the call is under a checkpoint, or other hooks that keep its saved tensors."""
    has_hooks = _compat.saved_tensor_hooks() is not None
    return has_hooks or _compat.backward_pass_id() != -1


class Forward:
    def __init__(
        self,
        module: torch.nn.Module,
        own: Callable[..., Any] | None,
        name: str,
        config: dict[str, Any],
        on_miss: str,
        slot: int | None,
        vouched: tuple[str, ...] = (),
    ) -> None:
        release.check()
        self._arguments = (module, own, name, config, on_miss, slot, vouched)
        self._module, self._own, self._name, self._config = module, own, name, config
        self._slot, self._vouched = slot, vouched
        self._names = parameter_names(self.__wrapped__)
        self._finder = Finder(name, on_miss, _loaded)
        self._contents: Contents | None = None
        self._awaited = 0  # how many of its plain passes a checkpoint has yet to recompute
        self._area = 0  # its own, once it has been called for training
        # A call that changed its own key under a checkpoint, which has to recompute that very call.
        self._to_recompute: tuple[BlockLauncher, Tensors] | None = None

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
        if _compat.dispatch_mode_count():
            raise UsageError(
                f"the block '{self._name}' is called under a TorchDispatchMode, such as selective "
                "checkpointing, which can't see into a graph; use plain checkpointing"
            )
        call = Call(self._names, args, kwargs)
        self._finder.changes.calls += 1
        if self._is_rare(call):
            return self.__wrapped__(*args, **kwargs)
        found, tensors = self._select(call)
        launcher, earlier, self._to_recompute = found.launcher, self._to_recompute, None
        if earlier and _compat.backward_pass_id() != -1:
            return autograd.run(earlier[0], call, tensors | earlier[1], None)
        if launcher is None:
            return self.__wrapped__(*args, **kwargs)
        extras = found.reading.extras()
        result = autograd.run(launcher, call, tensors | extras, found.reading.objects)
        if launcher.note.changes_key and launcher.area == areas.SHARED_AREA:
            self._to_recompute = launcher, extras
        self._finder.after_launch(launcher, self._select, call)
        return result

    def _is_rare(self, call: Call) -> bool:
        """A checkpoint's recomputation must run as its first pass did, so no shape is taken up
        while a plain pass awaits one."""
        contents = self._contents = self._contents or find_contents(*self._parts())
        area = self._area_for(call, contents)
        search = functools.partial(self._search, call, contents, area)
        is_rare = self._finder.passes_over((call.signature, area), call, search, self._awaited > 0)
        if is_rare and area == areas.SHARED_AREA:
            self._awaited += 1 if _compat.backward_pass_id() == -1 else -1
        return is_rare

    def _parts(self) -> tuple[Any, ...]:
        return self._module, self._own, self._config, self._vouched

    def _area_for(self, call: Call, contents: Contents) -> int | None:
        tensors = (*contents.parameters.values(), *call.tensors.values())
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return None
        if _is_checkpointed():
            return areas.SHARED_AREA
        self._area = areas.choose_area(self, self._area)
        return self._area

    def _select(self, call: Call) -> tuple[Found[BlockLauncher], Tensors]:
        """Finds the call's launcher, and gives the module's tensors with it."""
        contents, found = self._contents, None
        if contents is not None:
            found = self._finder.known((call.signature, self._area_for(call, contents)), call.given)
        if contents is None or found is None:
            fresh = find_contents(*self._parts())
            if contents is None or fresh.roots.inventory.names != contents.roots.inventory.names:
                # One that holds replaced tensors would keep their memory.
                self._finder.drop_readings()
            contents = self._contents = fresh
            contents.roots.given = call.given
            area = self._area_for(call, contents)
            found = self._finder.find((call.signature, area), self._search(call, contents, area))
        return found, contents.parameters | contents.others | carriers_of(contents.wrapped)

    def _search(self, call: Call, contents: Contents, area: int | None) -> Search[BlockLauncher]:
        check_tensors(call, contents)
        flags = {f"requires_grad:{name}": t.requires_grad for name, t in call.tensors.items()}
        arena = _arena_for(contents.device, self._slot)

        def configure(request: Request) -> None:
            # Emptying PyTorch's cache at every layer would slow the first step.
            free, total = torch.cuda.mem_get_info()
            if free < total // 4:
                torch.cuda.empty_cache()
            request.set_option("share_modules", "1")
            # It is one block already, and the loader refuses to split a recording.
            if os.environ.get("MEGAAOT_GRAPHS") == "block":
                request.set_option("graphs", "whole")

        def record(request: Request) -> None:
            # Imported here, since a hit never needs it.
            from megaaot.torch._block.recording import passes, recorder

            block = passes.BlockCall(self._module, self.__wrapped__, call, contents, area)
            with areas.recording(area):
                recorder.record(request, block)

        def load(bundle: Bundle, reading: Reading) -> BlockLauncher:
            check_tensors(call, contents.with_extras(reading.extras()))
            return BlockLauncher(bundle, arena, contents, area, reading.list_text)

        place = self._name, contents.device, self._slot, area
        fields = call.fields() | flags
        roots, device = contents.roots, contents.device
        return Search(
            roots, call, fields, arena, device, configure, record, load, place, None, area
        )


def block(
    module: M,
    *,
    name: str = "block",
    config: dict[str, Any] | None = None,
    on_miss: Literal["record", "error", "eager"] = "record",
    slot: int | None = None,
    vouch: Iterable[str] = (),
) -> M:
    """Makes a module's forward and backward passes run as stored CUDA graphs, and returns it.

    The module is changed in place, and keeps its parameters, its hooks and its `state_dict`. It may
    be the result of torch.compile. On a hit its own `forward` is never called.

    name: of the program, in the cache and the lock file. Give like layers the same one.
    config: more values for the key, such as those behind something that you vouch for.
    on_miss: "record", raise MissError, or run the module ("eager"). MEGAAOT_ON_MISS overrides it.
    slot: of the scratch that blocks share, from 0 to 7. By default, the first that is free.
    vouch: names, as a refusal or a miss gives them, of what can't affect the GPU's work.
    """
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"a block is made from a module, not from {type(module).__name__}")
    own = vars(module).get("forward")
    if isinstance(own, Forward):
        raise UsageError(f"the {type(module).__name__} is a block already; wrap it once")
    if getattr(module, _compat.COMPILED_CALL) is not None:
        raise UsageError(
            "module.compile() compiles the hooks together with the forward pass, and a block "
            "leaves those out; use block(torch.compile(module))"
        )
    if _compat.has_inductor_graphs(_compat.compiled_backend(module)):
        raise UsageError(
            "the module is compiled with graphs of its own, which can't lie inside a block's; use "
            'the default mode, or "max-autotune-no-cudagraphs"'
        )
    if not _settings.is_disabled():
        config, vouched = {} if config is None else config, vouched_names(vouch)
        vars(module)["forward"] = Forward(module, own, name, config, on_miss, slot, vouched)
    return module
