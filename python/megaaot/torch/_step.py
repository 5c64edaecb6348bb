"""A step: finds the bundle for each call, and launches it."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch

from megaaot._errors import UsageError
from megaaot.torch import _gradients, _key, _record, _settings, _state
from megaaot.torch._call import Call, parameter_names
from megaaot.torch._finder import Finder
from megaaot.torch._launch import Loaded
from megaaot.torch._parallel import Parallel
from megaaot.torch._residence import Residence, house
from megaaot.torch._sharing import Share, objects_of

P = ParamSpec("P")
R = TypeVar("R")


def _closed(*_: Any, **__: Any) -> Any:
    raise UsageError("the step has been closed; make a new one")


def _accepts(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


class Step(Generic[P, R]):
    """Call it as you would call the function. Make one with `megaaot.torch.step`."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str,
        state: Mapping[str, object],
        config: dict[str, Any],
        on_miss: str,
        slot: int | None,
        data_parallel: bool,
    ) -> None:
        self._function, self._slot = function, slot
        self._share, self._config = Share(state), config
        self._finder = Finder(name, on_miss)
        self._is_disabled = _settings.is_disabled()
        self._names = parameter_names(function)
        self._survey: _key.Survey | None = None
        self._residence: Residence | None = None
        self._inventory = _state.Inventory()
        self._trainable: dict[str, torch.Tensor] = {}
        self._parallel = Parallel(objects_of(state), self._is_disabled) if data_parallel else None
        self._key: str | None = None

    @property
    def key(self) -> str | None:
        """The key of the bundle that the last call ran, or None if it ran the function."""
        return self._key

    def tensors(self) -> dict[str, torch.Tensor]:
        """The state's tensors, by the names that the C loader and `megaaot run` know them by."""
        self._refresh()
        for rate in self._inventory.rates:
            rate.send()
        return {slot.name: slot.tensor.detach() for slot in self._inventory.slots}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._is_disabled:
            return self._run_plainly(args, kwargs)
        survey = self._refresh()
        call = Call(self._names, args, kwargs)
        self._finder.changes.calls += 1
        loaded = self._select(survey, call, None)
        if loaded is not None and loaded.use.needs is not None:
            held = _gradients.held(self._trainable)
            if not held and loaded.use.needs:
                raise UsageError(
                    f"the step '{self._finder.name}' reads gradients, and no parameter has one; "
                    "run a backward pass before it"
                )
            if held != loaded.use.needs:
                loaded = self._select(survey, call, held)
        self._key = loaded.bundle.key if loaded else None
        if loaded is None:
            return self._run_plainly(args, kwargs)
        result: R = loaded.launch(call.tensors | survey.extras, self._inventory.rates)
        return result

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Loads or records the bundle for a call like this one, and trains nothing.

        The example inputs are given as to a call, or as one tuple, which is taken for the arguments
        if the function can take that many. Prepare a state's steps in the order in which they are
        called, since one may use the gradients that another leaves.
        """
        if self._is_disabled:
            return
        survey = self._refresh()
        is_packed = len(args) == 1 and isinstance(args[0], tuple | list)
        if is_packed and _accepts(self._function, args[0], kwargs):
            args = tuple(args[0])
        call, residence = Call(self._names, args, kwargs), self._residence
        assert residence is not None
        held = _gradients.held(self._trainable) or residence.expected_gradients
        # What the step leaves is what it finds the next time.
        for _ in range(2):
            loaded = self._select(survey, call, None)
            if loaded is not None and held and loaded.use.needs not in (None, held):
                loaded = self._select(survey, call, held)
            if loaded is not None:
                held = held - loaded.use.clears | loaded.use.leaves
        self._key = loaded.bundle.key if loaded else None
        residence.expected_gradients = held

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a data-parallel step accumulates gradients and doesn't average them."""
        return self._parallel.syncing(False) if self._parallel else contextlib.nullcontext()

    def release_scratch(self) -> None:
        """Gives back the memory for activations, until any step of this state is next called."""
        if self._residence is not None:
            self._residence.release_scratch()

    def close(self) -> None:
        """Unloads the step and releases the scratch. The state lasts as long as its objects."""
        residence = self._residence
        self._move_to(None)
        if residence is not None:
            residence.release_scratch()
        self._share.leave()
        self._function, self._config, self._parallel = _closed, {}, None
        self._survey, self._inventory, self._trainable = None, _state.Inventory(), {}

    def _run_plainly(self, args: Any, kwargs: Any) -> R:
        if self._parallel is None:
            return self._function(*args, **kwargs)
        result: R = self._parallel.run_plainly(self._function, args, kwargs)
        return result

    def _move_to(self, residence: Residence | None) -> None:
        self._finder.forget()
        self._residence = residence

    def _take_survey(self) -> _key.Survey:
        return _key.survey(self._function, self._share.state, self._config, self._inventory)

    def _refresh(self) -> _key.Survey:
        if self._survey is not None and self._survey.watch.holds():
            return self._survey
        if self._function is _closed:
            _closed()
        # What these hold of replaced tensors would look as if the trainer still used it.
        self._survey, self._inventory = None, _state.Inventory()
        self._inventory = _state.take_inventory(self._share.union())
        residence = house(self._inventory, self._slot)
        if residence is not self._residence:
            self._move_to(residence)
        self._trainable = self._inventory.trainable()
        for loaded in filter(None, self._finder.by_fields.values()):
            loaded.attach(self._inventory)
        self._survey = self._take_survey()
        return self._survey

    def _select(
        self, survey: _key.Survey, call: Call, held: _gradients.Names | None
    ) -> Loaded | None:
        """`held` asks for a bundle other than the usual one: for these gradients exactly."""
        known = (
            survey.identity,
            call.signature,
            held,
            self._parallel and self._parallel.is_syncing,
        )
        if known not in self._finder.by_call:
            assert self._residence is not None
            subject = _record.Subject(
                self._function,
                call,
                held,
                self._parallel,
                self._inventory,
                self._residence,
                survey,
                self._take_survey,
            )
            self._finder.by_call[known] = self._finder.find(subject)
        return self._finder.by_call[known]


def step(
    function: Callable[P, R],
    *,
    name: str,
    state: Mapping[str, object],
    config: dict[str, Any] | None = None,
    on_miss: Literal["record", "error", "eager"] = "record",
    slot: int | None = None,
    data_parallel: bool = False,
) -> Step[P, R]:
    """Wraps a training step, so that it runs as a stored CUDA graph.

    On a hit `function` is never called. On a miss it is warmed up, recorded, verified and stored,
    and training goes on as if none of that had touched the state. Outputs are copies.

    name: of the program, in the cache and the lock file.
    state: by name, the modules, optimizers, GradScalers and tensors that outlive a call. At the
        first call their tensors move into an arena. Steps with any of them in common share it.
    config: whatever else the graph depends on that the key can't see.
    on_miss: "record", raise MissError, or run the function ("eager"). MEGAAOT_ON_MISS overrides it.
    slot: the arena's address, from 0 to 7. By default, the first that is free.
    data_parallel: takes the place of DDP. Every rank must make the step, and call it, together.
    """
    if not callable(function):
        raise UsageError(f"a step is made from a function, not from {type(function).__name__}")
    return Step(
        function, name, state, {} if config is None else config, on_miss, slot, data_parallel
    )
