"""Follows a read list through Python's objects, and writes down what it finds."""

import abc
import collections
import contextlib
import contextvars
import functools
import logging
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._calls.trees import field_name
from megaaot.torch._digest import digest
from megaaot.torch._key import authors, binaries, classes, code, natives
from megaaot.torch._key.authors import Author
from megaaot.torch._key.guard import ABSENT, Guard, cell_value, slot_value
from megaaot.torch._key.read_list import EVERY, ReadList

OBJECTS_MAX = 200_000
TEXT_MAX = 500

CONTAINERS = (dict, list, set, frozenset, tuple, collections.deque)
# Python and PyTorch call these with no instruction that names them, as they do special methods.
_CALLED_UNNAMED = frozenset(["forward", "backward", "vjp", "setup_context", _compat.MODULE_CALL])
# These special methods count only if they ran: adding one changes nothing else.
_SPECIAL_AND_IDLE = re.compile(
    r"__(init|new|repr|str|del|dir|sizeof|(deep)?copy|reduce(_ex)?|[gs]etstate|init_subclass"
    r"|class_getitem|set_name|post_init|annotate(_func)?)__"
)
# A machine's own details, which code reads to make messages and to find modules.
_UNKEYED = frozenset(["__dict__", "__class__", "__doc__", "__builtins__", "__spec__", "__path__"])
_UNKEYED |= {"__loader__", "__cached__", "__weakref__", "_abc_impl", "__firstlineno__"}
_NO_NAMES: frozenset[str] = frozenset()


class Problem(NamedTuple):
    """A reason to refuse a recording. If it has a `value`, that is so only if the step uses it."""

    path: str
    text: str
    value: Any = ABSENT


def is_vouched(name: str, vouched: Collection[str]) -> bool:
    """For a name, or anything beneath one."""
    return any(name == one or name.startswith(f"{one}.") for one in vouched)


def key_name(key: Any) -> str | int | None:
    """How a read list names a dict's key, or None if it can't."""
    if type(key) in (str, int):
        return key  # type: ignore[no-any-return]
    if issubclass(type(key), type):
        return f"<class {classes.label(key)}>"
    if type(key) is types.FunctionType:
        return f"<function {code.label_of(key)}>"
    return None


