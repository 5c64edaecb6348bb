"""Decides how each value of a call is taken apart, or that it is given whole."""

import collections
import functools
import types
from typing import Any

import torch

from megaaot.torch._calls import (
    attributes,
    containers,
    dtensors,
    functions,
    names,
    objects,
    wrappers,
)
from megaaot.torch._calls.carriers import WRAPPER
from megaaot.torch._calls.containers import CONTAINER
from megaaot.torch._calls.members import Form, Members
from megaaot.torch._calls.objects import NATIVE_NODE, OBJECT
from megaaot.torch._compat import pytree, ranks

_COMMON = dict.fromkeys([dict, list, tuple, collections.OrderedDict], CONTAINER) | functions.FORMS
# These outlive a call, and the key knows them as they are.
_LASTING = (type, types.ModuleType, torch.nn.Module, torch.optim.Optimizer, torch.GradScaler)


def form_of(kind: type) -> Form | None:
    """None for a plain tensor, a constant, and whatever can't be taken apart."""
    if kind in _COMMON:
        return _COMMON[kind]
    return _form_of(kind, pytree.is_registered(kind))


@functools.lru_cache(maxsize=256)
def _form_of(kind: type, is_registered: bool) -> Form | None:
    if ranks.is_dtensor_class(kind) or ranks.is_awaited_class(kind):
        return dtensors.FORM if ranks.is_dtensor_class(kind) else dtensors.AWAITED
    if issubclass(kind, torch.Tensor):
        return WRAPPER if wrappers.is_wrapper_class(kind) else None
    if issubclass(kind, (*attributes.CONSTANTS, *_LASTING)):
        return None
    is_container = containers.is_container(kind)
    # A registered container's constructor may take anything, but a record's takes its fields.
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "_fields")
    if is_container and (is_record or not is_registered):
        return CONTAINER
    if objects.can_copy(kind):
        return OBJECT
    if is_container:
        return CONTAINER
    return NATIVE_NODE if pytree.has_children(kind) else None


def members_of(value: Any) -> Members | None:
    form = form_of(type(value))
    return None if form is None else form.members_of(value)


def hung_on(value: Any) -> dict[str, Any]:
    """The attributes of a plain tensor or a container that aren't among its members."""
    form = form_of(type(value))
    if form is CONTAINER:
        return attributes.of(value, form.members_of(value))
    return attributes.of(value) if form is None and isinstance(value, torch.Tensor) else {}


def _is_lasting_function(value: Any) -> bool:
    """Whether it has a name in its module, or is a decorator's work, such as torch.compile's."""
    if type(value) is types.MethodType:
        return False
    return bool(vars(value)) or names.name_of(value) is not None


def is_unregistered(value: Any) -> bool:
    """Whether it is an object that only its attributes say anything about."""
    return form_of(type(value)) is OBJECT and not pytree.is_registered(type(value))


def holds_tensor(value: Any) -> bool:
    waiting, seen = [value], {}
    while waiting:
        one = waiting.pop()
        if isinstance(one, torch.Tensor):
            return True
        if id(one) not in seen:
            seen[id(one)] = one
            waiting += [item for _, item in members_of(one) or ()]
    return False


def is_whole(value: Any, holder: Any) -> bool:
    """Whether the value is given whole. `holder` has it as a member, or is None for an argument.

    An object with no tensor has nothing to copy, and the step may tell it from others by `is`. One
    that a function has captured is most often a trainer or a model, of which it uses a little.
    """
    kind, is_captured = type(value), type(holder) in functions.FORMS
    if isinstance(value, torch.Tensor):
        return is_captured and isinstance(value, torch.nn.Parameter)
    if isinstance(value, attributes.CONSTANTS):
        return False
    if kind in functions.FORMS:
        return _is_lasting_function(value)
    if form_of(kind) is not None:
        return is_unregistered(value) and (is_captured or not holds_tensor(value))
    if callable(value) or isinstance(value, (*_LASTING, torch.Generator)):
        return True
    # Data of another kind, such as an array, is refused where the caller can convert it.
    return pytree.is_registered(kind) or form_of(type(holder)) not in (None, CONTAINER)
