"""The walk through what torch.distributed holds. Its code isn't traced, so its objects count whole.

They are described without the rank, so that ranks can share a recording. A rank's place counts only
where the step was seen to ask for it, which the read list's `places` say.
"""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from megaaot.torch import _compat, _groups, _tensors
from megaaot.torch._compat import fsdp, ranks
from megaaot.torch._digest import digest
from megaaot.torch._key import authors, classes, code, natives
from megaaot.torch._key.authors import Author
from megaaot.torch._key.walk import Walker

# These say nothing of the job's size, so a step that only asks them serves any number of ranks.
_SIZELESS = ("is_initialized", "is_available", "is_nccl_available", "is_gloo_available")
# DDP's, which a recording takes the place of.
_STOOD_IN_FOR = ("Reducer", "Logger")
_UNREADABLE = (
    "the step uses {path}, a {name} of torch.distributed, which no key can hold; use it between "
    "steps, or make it inside the step"
)


def is_distributed(module: object) -> bool:
    return isinstance(module, str) and module.startswith(ranks.MODULES)


def extends_machinery(kind: type) -> bool:
    """Whether it is a user's subclass of a style, a placement or a collective, whose attributes
    PyTorch's own methods read."""
    bases = (one for one in classes.mro(kind) if is_distributed(one.__module__))
    is_users = authors.of_class(kind) is Author.USER
    return is_users and any(authors.of_class(one) is Author.MACHINERY for one in bases)


def _is_users(value: Any) -> bool:
    """Whether it is a function of the user's, or wraps one."""
    if type(value) is functools.partial:
        return any(map(_is_users, (value.func, *value.args)))
    inner = getattr(value, "fget" if type(value) is property else "__func__", value)
    is_function = type(inner) is types.FunctionType
    return is_function and authors.of_code(inner.__code__, inner.__globals__) is Author.USER


