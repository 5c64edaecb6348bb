"""The log of what a traced call reads and writes, in terms of the objects themselves."""

import collections
import contextvars
import linecache
import operator
import os
import re
import sys
import types
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megaaot.torch import _compat
from megaaot.torch._compat import crossings
from megaaot.torch._compat.dynamo import UNKNOWN, Typed
from megaaot.torch._key import authors, classes, code, natives
from megaaot.torch._key.ambient import ENVIRONMENT
from megaaot.torch._key.authors import Author
from megaaot.torch._key.places import Place
from megaaot.torch._key.read_list import EVERY, ReadList
from megaaot.torch._key.reading import Roots
from megaaot.torch._key.tracing.journal import ContextSnapshot, Journal, Snapshot
from megaaot.torch._key.tracing.old_objects import OldObjects
from megaaot.torch._key.walk import CONTAINERS, key_name
from megaaot.torch._optim.rates import SCHEDULER_KEYS
from megaaot.torch._optim.recording.settings import CannotCaptureError

_MUTABLE = (dict, list, set, collections.deque)
_ASSIGNERS = ("__setattr__", "__delattr__")


def _is_redirected(kind: type, special: str) -> bool:
    """Whether a special method is another of C's, as with `__getattr__ = dict.get`. Then an
    attribute is an item, or the reverse, and no instruction shows it."""
    member = classes.member(kind, special)
    return type(member) in natives.BUILTINS and member.__name__ != special


@dataclass
class Site:
    """Where an instruction is."""

    code: types.CodeType
    scope: dict[str, Any]  # its globals
    author: Author
    frame: types.FrameType | None = None  # None if Dynamo is tracing it, and it doesn't run
    line_number: int = 0

    def line(self) -> str:
        """The file, number and text of the nearest line of the user's, for a message."""
        body, scope, number = self.code, self.scope, self.line_number
        frame, first = self.frame, self.frame
        while frame and authors.of_code(frame.f_code, frame.f_globals) is not Author.USER:
            frame = frame.f_back
        if frame := frame or first:
            body, scope, number = frame.f_code, frame.f_globals, frame.f_lineno or 0
        source = linecache.getline(body.co_filename, number).strip()
        shown = f"`{source}`" if source else code.label(body, scope)
        return f"{body.co_filename}:{number}: {shown}"


class Use(NamedTuple):
    value: Any
    line: str
    is_users: bool  # whether the user's code used it


def only_adds(holder: Any, method: str) -> bool:
    """Whether the method adds to a container with no look into what that holds already."""
    return (type(holder) is list and method == "append") or (
        type(holder) is set and method == "add"
    )


