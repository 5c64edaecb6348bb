"""A simulated graph: PyTorch's operators on fixed addresses, which can be stored as text."""

import base64
import ctypes
import functools
import pickle
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from simulated_gpu import draws, memory


def map_tensors(function, value):
    """For an operator's arguments or results. PyTorch's pytrees are slow while a step is traced."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, one) for one in value])
    return value


def tensors_in(*trees):
    found = []
    map_tensors(lambda one: found.append(one) or one, trees)
    return found


@dataclass(frozen=True)
class Place:
    """Where a tensor lies. It doesn't keep the memory, as a kernel's argument doesn't."""

    address: int
    bytes: int
    dtype: torch.dtype
    shape: tuple
    strides: tuple

    @classmethod
    def of(cls, tensor):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((count - 1) * stride for count, stride in steps)) * tensor.itemsize
        return cls(tensor.data_ptr(), size, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def view(self):
        flat = memory.bytes_at(self.address, self.bytes).view(self.dtype)
        return flat.as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Value:
    """A tensor that a kernel is given by value: a number on the host, or one with no memory."""

    items: object
    dtype: torch.dtype
    shape: tuple

    def view(self):
        return torch.tensor(self.items, dtype=self.dtype).reshape(self.shape)


def _operator(name):
    return functools.reduce(getattr, name.split("."), torch.ops)


def _storage_of(tensor):
    return tensor.untyped_storage()._cdata


class Graph:
    def __init__(self):
        # Each is an operator's name, the grad mode (the CPU's LSTM looks at it), the arguments, and
        # the places of the new results.
        self.nodes = []
        self.used = {}  # each place, and the name of an operator that uses it
        self.counter = None  # the addresses of the seed and the offset, if it draws
        self.increment = 0  # how far it moves the offset
        # Each is a count of nodes, and then None for a pause, or the address and bytes assumed.
        self.stops = []
        self.undo = []  # each is the address of some state, that of its copy, and a size
        # For each stop and each collective: its count of nodes, and how to tell the library of it.
        self.cuts, self.marks = [], []
        self.is_joint = False  # whether it has a collective
        self.reads_host = False
        self._bound = None

    def add(self, func, args, kwargs, result):
        """Notes an operator that has just run, unless a GPU would have had nothing to do."""
        given = set(map(_storage_of, tensors_in(args, kwargs)))
        made = {
            index: one
            for index, one in enumerate(tensors_in(result))
            if one.is_cpu and one.numel() and _storage_of(one) not in given
        }
        is_idle = torch.Tag.inplace_view in func.tags or "empty" in func.__name__
        if is_idle or not (made or func._schema.is_mutable):
            return
        describe = functools.partial(self._describe, str(func))
        tensors = map_tensors(describe, (args, kwargs, made))
        self.nodes.append((str(func), torch.is_grad_enabled(), *tensors))

    def _describe(self, name, tensor):
        if memory.is_on_gpu(tensor) and tensor.numel() and not tensor._is_zerotensor():
            assert not (tensor.is_conj() or tensor.is_neg()), "lazy views aren't simulated"
            place = Place.of(tensor)
            self.used[place] = name
            return place
        self.reads_host |= not memory.is_on_gpu(tensor) and bool(tensor.dim() and tensor.numel())
        return Value(tensor.tolist(), tensor.dtype, tuple(tensor.shape))

    def redirect(self, old, new):
        """Changes the address of a seed or an offset."""

        def moved(words):
            return tuple(new if word == old else word for word in words)

        self.counter = self.counter and moved(self.counter)
        self.nodes = [
            (name, grad, moved(args) if name == draws.SEEK else args, *rest)
            for name, grad, args, *rest in self.nodes
        ]
        self._bound = None

    def to_text(self):
        parts = self.nodes, self.used, self.counter, self.stops, self.undo, self.cuts, self.is_joint
        return base64.b64encode(pickle.dumps(parts)).decode()

    @classmethod
    def from_text(cls, text):
        graph = cls()
        parts = pickle.loads(base64.b64decode(text))
        graph.nodes, graph.used, graph.counter, graph.stops, graph.undo = parts[:5]
        graph.cuts, graph.is_joint = parts[5:]
        return graph

    def run(self, start=0, end=None):
        """Runs these nodes. As a launch does, it passes by autograd, autocast and any modes."""
        if start == 0:
            self._words = [ctypes.c_uint64.from_address(at).value for at in self.counter or ()]
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            memory.allocating_from(None),
            draws.starting_at(*self._words or (0, 0)),
        ):
            if self._bound is None:
                self._bound = [
                    (_operator(name), *pytree.tree_map_only((Place, Value), _view, rest))
                    for name, *rest in self.nodes
                ]
            for func, has_grad, args, kwargs, made in self._bound[start:end]:
                torch._C._set_grad_enabled(has_grad)
                results = tensors_in(func(*args, **kwargs))
                for index, view in made.items():
                    view.copy_(results[index])
            self._words = draws.GENERATOR.initial_seed(), draws.GENERATOR.get_offset()


def _view(described):
    return described.view()
