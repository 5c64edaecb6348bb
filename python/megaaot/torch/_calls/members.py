"""What every way of taking a value apart has in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

# The values that another holds, each with its key, position or name.
Members = list[tuple[Any, Any]]


class Part(NamedTuple):
    """The key of a member that isn't an item, such as a deque's `maxlen`."""

    name: str

    def __str__(self) -> str:
        return f":{self.name}"


class Form(NamedTuple):
    """How to take one sort of value apart, and to make another from its kind and its members."""

    members_of: Callable[[Any], Members]
    assemble: Callable[[Any, Members], Any]
    fill: Callable[[Any, Members], None] | None = None  # gives it other members, if it can change
    kind_of: Callable[[Any], Any] = type


def split(members: Members) -> tuple[Members, dict[str, Any]]:
    """The items, and the parts by name."""
    items = [(key, item) for key, item in members if type(key) is not Part]
    return items, {key.name: item for key, item in members if type(key) is Part}
