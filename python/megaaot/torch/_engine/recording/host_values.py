"""Follows the values on the host that can differ from call to call, through one traced call.

Such a value comes from a *source*: a generator of random numbers, an argument on the host, or a
tensor there that the step reaches. Each operator and each comparison that is applied to one is
written down, for a launch to do again (see `host_work`). A use that can't be written down is a
*loss* of its sources. A lost tensor goes into the key by its value, and anything else is refused.
"""

import contextlib
import ctypes
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot.torch import _compat, _tensors
from megaaot.torch._compat import crossings
from megaaot.torch._engine import host_work
from megaaot.torch._key import values

Sources = frozenset[int]  # by id

_CONSTANT_ELEMENTS_MAX = 4096
# These give one of so many numbers that an equal one, met later, is that one.
_CONTINUOUS = frozenset(["rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"])
_SCALING = frozenset(["add", "sub", "rsub", "mul", "div", "neg"])  # these keep it so


@dataclass(eq=False)
class Entry:
    """One operation. Its operands' tree refers to earlier entries, and to sources, as objects."""

    kind: str
    name: Any
    operands: Any
    sources: Sources
    is_needed: bool = False  # whether it counts for itself, and not only for what uses it
    reads: set[int] = field(default_factory=set)  # storages, by id
    writes: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Followed:
    """A tensor or a number that is being followed."""

    value: Any  # held, so that no other gets its id or its storage
    tree: Any
    sources: Sources
    is_own: bool = True  # whether the call made its memory
    is_continuous: bool = False


def is_on_host(value: Any) -> bool:
    is_plain = type(value) in _tensors.PLAIN_CLASSES and _tensors.storage_of(value) is not None
    return is_plain and value.is_cpu and not _tensors.on_gpu(value)


