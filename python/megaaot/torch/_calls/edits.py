"""What a step changes in the containers and objects that it is given.

A recorded call gets copies of them, so a launch makes the same changes to the caller's own.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls import carriers, forms, trees
from megaaot.torch._calls.members import Members

# JSON: by a container's name, all of its members afterwards. Each is a key, and either a tree or
# the position that its value had before.
Edits = dict[str, list[list[Any]]]
# By name: a container, and its members as they were.
Containers = dict[str, tuple[Any, Members]]


def containers(arguments: Mapping[str, Any]) -> Containers:
    nodes = trees.nodes(arguments)
    return {name: (value, members) for name, value, members in nodes if members is not None}


@contextlib.contextmanager
def refusing_attribute_writes(who: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Refuses a call that assigns an argument's attribute, since a launch doesn't repeat that."""
    before = [(name, value, forms.hung_on(value)) for name, value, _ in trees.nodes(arguments)]
    yield
    for name, value, old in before:
        members, new = forms.members_of(value) or [], forms.hung_on(value)
        for key in sorted((old.keys() | new.keys()) - dict(members).keys()):
            if old.get(key, old) is not new.get(key, old):
                raise UsageError(
                    f"{who} assigns {name}.{key}, and gets only a copy of {name}; return that "
                    "value, or assign it outside"
                )


def identities(value: Any) -> object:
    """Equal for two values that are alike, and hold the very same tensors and given objects."""
    tensors: dict[str, torch.Tensor] = {}
    given: trees.Given = {}
    shape = trees.flatten(value, "value", tensors, given)
    # Carriers are new each time. So may a bare function be, which goes by its code.
    own = [tensor for name, tensor in tensors.items() if not carriers.is_carrier(name)]
    kinds = [getattr(one, "__code__", one) if callable(one) else one for one in given.values()]
    return shape, [*map(id, own)], [*map(id, kinds)]


def _fill_of(container: Any) -> Callable[[Any, Members], None] | None:
    form = forms.form_of(type(container))
    return form.fill if form else None


def _is_same(old: Any, new: Any, holder: Any) -> bool:
    """A context is made anew each time that it is asked for, so it is compared by what it holds."""
    if old is new or forms.is_whole(old, holder) or forms.is_whole(new, holder):
        return old is new
    return identities(old) == identities(new)


def _check_unchanged(name: str, value: Any, old: Members, new: Members) -> None:
    """Refuses a change to a closure's variable or a wrapper's attribute."""
    before, after = dict(old), dict(new)
    for key in before | after:
        if key not in before or key not in after or not _is_same(before[key], after[key], value):
            raise UsageError(
                f"the step assigns {name}.{key}, and gets only a copy of {name}; return that "
                "value, or assign it outside"
            )


def find(
    before: Containers, tensors: dict[str, torch.Tensor], known: trees.Known | None = None
) -> Edits:
    """Finds the edits made since `before`, and adds the tensors that were put in to `tensors`."""
    edits: Edits = {}
    for name, (container, old) in before.items():
        new = forms.members_of(container) or []
        if [(key, id(item)) for key, item in old] == [(key, id(item)) for key, item in new]:
            continue
        if _fill_of(container) is None:
            _check_unchanged(name, container, old, new)
            continue
        trees.check_keys(name, new)
        positions, edits[name] = {id(item): place for place, (_, item) in enumerate(old)}, []
        for key, item in new:
            if id(item) in positions:
                edits[name].append([key, positions[id(item)]])
            else:
                inner = f"{name}.{trees.field_name(key)}:after"
                trees.flatten(item, inner, tensors)
                edits[name].append([key, trees.encode(item, inner, known)])
    return edits


def check_private(edits: Edits, arguments: Mapping[str, Any], reached: Collection[int]) -> None:
    """Refuses an edit to a container that the step also has under another name, through which it
    wouldn't see the edit. `reached` holds the ids of what it reads besides its arguments."""
    given = containers(arguments)
    ids = [id(container) for container, _ in given.values()]
    for name in edits:
        if id(given[name][0]) in reached or ids.count(id(given[name][0])) > 1:
            raise UsageError(
                f"the step changes {name}, of which it gets only a copy, and also has it under "
                "another name; use one name for it"
            )


def editor(edits: Edits) -> Callable[[Mapping[str, Any], Callable[[str], torch.Tensor]], None]:
    """Makes a function that edits a call's arguments, given a way to find each tensor by name."""
    parts = {
        name: [
            (trees.stored_key(key), one if isinstance(one, int) else trees.builder(one))
            for key, one in new
        ]
        for name, new in edits.items()
    }

    def edit(arguments: Mapping[str, Any], find: Callable[[str], torch.Tensor]) -> None:
        given = containers(arguments)
        for name, new in parts.items():
            container, old = given[name]
            members = [(k, old[one][1] if isinstance(one, int) else one(find)) for k, one in new]
            fill = _fill_of(container)
            assert fill is not None
            fill(container, members)

    return edit
