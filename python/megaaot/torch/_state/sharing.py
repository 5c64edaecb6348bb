"""Steps whose states have anything in common share one state: the union of theirs."""

import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from megaaot.torch._calls.trees import field_name
from megaaot.torch._state import discovery

Objects = dict[str, object]


def _flatten(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}.{field_name(key)}", item)
    elif value is not None:
        yield name, value


def objects_of(state: Mapping[str, object]) -> Objects:
    return dict(item for key in sorted(state) for item in _flatten(field_name(key), state[key]))


def _identities(objects: Objects) -> set[int]:
    found = set(map(id, objects.values()))
    for value in objects.values():
        if isinstance(value, torch.nn.Module):
            found.update(map(id, value.parameters()), map(id, value.buffers()))
        elif isinstance(value, torch.optim.Optimizer):
            found.update(id(p) for group in value.param_groups for p in group["params"])
    return found


class Share:
    """One step's part in a state."""

    def __init__(self, name: str, state: Mapping[str, object] | None, function: Any = None) -> None:
        """With no `state`, it is what `function` names."""
        self.name, self._function = name, function
        self._state = None if state is None else dict(state)
        # It outlasts the steps that brought parts of it, so the others needn't be recorded again.
        self._union: Objects = {}
        _shares[self] = None

    @property
    def state(self) -> Objects:
        return discovery.discover(self._function) if self._state is None else self._state

    def settle(self) -> Objects:
        """Fixes the state. That waits until it is needed, since a script may define its step before
        its model or its optimizer."""
        if self._state is None:
            self._state = discovery.checked(self.name, self.state)
        return self._state

    def _relatives(self) -> list["Share"]:
        """The shares that overlap this one, directly or not, and itself, in order of making."""
        if len(_shares) == 1:
            return [self]
        parts = {share: _identities(objects_of(share.state)) for share in _shares}
        reached, count = set(parts[self]), 0
        while count < len(reached):
            count = len(reached)
            reached = reached.union(*(part for part in parts.values() if part & reached))
        return [share for share, part in parts.items() if part & reached or share is self]

    def _largest_first(self) -> list["Share"]:
        """The largest names the state and its parts, so a step that uses only some of them changes
        no key."""
        return sorted(self._relatives(), key=lambda one: -len(objects_of(one.state)))

    def state_name(self) -> str:
        return self._largest_first()[0].name

    def _join(self) -> Objects:
        union: Objects = {}
        for share in self._largest_first():
            for name, value in objects_of(share.state).items():
                if not any(value is known for known in union.values()):
                    while name in union:
                        name += "'"
                    union[name] = value
        return union

    def union(self) -> Objects:
        own = set(map(id, objects_of(self.settle()).values()))
        for share in [self, *_shares]:
            if own and own <= set(map(id, share._union.values())):
                self._union = share._union
                return self._union
        # A step that is only garbage would otherwise be in the key, or not, by chance.
        if set(map(id, self._join().values())) != own:
            gc.collect()
        union = self._join()
        for share in self._relatives():
            share._union = union
        return union

    def leave(self) -> None:
        _shares.pop(self, None)
        self._state, self._function, self._union = {}, None, {}


_shares: "weakref.WeakKeyDictionary[Share, None]" = weakref.WeakKeyDictionary()
