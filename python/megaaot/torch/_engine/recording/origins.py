"""Which of the tensors that a warm-up keeps are shown not to depend on weights or data.

Only those may be stored in a bundle as constants. A tensor is *pure* if every operator that made or
changed it was given only pure tensors and host values, and drew no random number.
"""

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import address_map
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import wrappers
from megaaot.torch._compat import crossings
from megaaot.torch._engine.recording import capture
from megaaot.torch._key.authors import Author
from megaaot.torch._key.tracing.access_log import Site

Storage = torch.UntypedStorage

# These take only a shape or a type from the tensor that they are given.
_FROM_NOTHING = re.compile(r"aten::(lift_fresh|new_.*|(empty|zeros|ones|full)_like)")


# The address and size of each pure allocation. One may serve later recordings of this process.
_pure_allocations: set[tuple[int, int]] = set()


def _tensors_among(values: Any) -> list[torch.Tensor]:
    return [leaf for one in _tensors.operands(values) for _, leaf in wrappers.leaves("", one)]


def _storages(values: Any) -> list[Storage]:
    """The storages of the GPU tensors among the values."""
    real = (one for one in _tensors_among(values) if _tensors.on_gpu(one) and not one.is_meta)
    return [one.untyped_storage() for one in real if _compat.has_storage(one)]


def _bytes_of(storage: Storage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _kept_allocations() -> set[tuple[int, int]]:
    constants = address_map().constants
    return {(at, size) for at, size in capture.live_allocations() if at in constants and size}


class Origins(_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_operands: Callable[[list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._on_operands = on_operands
        # If it is set, it is given each operator, its operands, and a function that runs it.
        self.follower: Callable[[Any, Any, Any, Callable[[], Any]], Any] | None = None
        self.operators: set[str] = set()
        self.has_read_data = False  # on the host, after which any number may have come from it
        self.host_draw = ""  # the line that last drew from PyTorch's CPU generator
        # Each pure storage has a copy, which shows a write by a kernel that isn't an operator.
        self._pure: dict[int, tuple[weakref.ref[Storage], torch.Tensor]] = {}
        self._is_compiling = False
        self._before_compiling: set[tuple[int, int]] = set()
        _pure_allocations.intersection_update(_kept_allocations())
        _compat.leave_alone([inspect.unwrap(Origins.__torch_dispatch__).__code__])

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _is_pure(self, storage: Storage) -> bool:
        if id(storage) not in self._pure:
            return False
        with crossings.unseen():
            return torch.equal(self._pure[id(storage)][1], _bytes_of(storage))

    def _mark(self, storage: Storage) -> None:
        pure, number = self._pure, id(storage)
        pure[number] = (
            weakref.ref(storage, functools.partial(pure.pop, number)),
            _bytes_of(storage).clone(),
        )

    def vouch(self, tensor: torch.Tensor) -> None:
        """Takes it as pure: its values come from the key alone."""
        self._mark(tensor.untyped_storage())

    def is_pure(self, tensor: torch.Tensor) -> bool:
        return not self.has_read_data and all(map(self._is_pure, _storages(tensor)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo takes every mode away while it traces, except under DistributedDataParallel.
        if self._is_compiling or _compat.is_faking():
            return func(*args, **(kwargs or {}))
        # A wrapper goes first, and what it does with its inner tensors then comes here.
        if any(map(wrappers.is_wrapper_class, types)):
            return NotImplemented
        schema = _compat.schema_of(func)
        is_operator = schema is not None
        name, given = schema.name if is_operator else "", _storages((args, kwargs))
        self.operators |= {name} - {""}
        if name.startswith("symm_mem::"):
            raise UsageError(
                f"{name} uses symmetric memory, which belongs to one live job and can't be "
                "recorded; use plain collectives, and turn async tensor parallelism off"
            )
        if not _FROM_NOTHING.fullmatch(name):
            self._on_operands(_tensors_among((args, kwargs)))
        sources = [] if _FROM_NOTHING.fullmatch(name) else given
        is_pure = all(id(one) in self._pure for one in sources) and all(map(self._is_pure, sources))
        may_draw = is_operator and torch.Tag.nondeterministic_seeded in func.tags
        is_pure &= name.startswith("aten::") and not may_draw
        host_state = torch.get_rng_state() if may_draw else None
        run = functools.partial(func, *args, **(kwargs or {}))
        result = self.follower(func, args, kwargs or {}, run) if self.follower else run()
        if host_state is not None and not torch.equal(host_state, torch.get_rng_state()):
            frame = sys._getframe()
            self.host_draw = Site(frame.f_code, frame.f_globals, Author.MACHINERY, frame).line()
        made = _storages(result)
        if is_operator and sources and not is_pure:
            is_download = name in _compat.COPY_OPERATORS and torch.is_tensor(result) and not made
            self.has_read_data |= is_download or torch.Tag.data_dependent_output in func.tags
        if name.startswith(("aten::empty", "aten::new_empty")):
            # What it held before may have been weights.
            for storage in (
                one for one in made if one.nbytes() <= address_map().constant_bytes_max
            ):
                _bytes_of(storage).zero_()
        # A collective's schema doesn't say that it writes.
        is_mutable = not is_operator or schema.is_mutable or name.startswith("c10d::")
        fresh = [
            one for one in made if name == "aten::lift_fresh" or all(one is not g for g in given)
        ]
        for storage in fresh + (
            _storages((args[:1], (kwargs or {}).get("out"))) if is_mutable else []
        ):
            if is_pure and storage.nbytes() <= address_map().constant_bytes_max:
                self._mark(storage)
            else:
                self._pure.pop(id(storage), None)
        return result

    def on_compile(self, is_starting: bool) -> None:
        """Takes what a compiler keeps as pure, unless it is freezing the weights into its code."""
        self._is_compiling = is_starting
        if is_starting:
            self._before_compiling = _kept_allocations()
        elif not _compat.is_freezing():
            _pure_allocations.update(_kept_allocations() - self._before_compiling)

    def settle(self) -> tuple[set[tuple[int, int]], int]:
        """The pure allocations among those still kept, and how many others there are."""
        alive = [
            _compat.revived(reference)
            for reference, _ in list(self._pure.values())
            if not self.has_read_data
        ]
        pure = [one for one in alive if one is not None and self._is_pure(one)]
        _pure_allocations.update((storage.data_ptr(), storage.nbytes()) for storage in pure)
        self._pure.clear()
        kept = _kept_allocations()
        _pure_allocations.intersection_update(kept)
        return set(_pure_allocations), len(kept - _pure_allocations)
