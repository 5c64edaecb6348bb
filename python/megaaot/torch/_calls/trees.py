"""Nested inputs and outputs: their tensors by name, and their shape as JSON.

A later process has to rebuild a step's outputs without calling it, so the shape is stored.
"""

import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from megaaot._errors import UsageError
from megaaot.torch import _tensors
from megaaot.torch._calls import attributes, forms, names, wrappers
from megaaot.torch._calls.containers import CONTAINER
from megaaot.torch._calls.members import Form, Members, Part
from megaaot.torch._calls.names import find_named as find_named
from megaaot.torch._calls.names import has_borrowed_module

_ESCAPED = frozenset(" =%")

Tree = Any  # JSON
# Makes a value from its tree, given a function that gives by name each tensor, and each object that
# comes back from the arguments.
Builder = Callable[[Callable[[str], Any]], Any]
# By name, what the key is to read of a call: the values that are given whole, and the kinds of
# those that are taken apart, Python's own aside.
Given = dict[str, Any]


class Known(NamedTuple):
    """The objects that a call didn't make, by their ids."""

    given: Mapping[int, str] = types.MappingProxyType({})  # with their names
    reached: Container[int] = ()  # by the key


def given_name(name: str) -> str:
    return f"given:{name}"


def _remake(name: str, form: Form, kind: Any, members: Members) -> Any:
    """Assembles a value, and checks that its own code has left the members as they are."""
    problem = UsageError(
        f"{name} is a {kind.__qualname__}, which can't be made again from its members; use a dict, "
        "a list or a dataclass"
    )
    try:
        made = form.assemble(kind, members)
    except UsageError:
        raise
    except Exception as error:
        raise problem from error
    # A context, or a wrapper's shape, is a new object each time.
    items = [(key, id(item)) for key, item in members if type(key) is not Part]
    if [(k, id(v)) for k, v in forms.members_of(made) or () if type(k) is not Part] != items:
        raise problem
    return made


def nodes(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any, Members | None]]:
    """Each value at any depth that isn't given whole, with its name and any members."""
    waiting = [(name, value, None) for name, value in arguments.items()]
    while waiting:
        name, value, holder = waiting.pop()
        if not forms.is_whole(value, holder):
            members = forms.members_of(value)
            yield name, value, members
            waiting += [(f"{name}.{field_name(key)}", item, value) for key, item in members or ()]


def check_keys(name: str, members: Members) -> None:
    if not all(type(key) in (*attributes.JSON_CONSTANTS, Part) for key, _ in members):
        raise UsageError(f"the keys of {name} must be strings or numbers")


def stored_key(key: Any) -> Any:
    """A member's key as it was before it was stored. JSON makes a list of a Part."""
    return Part(*key) if isinstance(key, list | tuple) else key


def field_name(text: object) -> str:
    """Escapes a name for use in a key, whose fields can't have a space or an equals sign."""
    name = str(text)
    if name.isidentifier() or (name.isprintable() and _ESCAPED.isdisjoint(name)):
        return name
    return "".join(c if c.isprintable() and c not in _ESCAPED else f"%{ord(c):02X}" for c in name)


def name_clash(name: str) -> UsageError:
    """The error for two tensors with one name. A launch would give one the other's values."""
    return UsageError(
        f"two tensors would be named {name}; rename an argument or a key, or keep them in a list"
    )


def _give(given: Given, name: str, value: Any) -> None:
    if given.setdefault(given_name(name), value) is not value:
        raise UsageError(f"two values would be named {name}; rename an argument or a key")


def _give_class(given: Given, name: str, kind: type) -> None:
    """The call may read a class's own attributes, which its name says nothing of."""
    if kind.__module__ not in ("builtins", "torch") or has_borrowed_module(kind):
        _give(given, name, kind)


