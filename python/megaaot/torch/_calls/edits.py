"""What a step changes in the dicts, lists and dataclasses that it is given.

A recorded call gets copies of them, so a launch makes the same changes to the caller's own.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls import attributes, trees

# JSON: by a container's name, all of its members afterwards. Each is a key, and either a tree or
# the position that its value had before.
Edits = dict[str, list[list[Any]]]
# By name: a container, and its members as they were.
Containers = dict[str, tuple[Any, list[tuple[Any, Any]]]]


def containers(arguments: Mapping[str, Any]) -> Containers:
    nodes = trees.nodes(arguments)
    return {name: (value, members) for name, value, members in nodes if members is not None}


@contextlib.contextmanager
def refusing_attribute_writes(who: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Refuses a call that assigns an argument's attribute, since a launch doesn't repeat that."""
    before = [
        (name, value, attributes.of(value, members or ()))
        for name, value, members in trees.nodes(arguments)
        if members is not None or isinstance(value, torch.Tensor)
    ]
    yield
    for name, value, old in before:
        members = trees.members_of(value) or []
        new = attributes.of(value, members)
        for key in sorted((old.keys() | new.keys()) - dict(members).keys()):
            if old.get(key, old) is not new.get(key, old):
                raise UsageError(
                    f"{who} assigns {name}.{key}, and gets only a copy of {name}; return that "
                    "value, or assign it outside"
                )


def find(before: Containers, tensors: dict[str, torch.Tensor]) -> Edits:
    """Finds the edits made since `before`, and adds the tensors that were put in to `tensors`."""
    edits: Edits = {}
    for name, (container, old) in before.items():
        new = trees.members_of(container) or []
        if [(key, id(item)) for key, item in old] == [(key, id(item)) for key, item in new]:
            continue
        trees.check_keys(name, new)
        positions, edits[name] = {id(item): place for place, (_, item) in enumerate(old)}, []
        for key, item in new:
            if id(item) in positions:
                edits[name].append([key, positions[id(item)]])
            else:
                inner = f"{name}.{trees.field_name(key)}:after"
                trees.flatten(item, inner, tensors)
                edits[name].append([key, trees.encode(item, inner)])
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


def _fill(container: Any, members: list[tuple[Any, Any]]) -> None:
    if isinstance(container, MutableMapping):
        container.clear()
        for key, item in members:
            container[key] = item
    elif isinstance(container, MutableSequence):
        container[:] = [item for _, item in members]
    else:
        for key in dict(trees.members_of(container) or ()).keys() - dict(members).keys():
            object.__delattr__(container, key)
        for key, item in members:
            object.__setattr__(container, key, item)


def editor(edits: Edits) -> Callable[[Mapping[str, Any], Callable[[str], torch.Tensor]], None]:
    """Makes a function that edits a call's arguments, given a way to find each tensor by name."""
    parts = {
        name: [(key, one if isinstance(one, int) else trees.builder(one)) for key, one in new]
        for name, new in edits.items()
    }

    def edit(arguments: Mapping[str, Any], find: Callable[[str], torch.Tensor]) -> None:
        given = containers(arguments)
        for name, new in parts.items():
            container, old = given[name]
            members = [(k, old[one][1] if isinstance(one, int) else one(find)) for k, one in new]
            _fill(container, members)

    return edit
