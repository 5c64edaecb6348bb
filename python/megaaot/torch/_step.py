"""A step: finds the bundle for each call, and launches it."""

import collections
import json
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch

from megaaot._errors import Error, MissError, UsageError
from megaaot._handles import Bundle, Request, Scalar
from megaaot._library import library
from megaaot.torch import _key, _record, _settings, _state, _tensors, _trees
from megaaot.torch._call import Call, parameter_names

P = ParamSpec("P")
R = TypeVar("R")

# A value that brings this many new keys within this many calls is taken to keep changing.
CHANGES_MAX, CHANGES_WINDOW = 3, 100

_GRAD = operator.attrgetter("grad")


class _Loaded:
    def __init__(self, bundle: Bundle, inputs: list[str], residence: _state.Residence) -> None:
        def view(name: str) -> torch.Tensor:
            return _tensors.view_of(bundle.tensor(name), residence.device, bundle)

        note = json.loads(bundle.note(_record.NOTE))
        self.bundle, self.residence = bundle, residence
        self.graph = bundle.graph(_record.GRAPH)
        self.inputs = [
            (name, name.encode(), view(name), bundle.tensor(name).bytes) for name in inputs
        ]
        self.make_outputs = _trees.builder(note["outputs"], view)
        self.leaves_gradients: bool = note["leaves_gradients"]
        self.generator = torch.cuda.default_generators[residence.device.index]

    def launch(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        lib, handle, residence = library(), self.bundle.pointer, self.residence
        stream = torch.cuda.current_stream(residence.device)
        if torch.cuda.is_current_stream_capturing():
            raise UsageError("a step is a graph already, and can't be captured into another")
        # All the steps of a state share its scratch.
        if residence.stream is not None and residence.stream != stream:
            stream.wait_stream(residence.stream)
        residence.stream = stream
        for name, encoded, view, size in self.inputs:
            source = tensors[name]
            if source.stride() != view.stride():
                source = view.copy_(source)
            lib.megaaot_write_tensor(handle, encoded, source.data_ptr(), size, stream.cuda_stream)
        lib.megaaot_set_random(handle, self.generator.initial_seed(), self.generator.get_offset())
        lib.megaaot_launch(self.graph, stream.cuda_stream)
        self.generator.set_offset(lib.megaaot_random_offset(handle))
        return self.make_outputs()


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
        self._state, self._config = dict(state), config
        self._on_miss = _settings.miss_policy(on_miss)
        self._is_disabled = _settings.is_disabled()
        self._names = parameter_names(function)
        self._survey: _key.Survey | None = None
        self._residence: _state.Residence | None = None
        self._inventory = _state.Inventory()
        self._parameters: list[torch.Tensor] = []
        # None stands for a miss that is run plainly.
        self._by_call: dict[tuple[str, Any], _Loaded | None] = {}
        self._by_fields: dict[str, _Loaded | None] = {}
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
        return {slot.name: slot.tensor.detach() for slot in self._inventory.slots}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._is_disabled:
            return self._function(*args, **kwargs)
        survey = self._refresh()
        call = Call(self._names, args, kwargs)
        self._calls += 1
        known = (survey.identity, call.signature)
        if known not in self._by_call:
            self._by_call[known] = self._find(survey, call)
        loaded = self._by_call[known]
        self._key = loaded.bundle.key if loaded else None
        if loaded is None:
            return self._function(*args, **kwargs)
        if list(map(id, map(_GRAD, self._parameters))).count(id(None)) != len(self._parameters):
            self._drop_gradients(loaded)
        result: R = loaded.launch(call.tensors | survey.extras)
        return result

    def _drop_gradients(self, loaded: _Loaded) -> None:
        """A step that leaves gradients behind was verified to ignore those that it finds."""
        if not loaded.leaves_gradients:
            raise UsageError(
                "the parameters hold gradients, which the function would add to and a graph can't; "
                "do the whole backward pass inside the step, or call zero_grad() first"
            )
        for parameter in self._parameters:
            parameter.grad = None

    def _take_survey(self) -> _key.Survey:
        return _key.survey(self._function, self._state, self._config, self._inventory)

    def _refresh(self) -> _key.Survey:
        if self._survey is not None and self._survey.watch.holds():
            return self._survey
        self._survey = None
        self._inventory = _state.take_inventory(self._state)
        self._parameters = [slot.tensor for slot in self._inventory.parameters()]
        residence = _state.house(self._inventory, self._slot)
        if residence is not self._residence:
            self._by_call.clear()
            self._by_fields.clear()
        self._residence = residence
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

    def _find(self, survey: _key.Survey, call: Call) -> _Loaded | None:
        residence = self._residence
        assert residence is not None
        call.check(residence.device, survey.extras)
        fields = survey.fields | call.fields()
        identity = repr((survey.identity, call.fields(), call.dims()))
        if identity not in self._by_fields:
            self._check_settled(fields)
            with torch.cuda.device(residence.device):
                # This makes the context current on this thread.
                torch.cuda.current_stream().query()
                request = Request(self._name, survey.source, residence.arena, call.dims(), fields)
                subject = _record.Subject(
                    self._function, call, self._inventory, residence, survey, self._take_survey
                )
                bundle = self._obtain(request, subject)
                inputs = [*call.tensors, *survey.extras]
                self._by_fields[identity] = _Loaded(bundle, inputs, residence) if bundle else None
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
                warnings.warn(f"megaaot: {error}", stacklevel=4)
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
    state: by name, the modules, optimizers and tensors that outlive a call. At the first call their
        tensors move into an arena. Steps that are given the same state share it.
    config: whatever else the graph depends on that the key can't see.
    on_miss: "record", raise MissError, or run the function ("eager"). MEGAAOT_ON_MISS overrides it.
    slot: the arena's address, from 0 to 7. By default, the first that is free.
    """
    if not callable(function):
        raise UsageError(f"a step is made from a function, not from {type(function).__name__}")
    return Step(function, name, state, {} if config is None else config, on_miss, slot)