def _flatten(value: Any, name: str, tensors: _tensors.Tensors, given: Given, holder: Any) -> Any:
    kind = type(value)
    if kind is not torch.Tensor:
        if isinstance(value, attributes.CONSTANTS):
            _give_class(given, name, kind)
            return attributes.marked(repr(value), attributes.of(value))
        form = forms.form_of(kind)
        if form is not CONTAINER and forms.is_whole(value, holder):
            _give(given, name, value)
            return "given whole"
        if form is not None:
            members = form.members_of(value)
            inner = [
                (key, _flatten(item, f"{name}.{field_name(key)}", tensors, given, value))
                for key, item in members
            ]
            if form is CONTAINER:
                _give_class(given, name, kind)
                return attributes.marked((kind.__name__, *inner), attributes.of(value, members))
            _give(given, name, form.kind_of(value))
            return kind.__name__, *inner
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"{name} is a {kind.__name__}; a step takes and returns tensors, numbers, strings "
                "and None, in containers, in Python's objects, and in what pytree can flatten"
            )
    if name in tensors:
        raise name_clash(name)
    tensors[name] = value
    return attributes.marked(torch.Tensor, attributes.of(value))


def flatten(value: Any, name: str, tensors: _tensors.Tensors, given: Given | None = None) -> Any:
    """Adds the tensors to `tensors`, and what the key is to read to `given`. Returns all the rest,
    in a form that can be hashed."""
    try:
        return _flatten(value, name, tensors, {} if given is None else given, None)
    except RecursionError:
        raise _cycle(name) from None


def _cycle(name: str) -> UsageError:
    return UsageError(
        f"{name} holds something that refers to itself, and can't be copied; use its tensors alone"
    )


def _has_identity(value: Any) -> bool:
    """Whether its copies are to be one object wherever it is one. A container's needn't be."""
    return forms.form_of(type(value)) not in (None, CONTAINER)


