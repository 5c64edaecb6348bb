"""Gives a launch the random numbers that the library's own counter doesn't cover.

That counter serves the default generator. For every other generator on the GPU, the seed and the
offset are inputs of the bundle, and the generator is advanced after the launch.

cuDNN's RNNs keep their dropout state in a buffer (see `_compat.rnn`), which is copied in and out.
Seeding a stale buffer takes a number from the default generator in the middle of the step, and so
shifts every later draw. Those later draws therefore have a seed and an offset of their own.

Nothing is advanced until the launch has succeeded, so one that fails can be made again.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Bundle
from megaaot._native.library import Layout, library
from megaaot.torch._compat import rnn
from megaaot.torch._key import generators

# In the place of a generator's path, for the default generator's draws from the first RNN on.
RNN = "cudnn_rnn"
RNN_STATE = f"{RNN}:dropout_state"
_DEFAULT = "the default generator"

Position = tuple[int, int]  # a generator's seed and offset


class RnnNote(NamedTuple):
    """How far the default generator advances before the first RNN with dropout, and after it."""

    before: int
    after: int
    leaves_stale: bool  # whether the step restores that generator, as checkpointing does


@dataclass
class DrawNote:
    increments: dict[str, int] = field(default_factory=dict)  # by the generator's path
    rnn: RnnNote | None = None
    after_pause: list[str] = field(default_factory=list)  # those drawn from after the first pause


def input_names(path: str) -> tuple[str, str]:
    return f"{path}:seed", f"{path}:offset"


def position_of(generator: torch.Generator) -> Position:
    return generator.initial_seed(), generator.get_offset()


def quietly(generator: torch.Generator) -> torch.Generator:
    """Another handle on the generator's state. Setting a seed or an offset through it doesn't make
    the RNNs' buffer stale."""
    return generator.graphsafe_get_state()


def make_stale(default: torch.Generator) -> None:
    """Has the next RNN with dropout seed a new buffer."""
    default.set_offset(default.get_offset())


def fill(view: torch.Tensor, word: int) -> None:
    """Writes an unsigned number of 64 bits to an i64 tensor."""
    view.fill_(word - (word >> 63 << 64))


def _check_apart(named: Mapping[str, torch.Generator]) -> None:
    """Refuses two generators with one state, whose draws the graph would treat as independent."""
    for (name, one), (other_name, other) in itertools.combinations(named.items(), 2):
        _, offset = position = position_of(one)
        if position != position_of(other):
            continue
        quietly(one).set_offset(offset + 4)
        is_shared = other.get_offset() != offset
        quietly(one).set_offset(offset)
        if is_shared:
            raise UsageError(
                f"{name} and {other_name} are two generators with one state, which a graph can't "
                "follow; use one of them for both, or make the other with clone_state()"
            )


class Advance:
    """Advances the generators for one launch, once that is past its assumptions."""

    def __init__(
        self,
        increments: list[tuple[torch.Generator, int]],
        reserved: Mapping[str, torch.Generator],
        finish_rnn: Callable[[], None] | None,
    ) -> None:
        self._increments, self._reserved, self._finish_rnn = increments, reserved, finish_rnn

    def _advance_others(self) -> None:
        while self._increments:
            generator, increment = self._increments.pop()
            quietly(generator).set_offset(generator.get_offset() + increment)

    def before(self, at_pause: Callable[[int], None] | None) -> Callable[[int], None] | None:
        """Wraps the host's work at a pause, so that its draws follow the graph's. It may not use a
        generator that the rest of the graph needs, whose place is fixed by then."""
        if at_pause is None:
            return None

        def pause(index: int) -> None:
            self._advance_others()
            before = {name: position_of(one) for name, one in self._reserved.items()}
            at_pause(index)
            for name in (n for n, one in self._reserved.items() if position_of(one) != before[n]):
                raise UsageError(
                    f"an optimizer that runs between two graphs draws from {name}, and so does the "
                    "rest of the step, so this call has been left unfinished; give the optimizer a "
                    "generator of its own"
                )

        return pause

    def finish(self) -> None:
        self._advance_others()
        if self._finish_rnn:
            self._finish_rnn()


class Draws:
    """Writes these inputs of one bundle. `view` makes a tensor on the bundle's memory."""

    def __init__(
        self,
        note: DrawNote,
        bundle: Bundle,
        device: torch.device,
        view: Callable[[Layout], torch.Tensor],
    ) -> None:
        self._note, self._bundle, self._device = note, bundle, device
        self._default = generators.default_of(device)
        names = [name for path in note.increments for name in input_names(path)]
        names += [*input_names(RNN), RNN_STATE] if note.rnn else []
        self._views = {name: view(bundle.tensor(name)) for name in names}

    def write(self, objects: Mapping[str, Any], stream: int) -> Advance:
        """Writes them from a reading's `objects`, and changes no generator."""
        named = {path: objects[path] for path in self._note.increments}
        _check_apart(named | {_DEFAULT: self._default})
        for path, generator in named.items():
            self._write_position(path, position_of(generator), stream)
        increments = [(named[path], one) for path, one in self._note.increments.items()]
        reserved = {path: named[path] for path in self._note.after_pause}
        if self._note.rnn is None:
            return Advance(increments, reserved, None)
        reserved[_DEFAULT] = self._default
        return Advance(increments, reserved, self._write_rnn(self._note.rnn, stream))

    def _write(self, name: str, source: torch.Tensor, stream: int) -> None:
        handle, size = self._bundle.pointer, self._views[name].nbytes
        library().megaaot_write_tensor(handle, name.encode(), source.data_ptr(), size, stream)

    def _write_position(self, path: str, position: Position, stream: int) -> None:
        for name, word in zip(input_names(path), position, strict=True):
            # Giving the library the input's own address tells it that this is filled in place.
            self._write(name, self._views[name], stream)
            fill(self._views[name], word)

    def _rnn_state_at(self, offset: int) -> tuple[torch.Tensor, int]:
        """The buffer that an RNN gets with the default generator at `offset`, and that generator's
        offset afterwards. The generator stays where it is."""
        generator = quietly(self._default)
        start = generator.get_offset()
        generator.set_offset(offset)
        try:
            return rnn.dropout_state(self._device), generator.get_offset()
        finally:
            generator.set_offset(start)

    def _write_rnn(self, note: RnnNote, stream: int) -> Callable[[], None]:
        seed, start = position_of(self._default)
        buffer, offset = self._rnn_state_at(start + note.before)
        was_stale = offset != start + note.before
        if was_stale:
            # If the launch fails, whatever runs in its place must seed the buffer itself.
            make_stale(self._default)
        state = self._views[RNN_STATE]
        if buffer.nbytes != state.nbytes:
            raise UsageError(
                f"cuDNN's dropout state has {buffer.nbytes} bytes on this GPU, and had "
                f"{state.nbytes} where the step was recorded; record it again, in another cache"
            )
        self._write(RNN_STATE, buffer, stream)
        self._write_position(RNN, (seed, offset), stream)

        def finish() -> None:
            if note.leaves_stale:
                make_stale(self._default)
            else:
                kept = self._rnn_state_at(start + note.before)[0] if was_stale else buffer
                kept.data.copy_(state)
            quietly(self._default).set_offset(offset + note.after)

        return finish
