"""Compares a simulated graph with the plain step, in the trials that the library would run."""

import ctypes
import importlib
import itertools

import torch

from simulated_gpu import draws, joint, memory

_ROUNDS, _SEED = 3, 0x1BADC0DE5EED


def _refusal(message):
    return importlib.import_module("megaaot").UsageError(message)


def _read(layouts):
    return {one.address: ctypes.string_at(one.address, one.bytes) for one in layouts if one.bytes}


def _write(contents):
    for address, data in contents.items():
        ctypes.memmove(address, data, len(data))


def _values(layouts):
    view_of = importlib.import_module("megaaot.torch._tensors").view_of
    return {one.name: view_of(one, torch.device("cpu"), None).clone() for one in layouts}


class Recording:
    """What the library has been told of the recording in progress."""

    def __init__(self, arena):
        self.tensors, self.constants = [], {}
        self._arena, self.graphs, self._state, self._initial = arena, {}, {}, {}
        self.save(gradients=False)

    def save(self, gradients):
        """Each trial starts from the values that the state, or its gradients, have now."""
        layouts = [one for one in self._arena if (one.role == "gradient") == gradients]
        self._state |= {one.name: one for one in layouts}
        self._initial |= _read(layouts)

    def add_graph(self, name, graph):
        if graph.reads_host:
            raise _refusal(f"cannot record graph '{name.decode()}': it copies from host memory")
        self.graphs[name] = graph

    def _of(self, role):
        return [one for one in self.tensors if one.role == role]

    def _is_in_arena(self, place):
        if place.address in memory.CONSTANTS:
            return any(0 <= place.address - at < len(data) for at, data in self.constants.items())
        slot = self._arena[0].address // (2 * memory.AREA_BYTES) if self._arena else None
        is_own = slot is None or place.address // (2 * memory.AREA_BYTES) == slot
        return place.address in memory.SAVED or (place.address in memory.ARENAS and is_own)

    def _poison(self, with_saved):
        used = [place for graph in self.graphs.values() for place in graph.used]
        for one in [*used, *self.tensors]:
            if memory.is_scratch(one.address) or (with_saved and one.address in memory.SAVED):
                memory.poison(one.address, one.bytes)

    def _trial(self, make_call):
        """Returns the outputs of each call, and then the state."""
        _write(self._initial)
        results = {}
        for index, (round_, name) in enumerate(itertools.product(range(_ROUNDS), self.graphs)):
            self._poison(with_saved=index % len(self.graphs) == 0)
            make_call(index, round_, name)
            results[f"call {index + 1}"] = _values(self._of("output"))
        return results | {"state": _values(self._state.values())}

    def _replay(self, name):
        graph = self.graphs[name]
        words = (draws.GENERATOR.initial_seed(), draws.GENERATOR.get_offset())
        for address, word in zip(graph.counter or (), words, strict=False):
            ctypes.c_uint64.from_address(address).value = word
        joint.replay(graph) if graph.is_joint else graph.run()
        draws.GENERATOR.graphsafe_get_state().set_offset(words[1] + graph.increment)

    def verify(self, make_inputs, run_plain, user):
        for graph in self.graphs.values():
            for place, name in graph.used.items():
                if not self._is_in_arena(place):
                    raise _refusal(f"the recording fails: {name} may use memory outside the arena")
        call_type, inputs = importlib.import_module("megaaot._native.library").Call, []

        def call_plainly(index, round_, name):
            call = ctypes.pointer(call_type(name, round_, index == 0, _SEED))
            failed = make_inputs(call, user)
            inputs.append(_read(self._of("input")))
            if failed or run_plain(call, user):
                raise _refusal("the plain step failed during verification")

        def replay(index, _round, name):
            _write(inputs[index])
            self._replay(name)

        expected = self._trial(call_plainly)
        for name, values in expected["state"].items():
            if self._state[name].role == "parameter" and values.isnan().any():
                raise _refusal(f"'{name}' has NaNs after the plain step")
        used = {place.address for graph in self.graphs.values() for place in graph.used}
        constants = {
            start: data
            for start, data in self.constants.items()
            if any(0 <= address - start < len(data) for address in used)
        }
        _write(constants)
        with draws.starting_at(_SEED, 0):
            replayed = self._trial(replay)
        if any(ctypes.string_at(at, len(data)) != data for at, data in constants.items()):
            raise _refusal("the recording changes a tensor that was made during the warm-up")
        try:
            torch.testing.assert_close(replayed, expected, equal_nan=True)
        except AssertionError as error:
            raise _refusal(f"the recording doesn't do what the plain step does: {error}") from None