def bytes_of(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _storage(tensor: torch.Tensor) -> int:
    return _compat.storage_id(tensor.untyped_storage())


def _changed(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The operands that an operator writes. Batch normalisation doesn't declare its statistics."""
    schema = _compat.schema_of(func)
    if schema is None or not (schema.is_mutable or "batch_norm" in schema.name):
        return []
    given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
    is_training = given.get("training") is True
    names = [
        one.name
        for one in schema.arguments
        if (one.alias_info and one.alias_info.is_write)
        or (is_training and one.name.startswith("running_"))
    ]
    return _tensors.operands(list(map(given.get, names)))


class HostValues:
    """`assume` is told of each answer, and returns its number among the call's assumptions."""

    def __init__(
        self,
        arguments: _tensors.Tensors,
        is_old: Callable[[Any], bool],
        assume: Callable[[Any], int],
        place: Callable[[], str],
        before_draw: Callable[[Any], None],
    ) -> None:
        self.arguments, self.is_old = arguments, is_old
        self._assume, self._place, self._before_draw = assume, place, before_draw
        # By `generator_id`, since an operator is given a new Python object for one each time.
        self._generators: dict[int, torch.Generator] = {}
        self.meet_generator(torch.default_generator)
        self.entries: list[Entry] = []
        self.sources: dict[int, Any] = {}
        self.losses: dict[int, str] = {}  # by source, the line that first lost it
        self.numbers: dict[float, Followed] = {}
        self.drawn_from: set[int] = set()  # PyTorch's generators that an operator has advanced
        self.written: set[int] = set()  # the storages on the GPU that operators have written
        self.constant_place = ""  # the first line that takes several numbers for a constant
        # Whether the operator is dispatched by code that may read its result with no operator.
        self.is_unseen: Callable[[], bool] = bool
        self._states: dict[bytes, Entry] = {}  # that PyTorch's generators were asked for
        self.gives_python = False  # whether a float that is read now goes to Python, and not to C
        self._tensors: dict[int, Followed] = {}  # by id
        self._memory: dict[int, Sources] = {}  # what each storage's values come from
        self._constants: dict[int, torch.Tensor] = {}  # by storage, those taken not to change
        self._awaited: dict[int, Followed] = {}  # given to C, which has to dispatch or lose them
        self._uploading: list[torch.Tensor] | None = None  # the operands of a GPU's operator
        self._arguments = set(map(id, arguments.values()))
        for name, tensor in arguments.items():
            self._add_source(tensor, ["argument", name])

    def meet_generator(self, generator: torch.Generator) -> None:
        self._generators.setdefault(crossings.generator_id(generator), generator)
        self._before_draw(generator)

    def _add_source(self, tensor: torch.Tensor, tree: Any) -> None:
        self.sources[id(tensor)] = tensor
        self._follow(Followed(tensor, tree, frozenset([id(tensor)]), is_own=False))
        if tensor.requires_grad or _storage(tensor) in self._constants:
            self.lose([id(tensor)])

    def _follow(self, one: Followed) -> None:
        self._tensors[id(one.value)] = one
        memory = _storage(one.value)
        self._memory[memory] = self._memory.get(memory, frozenset()) | one.sources

    def lose(self, sources: Iterable[int]) -> None:
        for source in sources:
            if source not in self.losses:
                self.losses[source] = self._place()

    def find(self, tensor: Any) -> Followed | None:
        """The tensor as it is followed, or None for one that is the same at every call."""
        if not is_on_host(tensor):
            return None
        if id(tensor) not in self._tensors and self.is_old(tensor):
            self._add_source(tensor, ["object", tensor])
        found = self._tensors.get(id(tensor))
        if found is not None:
            found.sources = self._memory[_storage(tensor)]
        elif _storage(tensor) in self._memory:
            # It has another's memory by a way that dispatches nothing, such as `.data`.
            self.lose(self._memory[_storage(tensor)])
        else:
            self._constants[_storage(tensor)] = tensor
        return found

    def lose_all(self, objects: Iterable[Any]) -> None:
        """For values that go where they can't be followed."""
        for one in objects:
            if found := self.find(one) or self.find_number(one):
                self.lose(found.sources)

    def find_number(self, value: Any) -> Followed | None:
        return self.numbers.get(float(value)) if isinstance(value, float) else None

    def await_dispatch(self, tensors: Iterable[Any]) -> None:
        """C is given these. It may read their memory, unless it passes them on to an operator."""
        self._awaited = {id(one): found for one in tensors if (found := self.find(one))}

    def begin_instruction(self) -> None:
        awaited, self._awaited, self.gives_python = self._awaited, {}, False
        for one in awaited.values():
            self.lose(one.sources)

    def _is_drawn_or_given(self, sources: Sources) -> bool:
        return any(
            one in self._arguments or not torch.is_tensor(self.sources[one]) for one in sources
        )

    def add(
        self, kind: str, name: Any, args: Any, kwargs: Any, generator: Any = None
    ) -> Entry | None:
        """Writes an operation down, or else loses its sources. It draws from `generator`."""
        entry = Entry(kind, name, None, frozenset(), generator is not None)
        if generator is not None:
            self._before_draw(generator)
            self.sources[id(generator)], entry.sources = generator, frozenset([id(generator)])
        leaves = _compat.tree_leaves((args, kwargs))
        for found in filter(None, (self.find(one) or self.find_number(one) for one in leaves)):
            entry.sources |= found.sources

        def known(one: Any) -> Any:
            if type(one) is int:
                return None
            if isinstance(one, torch.Generator) and generator is None:
                raise values.UnstorableError("generator")
            if isinstance(one, torch.Generator) or one is generator:
                return ["object", generator]
            if type(one) is Followed:
                return one.tree
            if not isinstance(one, torch.Tensor):
                return None
            entry.reads.add(_storage(one))
            return (self._tensors.get(id(one)) or self._constant(one)).tree

        try:
            numbered = [self.find_number(one) or one for one in args]
            entry.operands = values.encode((numbered, kwargs), known)
        except values.UnstorableError:
            self.lose(entry.sources)
            return None
        self.entries.append(entry)
        return entry

    def _constant(self, tensor: torch.Tensor) -> Followed:
        """Writes down a tensor that is the same at every call, as it is now."""
        if tensor.numel() > _CONSTANT_ELEMENTS_MAX or tensor.is_complex():
            raise values.UnstorableError("large tensor")
        if tensor.numel() > 1:
            self.constant_place = self.constant_place or self._place()
        operands = values.encode(([tensor.detach()], {}), lambda _: None)
        self.entries.append(Entry("constant", "", operands, frozenset(), writes={_storage(tensor)}))
        return Followed(tensor, ["result", self.entries[-1]], frozenset())

    def add_answer(self, entry: Entry, answer: Any, is_continuous: bool = False) -> None:
        """Takes a number that Python is given. A continuous one is followed to its comparisons, and
        any other is assumed as it is."""
        entry.is_needed, tree = True, ["result", entry]
        if type(answer).__module__ == "numpy" and not getattr(answer, "ndim", 1):
            self.entries.append(Entry("method", "item", _operands([tree]), entry.sources, True))
            answer, tree = answer.item(), ["result", self.entries[-1]]
        if isinstance(answer, float) and is_continuous:
            self.numbers[answer] = Followed(answer, tree, entry.sources)
        elif type(answer) in (bool, int) or (type(answer) is float and self._is_given(entry)):
            operands = _operands([tree, answer])
            self.entries.append(
                Entry("assume", self._assume(answer), operands, entry.sources, True)
            )
        elif answer is not None:
            self.lose(entry.sources)

    def save_state(self, generator: torch.Generator) -> None:
        """For a checkpoint, which saves a generator's state to draw the same again."""
        if entry := self.add("method", "get_state", [generator], {}, generator):
            self._states[bytes_of(generator.get_state())] = entry

    def restore_state(self, generator: torch.Generator, state: Any) -> None:
        saved = self._states.get(bytes_of(state)) if torch.is_tensor(state) else None
        if saved is None:
            self.lose([id(generator)])
        else:
            found = Followed(state, ["result", saved], saved.sources)
            self.add("method", "set_state", [generator, found], {}, generator)

    def _is_given(self, entry: Entry) -> bool:
        return all(torch.is_tensor(self.sources[one]) for one in entry.sources)

    def dispatch(self, func: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Runs one of PyTorch's operators, and writes it down if it is the host's work."""
        given = _tensors.operands(args, kwargs)
        followed = [found for one in given if (found := self.find(one))]
        for one in followed:
            self._awaited.pop(id(one.value), None)
        schema, device = _compat.schema_of(func), kwargs.get("device")
        is_own = schema is not None and schema.name.startswith("aten::")
        if not is_own or not all(map(is_on_host, given)) or (device and device.type != "cpu"):
            self.written.update(
                filter(None, map(_tensors.storage_of, _changed(func, args, kwargs)))
            )
            with self._expecting_uploads(followed):
                return run()
        generator = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            named = kwargs.get("generator") or torch.default_generator
            # One that the call has made and seeded draws the same at every call.
            generator = self._generators.get(crossings.generator_id(named))
        if (not followed and generator is None) or schema.name == "aten::is_pinned":
            result = run()
            if schema.name.startswith("aten::empty") and is_on_host(result):
                # What it held before may have been data, and may be stored as a constant.
                result.untyped_storage().fill_(0)
            return result
        return self._run_on_host(func, args, kwargs, generator, run)

    def _run_on_host(
        self, func: Any, args: Any, kwargs: Any, generator: Any, run: Callable[[], Any]
    ) -> Any:
        entry = self.add("operator", str(func), args, kwargs, generator)
        before = generator and generator.get_state()
        result = run()
        if generator and not torch.equal(before, generator.get_state()):
            self.drawn_from.add(id(generator))
        made, given = _tensors.operands(result), _tensors.operands(args, kwargs)
        if entry is None:
            return result
        if not all(map(is_on_host, made)):
            self.entries.remove(entry)
            self.lose_all(given)
            return result
        operands = [found for one in given if (found := self._tensors.get(id(one)))]
        borrowed = {_storage(one.value) for one in operands if not one.is_own}
        is_mutable = _compat.schema_of(func).is_mutable
        changed = _changed(func, args, kwargs)
        returned = set(map(id, made))
        is_astray = any(_storage(one) in borrowed or id(one) not in returned for one in changed)
        if is_astray or self.is_unseen():
            self.lose(entry.sources)
        is_by_numbers = func is torch.ops.aten.index.Tensor and not any(
            one.dtype in (torch.bool, torch.uint8) for one in given[1:]
        )
        if torch.Tag.dynamic_output_shape in func.tags and not is_by_numbers:
            self.lose(entry.sources)
        is_continuous = func.overloadpacket.__name__ in _CONTINUOUS
        for index, tensor in enumerate(made):
            tree = ["result", entry] if tensor is result else ["part", entry, index]
            is_wide = tensor.dtype in (torch.float32, torch.float64)
            is_view = not is_mutable and _storage(tensor) in entry.reads
            is_scaled = func.overloadpacket.__name__ in _SCALING and len(given) == 1
            keeps = (is_view or is_scaled) and all(one.is_continuous for one in operands)
            is_own = _storage(tensor) not in borrowed
            self._follow(
                Followed(tensor, tree, entry.sources, is_own, is_wide and (is_continuous or keeps))
            )
            entry.writes.add(_storage(tensor))
        if not made and self._is_drawn_or_given(entry.sources):
            is_followed = self.gives_python and all(one.is_continuous for one in operands)
            self.add_answer(entry, result, is_followed)
        elif not made:
            self.lose(entry.sources)
        return result

    @contextlib.contextmanager
    def _expecting_uploads(self, followed: list[Followed]) -> Iterator[None]:
        """Around an operator of the GPU's. It takes by value any operand that it doesn't upload."""
        self._uploading = [one.value for one in followed]
        try:
            yield
        finally:
            left, self._uploading = self._uploading, None
            self.lose_all(left)

    def upload(self, name: str, tensor: torch.Tensor, waits: bool) -> bool:
        """Writes an upload down, and returns True, unless it is the same at every call."""
        found = self.find(tensor)
        if found is None:
            return False
        self._awaited.pop(id(tensor), None)
        self._uploading = self._uploading and [one for one in self._uploading if one is not tensor]
        entry = self.add("upload", name, [tensor], {"is_own": found.is_own, "waits": waits})
        assert entry is not None
        entry.is_needed = True
        return True

    def needed(self, dropped: Collection[int] = ()) -> list[Entry]:
        """The entries that matter to a launch, but for those of the `dropped` sources."""
        kept: list[Entry] = []
        wanted: set[int] = set()
        idle = {*map(id, self._generators.values())} - self.drawn_from
        for entry in reversed(self.entries):
            if entry.kind == "method" and entry.sources <= idle:
                continue
            if entry.sources.isdisjoint(dropped) and (entry.is_needed or entry.writes & wanted):
                kept.append(entry)
                wanted |= entry.reads
        return kept[::-1]

    def conclude(
        self, path_of: Callable[[Any], str | None], dropped: Collection[int]
    ) -> tuple[list[host_work.Operation], list[values.Tree]]:
        """The work for a launch, and the generators that it draws from."""
        kept = self.needed(dropped)
        numbers = {id(entry): number for number, entry in enumerate(kept)}

        def resolve(tree: Any) -> Any:
            if type(tree) is Entry:
                return numbers[id(tree)]
            if type(tree) is not list:
                return tree
            if tree[:1] == ["object"] and tree[1] is torch.default_generator:
                return ["named", "torch", "default_generator"]
            if tree[:1] == ["object"] and type(tree[1]) is not str:
                return ["object", path_of(tree[1])]
            return list(map(resolve, tree))

        used = {source for entry in kept for source in entry.sources}
        drawn = [o for n, o in self.sources.items() if n in used and not torch.is_tensor(o)]
        work = [[entry.kind, entry.name, resolve(entry.operands)] for entry in kept]
        return work, [resolve(["object", one]) for one in drawn]


def _operands(trees: list[Any]) -> Any:
    return ["tuple", ["list", *trees], ["dict"]]
