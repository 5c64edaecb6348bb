"""Changes objects for a while, and puts them back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_ABSENT = object()


@contextlib.contextmanager
def replacing(holder: object, **attributes: Any) -> Iterator[None]:
    """Gives one object these attributes meanwhile. They hide its class's methods too."""
    own = vars(holder)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards each of its modules is in the mode that it had, which may not be the model's."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
