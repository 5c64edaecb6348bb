"""Names what an optimizer holds, in a way that means the same in every process."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from megaaot.torch._compat import optim

GROUP, STATE, ATTRIBUTE = "group", "state", "attribute"
_SEQUENCES = (tuple, list)


class Entry(NamedTuple):
    """An entry of a group, of a parameter's state, or of the optimizer's own attributes."""

    part: str
    number: int  # of the group, or of the parameter among all of the optimizer's
    key: str
    item: int | None = None  # within a tuple, such as the betas

    def name(self, optimizer: str) -> str:
        holder = {GROUP: self.number, STATE: f"{STATE}.{self.number}"}.get(self.part)
        parts = (optimizer, holder, self.key, self.item)
        return ".".join(str(part) for part in parts if part is not None)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_number(value: object) -> bool:
    kind = type(value)
    return kind in (float, int) or (kind is not bool and issubclass(kind, numbers.Real))


def is_host_scalar(value: Any) -> bool:
    """Whether it is a tensor that stands for one number on the host."""
    is_plain = type(value) is torch.Tensor and not value.requires_grad
    return is_plain and value.is_cpu and value.dim() == 0 and not value.is_complex()


def is_scalar(value: object) -> bool:
    return is_number(value) or is_host_scalar(value)


def value_of(scalar: Any) -> Any:
    return scalar.item() if type(scalar) is torch.Tensor else scalar


def kind_of(scalar: Any) -> str:
    """All that there is to know of a scalar, but for its value."""
    if type(scalar) is torch.Tensor:
        return f"a tensor of {scalar.dtype}"
    return "any float" if isinstance(scalar, float) else f"any {type(scalar).__name__}"


def items_of(value: Any) -> Iterator[tuple[int | None, Any]]:
    """The items of a tuple or a list, or else the value itself."""
    return enumerate(value) if type(value) in _SEQUENCES else iter([(None, value)])


def with_item(value: Any, item: int | None, new: Any) -> Any:
    return new if item is None else type(value)([*value[:item], new, *value[item + 1 :]])


def holder_of(optimizer: Any, parameters: list[torch.Tensor], entry: Entry) -> dict[str, Any]:
    """The dict that has the entry. It is a new one if the parameter has no state yet."""
    holder: dict[str, Any]
    if entry.part == STATE:
        holder = optimizer.state.get(parameters[entry.number], {})
    else:
        holder = optimizer.param_groups[entry.number] if entry.part == GROUP else vars(optimizer)
    return holder


def make_holder(optimizer: Any, parameters: list[torch.Tensor], entry: Entry) -> dict[str, Any]:
    if entry.part == STATE:
        optimizer.state.setdefault(parameters[entry.number], {})
    return holder_of(optimizer, parameters, entry)


def entries_of(optimizer: Any, parts: tuple[str, ...] = (GROUP, STATE)) -> dict[Entry, Any]:
    """The whole entries of these parts, without the parameters and the parts themselves."""
    holders: list[tuple[str, int, dict[str, Any]]] = []
    if GROUP in parts:
        holders += [(GROUP, *pair) for pair in enumerate(optimizer.param_groups)]
    if STATE in parts:
        states = (optimizer.state.get(parameter, {}) for parameter in parameters_of(optimizer))
        holders += [(STATE, *pair) for pair in enumerate(states)]
    if ATTRIBUTE in parts:
        holders.append((ATTRIBUTE, 0, vars(optimizer)))
    skipped = {GROUP: ("params",), STATE: (), ATTRIBUTE: ("param_groups", "state", "defaults")}
    return {
        Entry(part, number, key): value
        for part, number, holder in holders
        for key, value in holder.items()
        if key not in skipped[part]
    }


def twin_of(optimizer: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy with no hooks on its step. Its containers are new, and hold what `convert` makes of
    each other object."""
    made: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, dict):
            new = made[id(value)] = value.copy()
            new.clear()
            new.update({copy(key): copy(item) for key, item in value.items()})
        elif type(value) in (*_SEQUENCES, set):
            made[id(value)] = type(value)(map(copy, value))
        else:
            made[id(value)] = convert(value)
        return made[id(value)]

    twin = made[id(optimizer)] = object.__new__(type(optimizer))
    own = vars(optimizer) | optim.empty_hook_tables()
    own.pop("step", None)
    vars(twin).update(copy(own))
    return twin
