"""The values that cross between the host and the GPU during a step's calls.

A graph can't wait for the host, nor the host for a graph that is being captured. So the warm-up
notes each crossing, and the later calls are given stand-ins:

- A *read* gets the answer that the first call got, and the real one goes to an output, where a
  launch compares it. So every call takes the path of the one that is being recorded.
- An upload comes from a *constant* if it is the same at every call, and otherwise from an input.
"""

import collections
import contextlib
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import address_map
from megaaot.torch import _compat, _tensors
from megaaot.torch._compat import crossings as compat
from megaaot.torch._compat.crossings import Kernel
from megaaot.torch._engine import host_work
from megaaot.torch._engine.assumptions import Answers, Assumption, UnmetError
from megaaot.torch._engine.recording import undo, waits
from megaaot.torch._engine.recording.host_values import HostValues, bytes_of, is_on_host
from megaaot.torch._key import code, natives
from megaaot.torch._key.reading import Reading, paths_of
from megaaot.torch._tensors import Tensors

# An answer is stored in the bundle, so it must be too small to be weights or a batch.
_ANSWER_ELEMENTS_MAX = 64
_MAY_BE_DATA = "what may be data from a file, an array or a long list"
_KEEP_IN_TENSOR = "Keep that in a tensor, on the host or the GPU, that is made before the step"


