"""A step: finds the bundle for each call, and launches it."""

import collections
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch

from megaaot._errors import Error, MissError, UsageError
from megaaot._handles import Bundle, Request, Scalar
from megaaot.torch import _code, _gradients, _key, _record, _settings, _state
from megaaot.torch._call import Call, parameter_names
from megaaot.torch._launch import Loaded
from megaaot.torch._residence import Residence, house
from megaaot.torch._sharing import Share

P = ParamSpec("P")
R = TypeVar("R")

# A value that brings this many new keys within this many calls is taken to keep changing.
CHANGES_MAX, CHANGES_WINDOW = 3, 100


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
    ) -> None:
        self._function, self._name, self._slot = function, name, slot
        self._share, self._config = Share(state), config
        self._on_miss = _settings.miss_policy(on_miss)
        self._is_disabled = _settings.is_disabled()
        self._names = parameter_names(function)
        self._survey: _key.Survey | None = None
        self._residence: Residence | None = None
        self._inventory = _state.Inventory()
        self._trainable: dict[str, torch.Tensor] = {}
        # None stands for a miss that is run plainly.
        self._by_call: dict[tuple[Any, ...], Loaded | None] = {}
        self._by_fields: dict[str, Loaded | None] = {}
        self._values: dict[str, dict[str, int]] = collections.defaultdict(dict)
        self._calls = 0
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
            return self._function(*args, **kwargs)
        survey = self._refresh()
        call = Call(self._names, args, kwargs)
        self._calls += 1
        loaded = self._select(survey, call, None)
        if loaded is not None and loaded.use.needs is not None:
            held = _gradients.held(self._trainable)
            if not held and loaded.use.needs:
                raise UsageError(
                    f"the step '{self._name}' reads gradients, and no parameter has one; run a "
                    "backward pass before it"
                )
            if held != loaded.use.needs:
                loaded = self._select(survey, call, held)
        self._key = loaded.bundle.key if loaded else None
        if loaded is None:
            return self._function(*args, **kwargs)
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

    def release_scratch(self) -> None:
        """Gives back the memory for activations, until any step of this state is next called."""
        if self._residence is not None:
            self._residence.release_scratch()

    def close(self) -> None:
        """Unloads the step and releases the scratch. The state lasts as long as its objects."""
        self.release_scratch()
        self._move_to(None)
        self._share.leave()
        self._function, self._config = _closed, {}
        self._survey, self._inventory, self._trainable = None, _state.Inventory(), {}

    def _move_to(self, residence: Residence | None) -> None:
        self._by_call.clear()
        self._by_fields.clear()
        self._residence = residence

    def _take_survey(self) -> _key.Survey:
        return _key.survey(self._function, self._share.state, self._config, self._inventory)

    def _refresh(self) -> _key.Survey:
        if self._survey is not None and self._survey.watch.holds():
            return self._survey
        if self._function is _closed:
            _closed()
        self._survey = None
        self._inventory = _state.take_inventory(self._share.union())
        residence = house(self._inventory, self._slot)
        if residence is not self._residence:
            self._move_to(residence)
        trainable = self._inventory.trainable()
        # The bundles stay right when a parameter is replaced by one like it.
        if list(map(id, trainable.values())) != list(map(id, self._trainable.values())):
            for loaded in filter(None, self._by_fields.values()):
                loaded.attach(trainable)
        self._trainable = trainable
        self._survey = self._take_survey()
        return self._survey

    def _check_settled(self, fields: dict[str, Scalar]) -> None:
        """Each new value costs a recording, so one that never settles would stall the run."""
        for name, value in fields.items():
            # When each value was first seen; the first is no change.
            firsts = self._values[name]
            if repr(value) in firsts:
                continue
            recent = [
                call for call in [*firsts.values()][1:] if call > self._calls - CHANGES_WINDOW
            ]
            if len(recent) + 1 >= CHANGES_MAX:
                raise UsageError(
                    f"{name} keeps changing (it is now {value}), and each value needs a recording "
                    "of its own; make it a tensor on the GPU, and change that in place"
                )
            firsts[repr(value)] = self._calls

    def _select(
        self, survey: _key.Survey, call: Call, held: _gradients.Names | None
    ) -> Loaded | None:
        """`held` asks for a bundle other than the usual one: for these gradients exactly."""
        known = (survey.identity, call.signature, held)
        if known not in self._by_call:
            self._by_call[known] = self._find(survey, call, held)
        return self._by_call[known]

    def _find(
        self, survey: _key.Survey, call: Call, held: _gradients.Names | None
    ) -> Loaded | None:
        residence = self._residence
        assert residence is not None
        call.check(residence.device, survey.extras)
        own = call.fields()
        if held is not None:
            own["gradients:held"] = f"{len(held)} {_code.digest(repr(sorted(held)).encode())}"
        identity = repr((survey.identity, own, call.dims()))
        if identity not in self._by_fields:
            self._check_settled(survey.fields | call.fields())
            with torch.cuda.device(residence.device):
                # This makes the context current on this thread.
                torch.cuda.current_stream().query()
                torch.cuda.empty_cache()
                fields = survey.fields | own
                request = Request(self._name, survey.source, residence.arena, call.dims(), fields)
                subject = _record.Subject(
                    self._function,
                    call,
                    held,
                    self._inventory,
                    residence,
                    survey,
                    self._take_survey,
                )
                bundle = self._obtain(request, subject)
                inputs = [*call.tensors, *survey.extras]
                self._by_fields[identity] = (
                    Loaded(bundle, inputs, residence, self._trainable) if bundle else None
                )
        return self._by_fields[identity]

    def _obtain(self, request: Request, subject: _record.Subject) -> Bundle | None:
        try:
            return Bundle(request)
        except Error as error:
            # A cache that is damaged or out of reach costs time, as a miss does.
            could_not_load = str(error).startswith("cannot load")
            if self._on_miss == "error" or could_not_load or isinstance(error, UsageError):
                raise
            if self._on_miss == "eager" or not isinstance(error, MissError):
                warnings.warn(f"megaaot: {error}", stacklevel=6)
        if self._on_miss == "eager":
            return None
        _settings.check_watching()
        _record.record(request, subject)
        return Bundle(request)


def step(
    function: Callable[P, R],
    *,
    name: str,
    state: Mapping[str, object],
    config: dict[str, Any] | None = None,
    on_miss: Literal["record", "error", "eager"] = "record",
    slot: int | None = None,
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
    """
    if not callable(function):
        raise UsageError(f"a step is made from a function, not from {type(function).__name__}")
    return Step(function, name, state, {} if config is None else config, on_miss, slot)