class AccessLog:
    """An object is *old* if it was there before the call. Only those can be in the key."""

    def __init__(self, roots: Roots) -> None:
        self.reads = ReadList()
        self.journal = Journal()
        self.old = OldObjects()
        self.is_compiling = False
        self.kinds: dict[int, type] = {}  # the classes of `reads.classes`
        self.used: dict[int, Use] = {}  # old objects
        self.snapshots: dict[int, Snapshot] = {}
        self.dict_keys: dict[int, set[str | int] | None] = {}  # None for one that was used whole
        self.shared: dict[int, Any] = {}  # the dicts that Dynamo read as globals or from classes
        self.dynamo_names: set[str] = set()  # the names of the attributes that Dynamo read
        self.operators: dict[int, Any] = {}  # those whose attributes were read
        self.refusals: dict[str, str] = {}  # by the name that would vouch for each
        # What a launch itself deals with: generators that it advances, and tensors on the host
        # that it reads again.
        self.advanced: list[Any] = []
        self.reread: list[torch.Tensor] = []
        self._looked_in: set[int] = set()  # dicts and sets, by a key that has no name
        self._is_state, self._optimizers = roots.inventory.holds, roots.inventory.optimizers
        self._settings = collections.defaultdict(list)  # by their group's id
        for rate in (one for one in roots.inventory.optimizers.rates if one.entry.key != "lr"):
            self._settings[id(rate.group)].append(rate)
        self._rates = {
            id(rate.store.get("tensor")): rate.name for rate in roots.inventory.optimizers.rates
        }

    def refuse(self, name: str, site: Site, why: str) -> None:
        """Logs a refusal, unless Dynamo is tracing: it leaves such code to run, and that counts."""
        if name not in self.refusals and site.frame is not None:
            self.refusals[name] = f"{site.line()} {why}"

    def touch(self, value: Any, site: Site) -> bool:
        """Logs a use of an old object, which the walk then has to reach. False for a new one."""
        if id(value) not in self.old:
            return False
        self.old.open(value)
        known, is_users = self.used.get(id(value)), site.author is Author.USER
        if known is None or (is_users and not known.is_users):
            self.used[id(value)] = Use(value, site.line(), is_users)
        return True

    def _keep(self, value: Any, site: Site) -> None:
        if id(value) in self.snapshots or site.frame is None or self.is_compiling:
            return
        if not (isinstance(value, torch.Tensor) and self._is_state(value)):
            with _compat.without_modes(), crossings.unseen():
                self.snapshots[id(value)] = Snapshot(value)

    def module_read(self, scope: dict[str, Any], name: str, site: Site) -> None:
        module = code.module_name(scope.get("__name__"))
        self.reads.modules[module].add(name)
        if site.frame is None:
            self.dynamo_names.add(name)
        child = scope.get(name)
        self.old.add(child)
        if site.frame is None and isinstance(child, dict):
            self.shared[id(child)] = child
        # A lookup must import the submodule, which another process may not have done yet.
        if type(child) is types.ModuleType and child.__name__ == f"{module}.{name}":
            self.reads.imports.add(child.__name__)

    def class_read(self, kind: type, name: str) -> None:
        self.kinds[id(kind)] = kind
        self.reads.classes[classes.label(kind)].add(name)

    def class_test(self, value: Any, site: Site) -> None:
        if value is not None and id(value) in self._rates and site.author is Author.USER:
            name = self._rates[id(value)]
            self.refuse(name, site, f"asks for the class of {name}, a tensor in a recorded step")

    def words(self, values: Any, site: Site) -> None:
        """Logs each word in these strings as an attribute that may be read of any object."""
        for value in values:
            if type(value) in (list, tuple):
                self.words(value, site)
            for word in re.findall(r"\w+", value) if type(value) is str else ():
                self.attribute(UNKNOWN, word, site)

    def attribute(self, owner: Any, name: str, site: Site) -> None:
        if type(owner) is super:
            owner = super.__getattribute__(owner, "__self__")
        kind = owner.kind if type(owner) is Typed else type(owner)
        if site.frame is None:
            self.dynamo_names.add(name)
        is_version = name == _compat.VERSION_ATTRIBUTE and issubclass(kind, torch.Tensor)
        if is_version and site.author is Author.USER:
            text = f"{site.line()} reads a tensor's {name}, which a graph can't follow"
            self.refusals.setdefault(f"torch.Tensor.{name}", text)
        if owner is UNKNOWN:
            self.reads.anywhere.add(name)
        elif type(owner) is Typed:
            self.class_read(kind, name)
        elif issubclass(kind, types.ModuleType):
            self._module_attribute(owner, name, site)
        elif kind not in natives.SCALARS and authors.of_class(kind) is not Author.MACHINERY:
            self._object_attribute(owner, name, site)
        elif issubclass(kind, torch.nn.Module):
            self.class_read(kind, name)
            # A compiled module hands the read on to the module inside, in code that isn't traced.
            if (inner := _compat.compiled_child(owner)) is not None and name != "__dict__":
                self.attribute(inner, name, site)
        elif _compat.operator_name(owner):
            self.operators[id(owner)] = owner

    def _module_attribute(self, module: Any, name: str, site: Site) -> None:
        scope = classes.attributes(module) or {}
        if authors.is_compilers_settings(module):
            self.reads.compiles |= _compat.holds_settings(scope)
            return
        # Leave out what Python's library reads of its own modules.
        is_traced = {site.author, authors.of_module(str(scope.get("__name__")))} & authors.TRACED
        is_own_work = self.journal.has_changed(Place(module, "attribute", name))
        if is_traced and not is_own_work and name != "__dict__":
            self.module_read(scope, name, site)

    def _object_attribute(self, owner: Any, name: str, site: Site) -> None:
        kind, is_class = type(owner), issubclass(type(owner), type)
        if name == "__dict__" and not is_class:
            self.own_dict(owner, site)
            return
        is_old = self.touch(owner, site)
        if is_old and self.journal.has_changed(Place(owner, "attribute", name)):
            return
        if kind not in CONTAINERS:
            self.class_read(kind, name)
        for base in (*classes.mro(kind), *(classes.mro(owner) if is_class else ())):
            if classes.can_change(base) and name in classes.members(base):
                self._class_member(owner, classes.members(base)[name], site)
        if issubclass(kind, dict) and _is_redirected(kind, "__getattr__"):
            self._entry(owner, name, site)
        if is_class:
            self.class_read(owner, EVERY if name == "__dict__" else name)
        elif kind is types.FunctionType and name == "__code__":
            self.reads.ran.add(code.tag_of(owner))
        elif name == "_data" and owner is os.environ and site.code.co_name != "__getitem__":
            text = f"{site.line()} changes the environment, or reads all of it"
            self.refusals.setdefault("os.environ", text)
        elif issubclass(kind, _MUTABLE):
            # A method of a subclass, or `get`, is judged when it is called.
            if name != "get" and type(getattr(kind, name, None)) in natives.BUILTINS:
                self._check_setting(owner, EVERY, site)
                (self.use_surface if only_adds(owner, name) else self.use)(owner, site)
        elif is_old and classes.native_base(kind) and not self._is_read_through(owner):
            self._keep(owner, site)

    def _class_member(self, owner: Any, member: Any, site: Site) -> None:
        self.old.add(member)
        if type(member) is property and type(member.fget) in natives.GETTERS:
            self.use([member.fget, owner], site)
        if site.frame is None and isinstance(member, dict):
            self.shared[id(member)] = member

    def _is_read_through(self, value: Any) -> bool:
        """Whether the walk goes into it, so that there is no value of its own to keep."""
        kinds = (*natives.SELF_EVIDENT, *natives.INERT, types.FunctionType, types.ModuleType)
        kinds += (type, tuple, frozenset, types.SimpleNamespace, *natives.BUILTINS)
        return issubclass(type(value), kinds) or natives.parts(value) is not None

    def owner_of(self, holder: Any) -> Any:
        """The object or the module whose own dict it is, or None."""
        is_unknown = type(holder) is dict and id(holder) not in self.journal.owners
        if is_unknown and (module := authors.module_of(holder)) is not None:
            self.journal.owners[id(holder)] = module
        return self.journal.owners.get(id(holder))

    def own_dict(self, owner: Any, site: Site) -> dict[str, Any] | None:
        """The object's dict. From now on, a use of its entries counts as one of its attributes."""
        own = classes.attributes(owner)
        if own is not None and (self.touch(owner, site) or site.frame is None):
            self.journal.owners[id(own)] = owner
        return own

    def item(self, holder: Any, key: Any, site: Site) -> None:
        """A read of one entry, or a test for it."""
        if holder is ENVIRONMENT and type(key) is bytes:
            self.reads.variables.add(os.fsdecode(key))
        elif holder is sys.modules and type(key) is str:
            if site.author is not Author.PYTHON and not key.startswith("torch"):
                self.reads.loaded.add(code.module_name(key))
        elif self.owner_of(holder) is not None and type(key) is str:
            self.attribute(self.journal.owners[id(holder)], key, site)
        elif type(key) is str and _is_redirected(type(holder), "__getitem__"):
            self.attribute(holder, key, site)
            self._entry(holder, key, site)
        else:
            self._entry(holder, key, site)
        if type(key) is str and (
            key in SCHEDULER_KEYS or id(holder) in self._optimizers.paused_groups
        ):
            self.reads.group_keys.add(key)
        self._check_setting(holder, key, site)

    def _check_setting(self, group: Any, key: Any, site: Site) -> None:
        """The step's own code must find a number where it does in a plain call. So an Adam or SGD
        whose other setting than its rate is read there runs between two graphs."""
        is_running_users = site.author is Author.USER and site.frame and not self.is_compiling
        for rate in self._settings.get(id(group), ()) if is_running_users else ():
            is_read = key is EVERY or (type(key) is str and key == rate.entry.key)
            is_in_graph = id(group) not in self._optimizers.paused_groups
            if is_read and is_in_graph and rate.is_replaced():
                raise CannotCaptureError(f"the step reads its {rate.entry.key}", rate.optimizer)

    def _is_address(self, key: Any) -> bool:
        """Whether it is an object's `id`. No list can name one: it differs between processes."""
        return type(key) is int and key in self.old

    def _entry(self, holder: Any, key: Any, site: Site) -> None:
        name = None if self._is_address(key) else key_name(key)
        is_one_of_many = site.frame is None and id(holder) not in self.shared
        if not issubclass(type(holder), dict) or name is None or is_one_of_many:
            # Each lookup by a parameter would otherwise go through all of an optimizer's state.
            is_table = site.frame is not None and issubclass(type(holder), dict | set)
            is_repeat = is_table and id(holder) in self._looked_in
            (self.use_surface if is_repeat else self.use)(holder, site)
            self.use(key, site)
            if is_table:
                self._looked_in.add(id(holder))
        elif self.touch(holder, site):
            keys = self.dict_keys.setdefault(id(holder), set())
            if keys is not None and not self.journal.has_changed(Place(holder, "item", key)):
                keys.add(name)
            if issubclass(type(holder), collections.defaultdict):
                self.save(Place(holder, "item", key), site)

    def save(self, place: Place, site: Site) -> None:
        if site.frame is not None and not self.is_compiling:
            self.journal.save(place, site.line)

    def assign_attribute(self, owner: Any, name: str, site: Site) -> None:
        kind = type(owner)
        if site.frame is None:
            # Dynamo's own code makes the assignment, and only a change of value shows there.
            self.attribute(owner, name, site)
        elif authors.of_class(kind) is Author.MACHINERY and not issubclass(kind, torch.nn.Module):
            return
        elif issubclass(kind, dict) and any(_is_redirected(kind, one) for one in _ASSIGNERS):
            self._assign_entry(owner, name, site)
        elif issubclass(kind, torch.Tensor) and name in _compat.TENSOR_FIELDS:
            self.use(owner, site)
        elif self.touch(owner, site) or issubclass(kind, types.ModuleType):
            if issubclass(kind, types.ModuleType):
                self.reads.modules[code.module_name(owner.__name__)].update()
            self.save(Place(owner, "attribute", name), site)

    def assign_item(self, holder: Any, key: Any, site: Site) -> None:
        if self.owner_of(holder) is not None and type(key) is str:
            self.assign_attribute(self.journal.owners[id(holder)], key, site)
        elif type(key) is str and _is_redirected(type(holder), "__setitem__"):
            self.assign_attribute(holder, key, site)
        else:
            self._assign_entry(holder, key, site)

    def _assign_entry(self, holder: Any, key: Any, site: Site) -> None:
        if not issubclass(type(holder), dict) or type(key) not in (str, int) or not site.frame:
            self.use(holder, site)
        elif self.touch(holder, site):
            self.dict_keys.setdefault(id(holder), set())
            self.save(Place(holder, "item", key), site)

    def read_place(self, place: Place, site: Site) -> None:
        if place.how == "attribute":
            self.attribute(place.holder, place.key, site)
        elif place.how == "item":
            self.item(place.holder, place.key, site)

    def use(self, value: Any, site: Site, reads_attributes: bool = False) -> None:
        """C is given the value, and may read or change all of a container and what it holds. With
        `reads_attributes`, that goes for an object's attributes too."""
        waiting, seen = [value], set()
        while waiting:
            one = waiting.pop()
            if type(one) not in natives.SCALARS and one is not UNKNOWN and id(one) not in seen:
                seen.add(id(one))
                # Any loop over an optimizer's groups uses their list, and that reads no setting.
                lists = self._optimizers.paused_groups.get(id(one))
                if lists and seen.isdisjoint(lists):
                    self.reads.group_keys.add(EVERY)
                waiting += self._use_one(one, site, reads_attributes)

    def use_surface(self, container: Any, site: Site) -> None:
        """C may read or change which things the container holds, but doesn't look into them."""
        if id(container) in self._optimizers.paused_groups:
            self.use(container, site)
        else:
            self._use_container(container, site)

    def _use_one(self, value: Any, site: Site, reads_attributes: bool) -> Collection[Any]:
        kind = type(value)
        if kind is Typed or issubclass(kind, (*natives.SELF_EVIDENT, *natives.INERT, type)):
            return ()
        if issubclass(kind, torch.Tensor):
            if self.touch(value, site):
                self._keep(value, site)
            return ()
        if issubclass(kind, CONTAINERS):
            return self._use_container(value, site)
        if authors.of_class(kind) is Author.MACHINERY:
            if name := _compat.operator_name(value):
                self.reads.operators.add(name)
            self.touch(value, site)
            return ()
        is_old, parts = self.touch(value, site), natives.parts(value)
        if parts is not None:
            if kind in (operator.attrgetter, operator.methodcaller):
                self.words(parts["of"], site)
            return list(parts.values())
        if kind is types.SimpleNamespace or (reads_attributes and not classes.native_base(kind)):
            self.class_read(kind, EVERY)
        elif is_old and classes.native_base(kind) and not self._is_read_through(value):
            self._keep(value, site)
        return ()

    def _use_container(self, value: Any, site: Site) -> Collection[Any]:
        if value is sys.modules or value is ENVIRONMENT:
            return ()
        self.old.open(value)
        owner = self.owner_of(value)
        if owner is not None:
            self.attribute(owner, EVERY, site)
        if issubclass(type(value), _MUTABLE) and (self.touch(value, site) or owner is not None):
            self.dict_keys[id(value)] = None
            self.save(Place(value, "contents"), site)
        if isinstance(owner, types.ModuleType):
            return ()
        if issubclass(type(value), dict):
            return [*dict.keys(value), *dict.values(value)]
        return list(next(k for k in CONTAINERS if issubclass(type(value), k)).__iter__(value))

    def context_variable(self, variable: "contextvars.ContextVar[Any]", site: Site) -> None:
        if self.touch(variable, site) and id(variable) not in self.snapshots and site.frame:
            self.snapshots[id(variable)] = ContextSnapshot(variable)
