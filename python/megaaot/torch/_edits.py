"""What a step changes in the dicts, lists and dataclasses that it is given.

A recorded call gets copies of them, so a launch makes the same changes to the caller's own.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _attributes, _trees

# JSON: by a container's name, all of its members afterwards. Each is a key, and either a tree or
# the position that its value had before.
Edits = dict[str, list[list[Any]]]
# By name: a container, and its members as they were.
Containers = dict[str, tuple[Any, list[tuple[Any, Any]]]]


def containers(arguments: Mapping[str, Any]) -> Containers:
    nodes = _trees.nodes(arguments)
    return {name: (value, members) for name, value, members in nodes if members is not None}


@contextlib.contextmanager
def refusing_attribute_writes(who: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """A launch repeats changes to a container's members, and none to an argument's attributes."""
    before = [
        (name, value, _attributes.of(value, members or ()))
        for name, value, members in _trees.nodes(arguments)
        if members is not None or isinstance(value, torch.Tensor)
    ]
    yield
    for name, value, old in before:
        members = _trees.members_of(value) or []
        new = _attributes.of(value, members)
        for key in sorted((old.keys() | new.keys()) - dict(members).keys()):
            if old.get(key, old) is not new.get(key, old):
                raise UsageError(
                    f"{who} assigns {name}.{key}, and gets only a copy of {name}; return that "
                    "value, or assign it outside"
                )


def find(before: Containers, tensors: dict[str, torch.Tensor]) -> Edits:
    """Since `before` was taken. The tensors that were put in are added to `tensors`."""
    edits: Edits = {}
    for name, (container, old) in before.items():
        new = _trees.members_of(container) or []
        if [(key, id(item)) for key, item in old] == [(key, id(item)) for key, item in new]:
            continue
        _trees.check_keys(name, new)
        positions, edits[name] = {id(item): place for place, (_, item) in enumerate(old)}, []
        for key, item in new:
            if id(item) in positions:
                edits[name].append([key, positions[id(item)]])
            else:
                inner = f"{name}.{_trees.field_name(key)}:after"
                _trees.flatten(item, inner, tensors)
                edits[name].append([key, _trees.encode(item, inner)])
    return edits


def check_private(edits: Edits, arguments: Mapping[str, Any], reached: Collection[int]) -> None:
    """`reached` are the ids of what the step reads besides. There it would miss its own change."""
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
        for key in dict(_trees.members_of(container) or ()).keys() - dict(members).keys():
            object.__delattr__(container, key)
        for key, item in members:
            object.__setattr__(container, key, item)


def maker(edits: Edits, find: Callable[[str], torch.Tensor]) -> Callable[[Mapping[str, Any]], None]:
    """A function that edits a call's arguments, with copies of the tensors that `find` gives."""
    parts = {
        name: [
            (key, one if isinstance(one, int) else _trees.builder(one, find)) for key, one in new
        ]
        for name, new in edits.items()
    }

    def edit(arguments: Mapping[str, Any]) -> None:
        given = containers(arguments)
        for name, new in parts.items():
            container, old = given[name]
            _fill(
                container, [(k, old[one][1] if isinstance(one, int) else one()) for k, one in new]
            )

    return edit