@dataclass(eq=False)
class Crossing:
    kind: Literal["answer", "constant", "upload", "unserved"]
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    place: str  # for messages
    value: Any  # a read's answer as Python's numbers, or an upload's bytes
    site: Any = None  # of a read: its code, its line, and which time that line reads
    why: str = ""  # what an upload is, if it is unserved

    written: frozenset[int] = frozenset()  # the storages that operators wrote before a read
    # Whether it is a truth or a count. Any other answer is stored only if no batch changes it.
    may_vary: bool = True

    def like(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def on_host(self) -> torch.Tensor:
        if self.kind == "answer":
            return torch.tensor(self.value, dtype=self.dtype, device="cpu").view(self.shape)
        return torch.frombuffer(bytearray(self.value), dtype=self.dtype).view(self.shape)

    def on_gpu(self, device: torch.device) -> torch.Tensor:
        return torch.empty_like(self.like(), device=device).copy_(self.on_host())

    def check_number(self, real: Any) -> None:
        """Refuses a number other than the answer, before a kernel can take it for a size."""
        if type(self.value) is not bool and repr(real) != repr(self.value):
            raise waits.refusal(
                self.place,
                f"it waits for the GPU for a value that never settles ({self.value}, then {real}), "
                "and each would need a recording of its own",
            )


class _Stop(BaseException):
    """Ends a call at a read. It is no Exception, which the step might catch."""


def copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _place() -> str:
    return waits.place_of(traceback.walk_stack(sys._getframe()))


def _asker() -> str:
    frame = waits.own_frame()
    return code.label(frame.f_code, frame.f_globals) if frame else "backward"


class Crossings:
    """Wrap each call in `tracing` or `standing_in`. `settle` and `conclude` come between those."""

    def __init__(self, answers: Answers, may_assume: bool) -> None:
        self._answers, self._may_assume = answers, may_assume
        self.arguments: Tensors = {}  # those of the coming call that are on the host
        self.plan: list[Crossing] = []
        self.assumptions: list[Assumption] = []
        self.work: list[host_work.Operation] = []
        self.generators: list[Any] = []  # that the work draws from
        self.tensors: Tensors = {}  # on the GPU, by each crossing's name
        self.on_answer: Callable[[Crossing], None] = lambda _: None  # once it is in its output
        self._counting: Callable[[Crossing, Any], None] | None = None
        self._pinned: dict[Any, Any] = {}  # each site's first answer
        self._calls: list[tuple[list[Crossing], list[Assumption], HostValues]] = []
        self._losses: dict[int, str] = {}
        self._starts: dict[int, Callable[[], object]] = {}  # these rewind the generators

    # The traced calls

    def rewind(self) -> None:
        """Puts the host's generators back, so that every call draws what the real one will."""
        for put_back in self._starts.values():
            put_back()

    def _remember(self, generator: Any) -> None:
        if id(generator) not in self._starts and (access := natives.generator_access(generator)):
            self._starts[id(generator)] = functools.partial(access[1], access[0]())

    @contextlib.contextmanager
    def tracing(self, is_old: Callable[[Any], bool]) -> Iterator[HostValues]:
        met: list[Crossing] = []
        assumptions: list[Assumption] = []
        visits: collections.Counter[Any] = collections.Counter()

        def assume(answer: Any, output: str | None = None) -> int:
            if not self._may_assume:
                raise waits.refusal(
                    _place(),
                    "it waits for the GPU or draws on the host to choose a path, and the ranks of "
                    "a data-parallel step must all take one",
                    "Choose outside the step, and pass the result as an argument",
                )
            assumptions.append(Assumption(_asker(), answer, output))
            return len(assumptions) - 1

        def read(tensor: torch.Tensor) -> Crossing:
            frame, real = waits.own_frame(), tensor.tolist()
            line = frame and (frame.f_code, frame.f_lineno)
            visits[line] += 1
            site, name = (line, visits[line]), f"answer:{len(assumptions) + 1}"
            value = self._pinned.setdefault((site, tensor.dtype, tensor.shape), real)
            # The first call has stand-ins for gradients, so a launch knows better.
            value = self._answers.found(assumptions, _asker(), value)
            kind = tensor.dtype, tuple(tensor.shape)
            met.append(Crossing("answer", name, *kind, _place(), value, site))
            met[-1].written = frozenset(followed.written)
            met[-1].check_number(real)
            assume(value, name)
            return met[-1]

        def upload(stock: Kernel, target: torch.Tensor, source: torch.Tensor, waits: bool) -> None:
            name = f"upload:{sum(one.kind != 'answer' for one in met) + 1}"
            kind: Any = "upload" if followed.upload(name, source, waits) else "constant"
            layout = source.dtype, tuple(source.shape)
            met.append(Crossing(kind, name, *layout, _place(), bytes_of(source)))
            stock(target, source, False)

        self.rewind()
        followed = HostValues(self.arguments, is_old, assume, _place, self._remember)
        self._calls.append((met, assumptions, followed))
        with _diverting(read, upload):
            yield followed

    def counts_read(self) -> set[int]:
        """The whole numbers that the last traced call has read from the GPU so far."""
        answers = [one.value for met, _, _ in self._calls[-1:] for one in met if one.site]
        return {number for number in _compat.tree_leaves(answers) if type(number) is int}

    def settle(self) -> tuple[list[Any], list[torch.Tensor]]:
        """Takes the last traced call as the one to record. Returns the generators that a launch
        will advance, and the tensors on the host that it will read again."""
        self.plan, self.assumptions, self._followed = self._calls[-1]
        for _, _, followed in self._calls:
            self._losses = followed.losses | self._losses
        # A line that reads several counts could be reading the batch, one number at a time.
        counts = collections.defaultdict(set)
        for one in (one for one in self.plan if type(one.value) is int):
            counts[one.site[0]].add(one.value)
        for one in (one for one in self.plan if one.kind == "answer"):
            is_count = type(one.value) is int and len(counts[one.site[0]]) == 1
            one.may_vary = is_count or type(one.value) is bool
        used = {source for entry in self._followed.needed() for source in entry.sources}
        kept = [self._followed.sources[source] for source in used - self._losses.keys()]
        return [o for o in kept if not torch.is_tensor(o)], [o for o in kept if torch.is_tensor(o)]

    def conclude(self, reading: Reading, may_have_read_data: bool) -> None:
        """Makes the work for a launch, now that it is known where a later process finds things."""
        paths, followed = paths_of(reading.objects), self._followed
        for name, tensor in followed.arguments.items():
            if line := followed.losses.get(id(tensor)):
                raise UsageError(
                    f"{name} is on {tensor.device}, and {line} uses it there in a way that a graph "
                    "can't follow; move it to the GPU before the step"
                )
        given = {id(torch.default_generator), *map(id, followed.arguments.values())}
        dropped = {
            number
            for number, source in followed.sources.items()
            if not (number in paths or number in given)
            or (number in self._losses and not torch.is_tensor(source))
        }
        self.work, self.generators = followed.conclude(lambda one: paths.get(id(one)), dropped)
        line = self._losses.get(id(torch.default_generator))
        # Its state may be put back afterwards, and so not show the draw.
        if line and id(torch.default_generator) in followed.drawn_from:
            raise undo.draw_refusal(line, "PyTorch's CPU generator", "the step")
        if may_have_read_data and followed.constant_place:
            cause = f"its work on the host uses {_MAY_BE_DATA}"
            if any(kind == "constant" for kind, _, _ in self.work):
                raise waits.refusal(followed.constant_place, cause, _KEEP_IN_TENSOR)
        served = {name for kind, name, _ in self.work if kind == "upload"}
        for one in self.plan:
            if one.kind == "constant" and len(one.value) > address_map().constant_bytes_max:
                one.kind, one.why = "unserved", f"{len(one.value)} bytes, too many to store"
            elif one.kind == "constant" and may_have_read_data and math.prod(one.shape) > 1:
                one.kind, one.why = "unserved", _MAY_BE_DATA
            if one.kind == "upload" and one.name not in served:
                raise waits.refusal(one.place, "it uploads what megaaot can't work out again")

    def assumes_every_read(self) -> bool:
        """Whether all that the traced calls read from the GPU is in the key, as an answer."""
        sites = {one.site for one in self.plan}
        return all(one.site in sites for met, _, _ in self._calls for one in met if one.site)

    # The later calls

    @contextlib.contextmanager
    def standing_in(self, is_plain: bool) -> Iterator[None]:
        """A plain call, for verification, also checks the numbers that it reads."""
        coming = iter(self.plan)

        def take(tensor: torch.Tensor, is_read: bool) -> Crossing:
            one = next(coming, None)
            wanted = is_read, tensor.dtype, tuple(tensor.shape)
            if one is None or (one.kind == "answer", one.dtype, one.shape) != wanted:
                raise waits.refusal(
                    _place(), "it waits for the GPU at some calls and not at others"
                )
            return one

        def read(tensor: torch.Tensor) -> Crossing:
            one = take(tensor, True)
            if self._counting:
                self._counting(one, tensor.tolist())
            elif is_plain:
                one.check_number(tensor.tolist())
            self.tensors[one.name].copy_(tensor.detach())
            self.on_answer(one)
            return one

        def upload(stock: Kernel, target: torch.Tensor, source: torch.Tensor, _: bool) -> None:
            one = take(source, False)
            if one.kind == "unserved":
                raise waits.refusal(one.place, f"it uploads {one.why}", _KEEP_IN_TENSOR)
            if bytes_of(source) != one.value:
                raise waits.refusal(one.place, "it uploads values that differ from call to call")
            stock(target, self.tensors[one.name], False)

        self.rewind()
        with _diverting(read, upload), compat.hiding_capture():
            yield
        for one in coming:
            raise waits.refusal(one.place, "it waits for the GPU at some calls and not at others")

    @contextlib.contextmanager
    def counting_answers(self, last: Crossing) -> Iterator[list[Crossing]]:
        """Gathers the answers that hold in a later call, and stops it at one that doesn't, or
        else at the `last`."""
        held: list[Crossing] = []

        def count(read: Crossing, real: Any) -> None:
            if not read.may_vary:
                read.check_number(real)
            held.extend([read] if repr(real) == repr(read.value) else [])
            if read is last or read not in held:
                raise _Stop

        self._counting = count
        try:
            with contextlib.suppress(_Stop):
                yield held
        finally:
            self._counting = None

    @contextlib.contextmanager
    def checking_work(self, who: str, reading: Reading, line: str) -> Iterator[None]:
        """Around a later call: refuses it unless a launch would draw and upload the same."""

        def redo() -> None:
            try:
                made = host_work.run(self.work, reading.objects, self.arguments)
            except UnmetError as unmet:
                asker = self.assumptions[unmet.index].asker
                raise waits.refusal(asker, "it draws what megaaot can't draw again") from None
            for one in self.plan:
                if one.kind == "upload" and bytes_of(made[one.name][0]) != one.value:
                    raise waits.refusal(one.place, "it uploads what megaaot can't work out again")

        others = host_work.generators_of(self.generators, reading.objects)
        self.rewind()
        with undo.refusing_host_draws(who, line, others, redo):
            yield


@contextlib.contextmanager
def _diverting(read: Callable[[torch.Tensor], Crossing], upload: Kernel) -> Iterator[None]:
    """Sends the step's own reads and uploads to these, and all else on to PyTorch's kernels."""

    def is_answer(tensor: torch.Tensor) -> bool:
        most = 1 if tensor.is_floating_point() or tensor.is_complex() else _ANSWER_ELEMENTS_MAX
        return _tensors.on_gpu(tensor) and 0 < tensor.numel() <= most and not tensor.is_complex()

    def on_read(stock: Kernel, tensor: torch.Tensor) -> Any:
        if compat.is_compiling() or not is_answer(tensor):
            return stock(tensor)
        return read(tensor.detach().reshape(())).value

    def on_copy(stock: Kernel, target: torch.Tensor, source: torch.Tensor, *rest: bool) -> Any:
        if is_on_host(target) == is_on_host(source) or compat.is_compiling():
            return stock(target, source, *rest)
        if is_on_host(source) and _tensors.on_gpu(target) and source.numel():
            upload(stock, target, source, not any(rest))
        elif is_on_host(target) and is_answer(source):
            answer = read(source.detach().reshape(()) if source.numel() == 1 else source.detach())
            target.detach().copy_(answer.on_host())
        else:
            stock(target, source, *rest)
        return target

    with compat.intercepting(on_read, on_copy):
        yield