class RankWalk:
    """`names` has the state's tensors, by id."""

    def __init__(
        self, walker: Walker, names: Mapping[int, str], refuse: Callable[[str, object], str]
    ) -> None:
        self._refuse = refuse
        self._walker, self._guard, self._names = walker, walker.guard, names
        self._texts: dict[int, tuple[Any, str]] = {}  # by id, with each object
        self._numbers: dict[int, int] = {}  # of FSDP's states, by id
        self._taken: set[str] = set()

    def _is_first(self, what: str) -> bool:
        is_first = what not in self._taken
        self._taken.add(what)
        return is_first

    def _take_job(self, with_size: bool = True) -> None:
        if self._is_first("job"):
            self._guard.probes.append(ranks.world)
            self._walker.set("job", str(ranks.world() is not None))
        if with_size and self._is_first("size"):
            self._walker.set("job.ranks", str(_groups.job_size()))
            self._take_patches()

    def _take_patches(self) -> None:
        """Takes the user's functions that have replaced PyTorch's."""
        for module in ranks.patchable_modules():
            own = (one for one in vars(module).values() if issubclass(type(one), type))
            kinds = [one for one in own if one.__module__ == module.__name__]
            scopes = {module.__name__: vars(module)}
            scopes |= {classes.label(kind): classes.members(kind) for kind in kinds}
            for name, scope in scopes.items():
                callables = [k for k, v in scope.items() if callable(v) or type(v) is property]
                self._guard.entries(scope, callables)
                for key in sorted(key for key in callables if _is_users(scope[key])):
                    self._walker.add(f"{name}.{key}", scope[key])

    def _take_dtensor_settings(self) -> None:
        self._guard.probes.append(ranks.dtensor_switches)
        self._walker.set("dtensor.switches", repr(ranks.dtensor_switches()))
        for name, table in ranks.dtensor_tables().items():
            # Only the handlers change as a job runs. The other tables have a thousand entries.
            if name == "handlers":
                self._guard.whole(table)
                self._walker.set("dtensor.handlers", digest(repr(sorted(map(str, table)))))
            self._guard.probes.append(table.__len__)
            for operator, function in table.items():
                if _is_users(function):
                    self._walker.add(f"dtensor.{name}.{operator}", function)

    def take_places(self) -> None:
        reads, walker = self._walker.reads, self._walker
        if not (reads.places or reads.groups):
            return
        self._take_job()
        rank = dist.get_rank() if ranks.world() else 0
        for axes in sorted(reads.places):
            walker.set(f"job.place_in_{axes}", str(_groups.place_on(_groups.from_text(axes), rank)))
        # A step may know a group only by a name, which another job gives to other ranks.
        own = {_groups.to_text(_groups.axes_of(one) or ()) for one in ranks.groups()}
        walker.set("job.groups", " ".join(sorted(reads.groups & own)))

    def method(self, method: types.MethodType) -> str:
        """What to add for one that is bound to a group. A `rank` that was bound before the step
        answers without being seen."""
        group = method.__self__
        is_rank = isinstance(group, dist.ProcessGroup) and method.__name__ == "rank"
        return f" {dist.get_rank(group)}" if is_rank else ""  # type: ignore[arg-type]

    def function(self, function: types.FunctionType) -> bool:
        """Returns whether it is one of torch.distributed's."""
        if not is_distributed(function.__globals__.get("__name__")):
            return False
        self._take_job(with_size=function.__name__ not in _SIZELESS)
        return True

    def dtensor(self, path: str, tensor: Any) -> str:
        guard = self._guard
        local = self._walker.text(f"{path}.{ranks.LOCAL}", guard.attribute(tensor, ranks.LOCAL))
        guard.attribute(tensor, "requires_grad")
        own = [key for key in vars(tensor) if not key.startswith(_compat.DYNAMO_ATTRIBUTES)]
        names = self._walker.names_of(type(tensor))
        self._walker.entries(path, vars(tensor), sorted(one for one in own if one in names), path)
        layout = self.text(path, guard.attribute(tensor, ranks.SPEC))
        return f"DTensor {_tensors.describe(tensor)} {layout} of {local}"

    def text(self, path: str, value: Any) -> str:
        """Of one of torch.distributed's own objects."""
        if id(value) not in self._texts:
            self._take_job()
            # What leads back to it meanwhile gets only its class.
            self._texts[id(value)] = value, type(value).__name__
            self._texts[id(value)] = value, self._describe(path, value)
        return self._texts[id(value)][1]

    def _describe(self, path: str, value: Any) -> str:
        name = type(value).__name__
        if isinstance(value, dist.ProcessGroup):
            return _groups.group_text(value)
        if isinstance(value, DeviceMesh):
            if self._is_first("mesh"):
                self._take_dtensor_settings()
            return _groups.note_mesh(value)
        if name == "DTensorSpec":
            order = getattr(value, "shard_order", None) if value.mesh.ndim > 1 else None
            return f"{value.placements} {order or ''} on {self.text(path, value.mesh)}"
        if hasattr(type(value), "is_shard"):
            return repr(value)
        if type(value) is dist.ReduceOp:
            return self._part(path, value.__getstate__())
        own = classes.attributes(value)
        if hasattr(value, "__members__"):
            return repr(value)
        if classes.native_base(type(value)) and name not in _STOOD_IN_FOR:
            return self._refuse(path, _UNREADABLE.format(path=path, name=name))
        if own is None:
            return name
        keys = fsdp.settings_of(value) if fsdp.is_own(value) else list(own)
        self._guard.entries(own, keys)
        parts = [f"{key}={self._part(f'{path}.{key}', own[key])}" for key in sorted(keys)]
        if fsdp.is_state(value):
            is_unreduced = functools.partial(fsdp.has_unreduced, [value])
            self._guard.probes.append(is_unreduced)
            parts += [f"unreduced={is_unreduced()}", f"place={fsdp.place_after_forward(value)}"]
        text = f"{name}({', '.join(parts)})"
        if name not in ("FSDPState", "FSDPParamGroup", "FSDPParam"):
            return text
        # A miss can then name the setting that differs, and the key stays small.
        flags = [one for one in parts if one.endswith(("=True", "=False"))]
        return f"{name}({', '.join(flags if name == 'FSDPParamGroup' else [])} {digest(text)})"

    def _part(self, path: str, value: Any) -> str:
        """What one of those objects holds. A module and FSDP's other states are reached anyway."""
        kind = type(value)
        if kind is bool or value is None:
            return repr(value)
        if issubclass(kind, natives.SELF_EVIDENT):
            return self._walker.text(path, value)
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, torch.nn.Module):
            return kind.__name__
        if fsdp.is_state(value):
            return f"state {self._numbers.setdefault(id(value), len(self._numbers))}"
        if kind in (list, tuple, set):
            self._guard.sequences += [] if kind is tuple else [value]
            texts = [self._part(f"{path}.{index}", one) for index, one in enumerate(value)]
            return f"[{', '.join(sorted(texts) if kind is set else texts)}]"
        if is_distributed(kind.__module__) and not isinstance(value, torch.Tensor | tuple):
            return self.text(path, value)
        if kind is types.FunctionType and not _is_users(value) and not value.__closure__:
            return code.label_of(value)
        return self._walker.text(path, value)

    def number(self, state: Any) -> str:
        """FSDP's states name each other, to prefetch. This is the name that one of them has."""
        return self._part("", state) if fsdp.is_state(state) else ""
