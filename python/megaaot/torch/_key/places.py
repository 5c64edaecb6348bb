"""The places that Python code assigns to, read and written without running any code."""

import collections
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

from megaaot.torch._key import classes
from megaaot.torch._key.guard import ABSENT, cell_value, slot_value

How = Literal["attribute", "item", "cell", "contents"]


def _descriptor(holder: object, name: str) -> Any:
    """The descriptor of a slot or of an attribute that C keeps, or None for any other."""
    member = classes.member(type(holder), name)
    return member if type(member) in (GetSetDescriptorType, MemberDescriptorType) else None


def _base_of(container: Any) -> Any:
    bases = (collections.OrderedDict, dict, list, set, collections.deque)
    return next(base for base in bases if issubclass(type(container), base))


def _put(holder: Any, key: Any, value: Any) -> None:
    base = _base_of(holder)
    if value is not ABSENT:
        base.__setitem__(holder, key, value)
    elif dict.__contains__(holder, key):
        base.__delitem__(holder, key)


class Place(NamedTuple):
    """ABSENT is the value of one that holds nothing. Contents are a list: of pairs, for a dict."""

    holder: Any
    how: How
    key: Any = None

    def identity(self) -> tuple[int, str, Any]:
        return id(self.holder), self.how, self.key

    def get(self) -> Any:
        holder, how, key = self
        if how == "cell":
            return cell_value(holder)
        if how == "item":
            return dict.get(holder, key, ABSENT)
        if how == "contents":
            items = list(_base_of(holder).__iter__(holder))
            is_dict = issubclass(type(holder), dict)
            return [(one, dict.get(holder, one)) for one in items] if is_dict else items
        if issubclass(type(holder), type):
            return classes.members(holder).get(key, ABSENT)
        if (descriptor := _descriptor(holder, key)) is None:
            return (classes.attributes(holder) or {}).get(key, ABSENT)
        return slot_value(descriptor, holder)

    def set(self, value: Any) -> None:
        holder, how, key = self
        if how == "item":
            _put(holder, key, value)
        elif how == "contents":
            base = _base_of(holder)
            base.clear(holder)
            if issubclass(base, dict):
                for pair in value:
                    base.__setitem__(holder, *pair)
            else:
                (base.update if base is set else base.extend)(holder, value)
        elif value is not self.get():
            self._assign(value)

    def _assign(self, value: Any) -> None:
        holder, how, key = self
        if how == "cell":
            holder, key = self.holder, "cell_contents"
        if issubclass(type(holder), type) and value is ABSENT:
            type.__delattr__(holder, key)
        elif issubclass(type(holder), type):
            type.__setattr__(holder, key, value)
        elif (descriptor := _descriptor(holder, key)) is None:
            _put(classes.attributes(holder), key, value)
        elif value is ABSENT:
            descriptor.__delete__(holder)
        else:
            descriptor.__set__(holder, value)


class Write(NamedTuple):
    place: Place
    old: Any
    new: Any
    line: str  # of the code that made it


def undo(writes: list[Write]) -> None:
    for write in reversed(writes):
        write.place.set(write.old)