def repeats(arguments: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """The pairs of names under which one object is met."""
    firsts: dict[int, tuple[str, Any]] = {}
    found = [(name, value) for name, value, _ in nodes(arguments) if _has_identity(value)]
    pairs = ((name, firsts.setdefault(id(value), (name, value))[0]) for name, value in found)
    return tuple(pair for pair in pairs if pair[0] != pair[1])


class _Copier:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id: an original, and its copy

    def copy(self, value: Any, name: str, holder: Any) -> Any:
        form = forms.form_of(type(value))
        if forms.is_whole(value, holder) or (form is None and not isinstance(value, torch.Tensor)):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if form is None and name not in self._tensors:
            raise UsageError(
                f"the call puts a tensor at {name}, in an argument that held none; make that "
                "object inside the call, or give it a tensor first"
            )
        if form is None:
            made = self._tensors[name]
        else:
            inner = [
                (key, self.copy(item, f"{name}.{field_name(key)}", value))
                for key, item in form.members_of(value)
            ]
            made = _remake(name, form, form.kind_of(value), inner)
        attributes.give(made, name, forms.hung_on(value))
        if _has_identity(value):
            self._copies[id(value)] = value, made
        return made


def substitute(arguments: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Copies of the arguments, with other tensors in them."""
    copier = _Copier(tensors)
    return {name: copier.copy(value, name, None) for name, value in arguments.items()}


def _unknown_later(name: str, kind: type) -> UsageError:
    return UsageError(
        f"{name} is a {kind.__qualname__}, which a later process couldn't rebuild; "
        "return a tuple, a dict, or a class that is defined at the top of a module"
    )


def _encode_kind(name: str, value: Any, kind: Any, known: Known) -> Tree:
    tree = names.encode(kind) if isinstance(kind, type) else names.encode_bare(kind)
    if tree is None and id(kind) in known.given:
        return {"given": known.given[id(kind)]}
    if tree is None:
        raise _unknown_later(name, type(value))
    return tree


def _encode_attributes(value: Any, name: str, known: Known) -> dict[str, Any]:
    """The part of a result's tree that holds its attributes."""
    found = {}
    for key, item in forms.hung_on(value).items():
        if forms.holds_tensor(item):
            raise UsageError(
                f"{name} has the attribute {key}, which a later process couldn't give it; return "
                "that as a result of its own"
            )
        found[key] = _encode(item, f"{name}.{key}", known, value)
    return {"attributes": found} if found else {}


def _encode(value: Any, name: str, known: Known, holder: Any) -> Tree:
    if type(value) in attributes.JSON_CONSTANTS:
        return {"constant": value}
    if isinstance(value, attributes.Withheld):
        return {"given": given_name(attributes.origin_of(value))}
    form, is_whole = forms.form_of(type(value)), forms.is_whole(value, holder)
    if is_whole and id(value) in known.given:
        return {"given": known.given[id(value)]}
    if form is None and isinstance(value, torch.Tensor) and not is_whole:
        return {"tensor": name} | _encode_attributes(value, name, known)
    if (form is None or is_whole) and (tree := names.encode(value)):
        return tree
    is_object = forms.is_unregistered(value)
    if form is None or (is_whole and (not is_object or forms.holds_tensor(value))):
        raise _unknown_later(name, type(value))
    if is_object and id(value) in known.reached:
        raise UsageError(
            f"{name} is a {type(value).__qualname__} that was there before the call, and a launch "
            "could return only a copy of it; return what is needed of it"
        )
    if wrappers.is_wrapper(value):
        wrappers.check(name, value)
    kind, members = form.kind_of(value), form.members_of(value)
    tree = {"kind": _encode_kind(name, value, kind, known)}
    check_keys(name, members)
    _remake(name, form, kind, members)
    tree["members"] = [
        [key, _encode(item, f"{name}.{field_name(key)}", known, value)] for key, item in members
    ]
    return tree | _encode_attributes(value, name, known)


def encode(value: Any, name: str, known: Known | None = None) -> Tree:
    """The tree from which `builder` makes such a value again."""
    try:
        return _encode(value, name, known or Known(), None)
    except RecursionError:
        raise _cycle(name) from None


def _assembler(kind: Any) -> Callable[[Any, Members], Any]:
    form = forms.form_of(kind if isinstance(kind, type) else type(kind))
    if form is None:
        raise UsageError(f"the step returns a {kind.__qualname__}; register it with pytree first")
    return form.assemble


def _bare_builder(tree: Tree) -> Builder:
    """Leaves out the attributes."""
    if "tensor" in tree or "given" in tree:
        name = tree.get("tensor", tree.get("given"))
        return lambda find: find(name)
    if "kind" not in tree:
        constant = tree["constant"] if "constant" in tree else names.decode(tree)
        return lambda _: constant
    parts = [(stored_key(key), builder(item)) for key, item in tree["members"]]
    if "given" in tree["kind"]:
        source = tree["kind"]["given"]
        return lambda find: _assembler(find(source))(
            find(source), [(key, make(find)) for key, make in parts]
        )
    kind = names.decode(tree["kind"])
    assemble = _assembler(kind)
    return lambda find: assemble(kind, [(key, make(find)) for key, make in parts])


def builder(tree: Tree) -> Builder:
    """Finds the tree's classes now, so that a missing one is refused before any launch."""
    make = _bare_builder(tree)
    hung = {key: builder(item) for key, item in tree.get("attributes", {}).items()}

    def make_with_attributes(find: Callable[[str], Any]) -> Any:
        made: object = make(find)
        made.__dict__.update({key: make_one(find) for key, make_one in hung.items()})
        return made

    return make_with_attributes if hung else make


def _is_nameable(key: Any) -> bool:
    """Whether a dict's key reads the same in every process. A parameter and its `id` don't."""
    is_address = type(key) is int and key >= 1 << 32
    return attributes.is_constant(key) and not is_address


def nested_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for place, (key, item) in enumerate(items):
            shown = field_name(key) if _is_nameable(key) else f"#{place}"
            yield from nested_tensors(f"{name}.{shown}", item)