class Walker:
    """Makes `fields`: the values as text, by path. `objects` has the object at each path, and
    `paths` the path of each object by its id. A method that visits a value returns its text."""

    def __init__(self, reads: ReadList, vouched: Collection[str]) -> None:
        self.reads, self._vouched = reads, vouched
        self.fields: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.problems: list[Problem] = []
        self.vouched_objects: list[Any] = []
        self.guard = Guard()
        # While a list is being made: what chooses a dict's keys, and what hears of each attribute.
        self.choose_keys: Callable[[str, dict[Any, Any]], None] | None = None
        self.on_attribute: Callable[[str, Any], None] | None = None
        self._takes_everything = False
        self._visitors: dict[type, Callable[[str, Any], str]] = {}
        self._class_texts: dict[int, str] = {}
        self._members_done: set[tuple[int, str]] = set()

    def add(self, path: str, value: Any) -> None:
        self.set(path, self.text(path, value))

    @contextlib.contextmanager
    def taking_everything(self) -> Iterator[None]:
        """Meanwhile all that a value holds is taken, whether or not the list names it."""
        before, self._takes_everything = self._takes_everything, True
        yield
        self._takes_everything = before

    def add_whole(self, path: str, value: Any) -> None:
        with self.taking_everything():
            self.add(path, value)

    def binary(self, file: str | None) -> None:
        if file:
            self.set(f"binary:{field_name(os.path.basename(file))}", binaries.build_id(file))

    def set(self, path: str, text: str) -> None:
        if self._vouched and is_vouched(path, self._vouched):
            return
        if len(text) > TEXT_MAX:
            text = f"{text[: TEXT_MAX - 40]}... {digest(text)}"
        while self.fields.setdefault(path, text) != text:
            path += "'"

    def claim(self, path: str, value: Any) -> str:
        """Gives an object a path that no other has."""
        while self.objects.setdefault(path, value) is not value:
            path += "'"
        self.paths.setdefault(id(value), path)
        if len(self.objects) > OBJECTS_MAX:
            raise UsageError(
                f"the step reads too many objects, by way of {path[:200]}; pass it less"
            )
        return path

    def text(self, path: str, value: Any) -> str:
        """What stands for the value where it is held. What it holds gets fields of its own."""
        kind = type(value)
        if kind in natives.SCALARS:
            return self._scalar(path, value)
        if id(value) in self.paths:
            return f"<{self.paths[id(value)]}>"
        if self._vouched and self._is_vouched_for(path, value):
            self.vouched_objects.append(value)
            self.claim(path, value)
            return "vouched for"
        visit = self._visitors.get(kind) if type(kind) is type else None
        if visit is None:
            visit = self._visitor(kind)
            if type(kind) is type:
                self._visitors[kind] = visit
        return visit(path, value)

    def _is_vouched_for(self, path: str, value: Any) -> bool:
        is_function = type(value) is types.FunctionType
        label = code.label_of(value) if is_function else classes.label(type(value))
        return is_vouched(path, self._vouched) or is_vouched(label, self._vouched)

    def _visitor(self, kind: type) -> Callable[[str, Any], str]:
        # isinstance would believe a proxy's __class__.
        visitors: list[tuple[Any, Callable[[str, Any], str]]] = [
            (natives.SELF_EVIDENT, self._constant),
            (logging.Logger, self._logger),
            (natives.INERT, self._inert),
            (types.FunctionType, self._function),
            (type, lambda _, value: self.class_text(value)),
            (types.ModuleType, self._module),
            (CONTAINERS, self._container),
            (natives.CACHED_FUNCTION, self._cached_function),
            (contextvars.ContextVar, self._context_variable),
        ]
        return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), self._other)

    def _scalar(self, path: str, value: Any) -> str:
        # An object's id, as in a set of parameters' ids, is another number in each process.
        name = self.name_by_id(value) if type(value) is int else None
        return repr(value) if name is None else f"id of {name}"

    def name_by_id(self, number: int) -> str | None:
        return self.paths.get(number)

    def _constant(self, path: str, value: Any) -> str:
        """A subclass, such as an enumeration, can give it attributes and methods."""
        if authors.of_class(type(value)) is not Author.USER:
            return self._scalar(path, value)
        self.instance(self.claim(path, value), value)
        return self._scalar(path, value)

    def _logger(self, path: str, logger: logging.Logger) -> str:
        names = [name for name in ("level", "disabled") if name in self.names_of(type(logger))]
        path = self.claim(path, logger)
        self.entries(path, vars(logger), names, path)
        return classes.label(type(logger))

    def _inert(self, path: str, value: Any) -> str:
        self.claim(path, value)
        return classes.label(type(value))

    def items(self, path: str, items: Iterable[tuple[Any, Any]]) -> str:
        texts = (f"{name}={self.text(f'{path}.{name}', item)}" for name, item in items)
        return f"({', '.join(texts)})"

    def entries(self, path: str, holder: dict[Any, Any], keys: Collection[Any], shown: str) -> None:
        """Each entry that is there gets a field, so that a miss names the one that changed."""
        replaced, guarded = self.reads.replaced, []
        for key in keys:
            value = dict.get(holder, key, ABSENT)
            is_replaced = replaced and f"{path}.{field_name(key)}" in replaced
            if is_replaced and self.replaced(
                f"{shown}.{field_name(key)}", functools.partial(dict.get, holder, key, ABSENT)
            ):
                continue
            guarded.append(key)
            if value is not ABSENT:
                self.add(f"{shown}.{field_name(key)}", value)
                if self.on_attribute:
                    self.on_attribute(key, value)
        self.guard.entries(holder, guarded)

    def replaced(self, path: str, fetch: Callable[[], Any]) -> bool:
        """Takes a place whose tensors the step replaces. False leaves it to be read as usual."""
        return False

    def whole_dict(self, path: str, holder: dict[Any, Any], shown: str) -> str:
        replaced = self.reads.replaced
        if not (replaced and any(one.startswith(f"{path}.") for one in replaced)):
            self.guard.whole(holder)
        else:
            self.guard.probes.append(functools.partial(list, holder))
        # Most of a module's tables are empty.
        if not dict.__len__(holder):
            return "()"
        keys = list(holder if isinstance(holder, collections.OrderedDict) else dict.keys(holder))
        if len(keys) <= 256 and all(type(key) is str for key in keys):
            self.entries(path, holder, keys, shown)
            return f"({', '.join(keys)})"
        pairs = [(key, dict.get(holder, key)) for key in keys]
        self.guard.whole(holder)
        return self.items(path, enumerate(pairs))

    def keys_of(self, path: str, holder: dict[Any, Any]) -> Collection[str | int] | None:
        if self.choose_keys:
            self.choose_keys(path, holder)
        return None if self._takes_everything else self.reads.keys.get(path)

    def dict_text(self, path: str, holder: dict[Any, Any]) -> str:
        keys = self.keys_of(path, holder)
        if keys is None:
            return self.whole_dict(path, holder, path)
        self.entries(path, holder, sorted(keys, key=repr), path)
        if any(str(key).startswith("<") for key in keys):
            self.guard.whole(holder)
            for key, item in list(dict.items(holder)):
                if type(key) is not str and (name := key_name(key)) in keys:
                    self.add(f"{path}.{field_name(name)}", item)
        return ""

    def _container(self, path: str, value: Any) -> str:
        kind = type(value)
        if value is sys.modules:
            return self._inert(path, value)
        # Whether two equal tuples are one object is the compiler's choice.
        if kind not in (tuple, frozenset):
            path = self.claim(path, value)
        name = kind.__name__ if kind in CONTAINERS else self.instance(path, value)
        if kind is collections.defaultdict:
            name += self.text(f"{path}.default", value.default_factory)
        if issubclass(kind, dict):
            return name + self.dict_text(path, value)
        if not issubclass(kind, tuple | frozenset):
            self.guard.sequences.append(value)
        base = next(one for one in CONTAINERS if issubclass(kind, one))
        items = list(base.__iter__(value))
        if issubclass(kind, set | frozenset):
            # Its order depends on the process's hash seed.
            items.sort(key=self._sorting_key)
        texts = [self.text(f"{path}.{index}", item) for index, item in enumerate(items)]
        return f"{name}({', '.join(texts)})"

    def _sorting_key(self, item: Any) -> str:
        if issubclass(type(item), (*natives.SELF_EVIDENT, tuple)):
            return self._scalar("", item)
        if _compat.operator_name(item):
            return str(item)
        return str(self.name_by_id(id(item)) or key_name(item) or classes.label(type(item)))

    def _function(self, path: str, function: types.FunctionType) -> str:
        """A function that ran counts by its code and what it captured; any other by its name."""
        body, scope = function.__code__, function.__globals__
        label, author = code.label(body, scope), authors.of_code(body, scope)
        if author is Author.MACHINERY:
            return self.machinery_function(path, function)
        is_taken = code.tag_of(function) in self.reads.ran
        is_taken |= self._takes_everything and author is Author.USER
        names = self.reads.classes.get("builtins.function", _NO_NAMES)
        if "__name__" in names and function.__name__ != body.co_name:
            label += f":{field_name(function.__name__)}"
        if (
            not is_taken
            and names.isdisjoint(vars(function))
            and "__wrapped__" not in vars(function)
        ):
            return label
        path = self.claim(label, function)
        self.entries(path, vars(function), sorted(names - _UNKEYED), path)
        if not is_taken:
            # Dynamo may go straight to what a decorator wraps.
            wrapped = vars(function).get("__wrapped__")
            return label if wrapped is None else f"{label} of {self.text(path, wrapped)}"
        self._captured(path, function, author)
        if author is Author.PYTHON:
            return label
        if authors.module_of(scope) is None:
            self._globals(self.claim(f"{path}.globals", scope), scope)
        self.guard.attribute(function, "__code__")
        ran = None if self._takes_everything else self.reads.ran
        return f"{label} {code.code_digest(body, scope, ran)}"

    def _captured(self, path: str, function: types.FunctionType, author: Author) -> None:
        """Takes a function's closure and its defaults."""
        body = function.__code__
        for variable, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            inner = self.paths.get(id(cell)) or self.claim(f"{path}.{variable}:cell", cell)
            fetch = functools.partial(cell_value, cell)
            if inner in self.reads.replaced and self.replaced(inner.removesuffix(":cell"), fetch):
                continue
            self.guard.cells.append(cell)
            if fetch() is not ABSENT:
                self.add(f"{path}.{variable}", fetch())
                if self.on_attribute:
                    self.on_attribute(variable, fetch())
        positional = reversed(body.co_varnames[: body.co_argcount])
        defaults = reversed(self.guard.attribute(function, "__defaults__") or ())
        for name, value in zip(positional, defaults, strict=False):
            self.add(f"{path}.{name}", value)
        if keywords := self.guard.attribute(function, "__kwdefaults__"):
            self.whole_dict(path, keywords, path)

    def machinery_function(self, path: str, function: types.FunctionType) -> str:
        """Counts as what it wraps, since Dynamo wraps some of PyTorch's methods at its start."""
        self.objects.setdefault(f"{path}:wrapper", function)
        cells = [cell_value(cell) for cell in function.__closure__ or ()]
        wrapped = vars(function).get("__wrapped__")
        # Those of vmap, grad and their like hold the arguments that they were made with.
        if function.__code__.co_filename.startswith(authors.TORCH + _compat.FUNCTORCH_FOLDER):
            path = self.claim(path, function)
            self._captured(path, function, Author.MACHINERY)
            return code.label_of(function)
        if wrapped is None and len(cells) == 1 and type(cells[0]) is types.FunctionType:
            wrapped = cells[0]
        if wrapped is None or wrapped is function:
            return code.label_of(function)
        return self.text(path, wrapped)

    def _cached_function(self, path: str, function: Any) -> str:
        """Takes only the function inside. The results are taken as the list's questions."""
        wrapped = function.__wrapped__
        label = code.label_of(wrapped) if type(wrapped) is types.FunctionType else path
        return f"cached {self.text(self.claim(f'{label}:cache', function), wrapped)}"

    def _context_variable(self, path: str, variable: "contextvars.ContextVar[Any]") -> str:
        value = natives.context_value(variable)
        self.guard.probes.append(lambda: natives.context_value(variable) is value)
        return f"ContextVar({self.text(self.claim(path, variable) + '.value', value)})"

    def _globals(self, path: str, scope: dict[str, Any]) -> None:
        names = self.reads.modules.get(code.module_name(scope.get("__name__")), _NO_NAMES)
        if EVERY in names:
            names = {n for n in scope if n[:2] != "__" and not _compat.is_dynamo_global(n)} | names
            self.guard.probes.append(scope.__len__)
        self.entries(path, scope, sorted((names | self.reads.anywhere) - _UNKEYED), path)

    def _module(self, path: str, module: types.ModuleType) -> str:
        scope = classes.attributes(module) or {}
        name = code.module_name(scope.get("__name__"))
        path = self.claim(field_name(name), module)
        if type(module) is not types.ModuleType and authors.is_compilers_settings(module):
            return f"module {name}"
        file = scope.get("__file__")
        if isinstance(file, str) and file.endswith(".so") and authors.of_file(file) is Author.USER:
            self.binary(file)
        # A package that imports its parts on demand may not have been asked for these yet.
        if "__getattr__" in scope or hasattr(type(module), "__getattr__"):
            for lazy in sorted(self.reads.modules.get(name, _NO_NAMES) - scope.keys() - {EVERY}):
                value = getattr(module, lazy, ABSENT)
                if lazy not in scope:
                    self.guard.attribute(module, lazy)
                    self.add(f"{path}.{lazy}", None if value is ABSENT else (value,))
        if name in self.reads.modules or authors.of_module(name) is Author.USER:
            self._globals(path, scope)
        return f"module {name}"

    def names_of(self, kind: type) -> Collection[str]:
        names = self.reads.classes.get(classes.label(kind), _NO_NAMES)
        return names | self.reads.anywhere if self.reads.anywhere else names

    def class_text(self, kind: type) -> str:
        """Takes the members that were read, from the class and from each of its bases."""
        if id(kind) in self._class_texts:
            return self._class_texts[id(kind)]
        # Two classes from one factory have one label, and their paths tell them apart.
        label = self._class_texts[id(kind)] = self._class_path(kind).replace(":class", "")
        bases = [base for base in classes.mro(kind) if self._has_members(base)]
        self.binary(binaries.of_module(kind.__module__))
        if not bases:
            return label
        names = {*self.names_of(kind), *_CALLED_UNNAMED}
        path = self._members(kind, names)
        self.set(f"{path}.bases", ", ".join(map(classes.label, classes.mro(kind)[1:-1])))
        self.guard.probes.append(functools.partial(classes.mro, kind))
        for base in bases:
            self._members(base, names)
        if type(kind) is abc.ABCMeta and authors.of_class(kind) is Author.USER:
            self.set(f"{path}.registered", ", ".join(classes.registered(kind)))
            self.guard.probes.append(abc.get_cache_token)
        if self._has_members(type(kind)):
            self.guard.instances.append(kind)
            self.set(f"{path}.metaclass", self.class_text(type(kind)))
        return label

    def _has_members(self, kind: type) -> bool:
        return classes.can_change(kind) and authors.of_class(kind) in authors.TRACED

    def _members(self, kind: type, names: Collection[str]) -> str:
        own, is_new = classes.members(kind), (id(kind), "") not in self._members_done
        path = self._class_path(kind)
        if not self._has_members(kind):
            return path
        wanted = {name for name in own if name in names or (EVERY in names and name[:2] != "__")}
        if is_new:
            self._members_done.add((id(kind), ""))
            self.guard.whole(own)
            wanted.update(name for name in own if name[:2] == "__" and self._is_live(name, own))
        fresh = sorted(
            name for name in wanted - _UNKEYED if (id(kind), name) not in self._members_done
        )
        self._members_done.update((id(kind), name) for name in fresh)
        self.entries(path, own, fresh, path)
        return path

    def _class_path(self, kind: type) -> str:
        """A class's path. It isn't in `paths`, since a base is met before its own names are."""
        path = f"{field_name(classes.label(kind))}:class"
        while self.objects.setdefault(path, kind) is not kind:
            path += "'"
        return path

    def _is_live(self, name: str, members: dict[str, Any]) -> bool:
        """Whether a special member counts, though no instruction named it."""
        member = members[name]
        member = member.__func__ if type(member) in (staticmethod, classmethod) else member
        if type(member) is not types.FunctionType:
            if issubclass(type(member), natives.BUILTINS):
                return bool(member.__name__ != name)  # as in `__getattr__ = dict.get`
            return callable(member) and not issubclass(type(member), type)
        author = authors.of_file(member.__code__.co_filename)
        inner = getattr(member, "__wrapped__", member) if author is Author.MACHINERY else member
        if type(inner) is types.FunctionType and code.tag_of(inner) in self.reads.ran:
            return author is not Author.PYTORCH or not _SPECIAL_AND_IDLE.fullmatch(name)
        is_users = author is not Author.PYTORCH
        return is_users and not _SPECIAL_AND_IDLE.fullmatch(name)

    def instance(
        self, path: str, value: Any, more: Iterable[str] = (), skipped: Collection[str] = ()
    ) -> str:
        """Takes its class and the attributes that were read. `path` has been claimed."""
        kind = type(value)
        names, own = {*self.names_of(kind), *more}, classes.attributes(value)
        takes_all = EVERY in names or self._takes_everything
        if classes.can_change(kind):
            self.guard.instances.append(value)
        for name, slot in classes.slots(kind).items():
            if takes_all or name in names:
                self._slot(f"{path}.{name}", value, slot)
        if own is not None:
            # One that a class makes as it is read would seem to change at every call.
            if getattr(kind, "__getattribute__", None) is object.__getattribute__ or not own:
                if getattr(value, "__dict__", None) is own:
                    self.guard.attribute(value, "__dict__")
            else:
                self.guard.probes.append(lambda: classes.attributes(value) is own)
            if takes_all:
                names |= own.keys()
                self.guard.probes.append(own.__len__)
            self.entries(path, own, sorted(names - _UNKEYED - {*skipped}, key=str), path)
        return self.class_text(kind)

    def _slot(self, path: str, owner: object, slot: Any) -> None:
        fetch = functools.partial(slot_value, slot, owner)
        if path in self.reads.replaced and self.replaced(path, fetch):
            return
        value = fetch()
        self.guard.probes.append(lambda: fetch() is value)
        if value is not ABSENT:
            self.add(path, value)
            if self.on_attribute:
                self.on_attribute(slot.__name__, value)

    def machinery_object(self, path: str, value: Any) -> str:
        return self._inert(path, value)

    def by_value(self, path: str, value: Any) -> str:
        try:
            text = natives.text_of(value)
        except natives.UnreadableError as why:
            self.problems.append(Problem(path, str(why), value))
            return ""
        if text:
            self.guard.probes.append(functools.partial(natives.text_if_readable, value))
        return text

    def _other(self, path: str, value: Any) -> str:
        kind = type(value)
        if natives.is_output_stream(value):
            self.claim(path, value)
            return "an output stream"
        if value is os.environ or value is os.environb:
            return self._inert(path, value)
        if (parts := natives.parts(value)) is not None:
            is_subclass = classes.can_change(kind)
            path = self.claim(path, value) if is_subclass or kind is functools.partial else path
            name = self.instance(path, value) if is_subclass else kind.__name__
            return name + self.items(path, parts.items())
        if issubclass(kind, natives.BUILTINS):
            module = getattr(value, "__module__", None)
            file = binaries.of_module(module)
            name = f"{module}.{value.__qualname__}"
            return f"{name} {binaries.build_id(file)}" if file else name
        if authors.of_class(kind) is Author.MACHINERY:
            return self.machinery_object(path, value)
        path, base = self.claim(path, value), classes.native_base(kind)
        name = self.instance(path, value)
        if base is None or base is types.SimpleNamespace or base.__name__ == "_local":
            return name
        return f"{name} {self.by_value(path, value)}"
