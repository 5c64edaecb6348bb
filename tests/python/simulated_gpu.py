"""Stands in for CUDA graphs and the library, so that `megaaot.torch.block` runs on the CPU.

A graph is a list of operators on fixed memory, in a scratch and saved areas that are shared and
poisoned as the real ones are. That tests the adapter's side, and says nothing of CUDA's.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import types
import weakref

import torch
import torch.utils.checkpoint
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

AREA_BYTES = 1 << 30


def memory_at(address, size, _owner=None):
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def move_bytes(copies, _stream):
    for copy in copies:
        ctypes.memmove(*copy[:3])


class Area:
    def __init__(self):
        self.pages = mmap.mmap(-1, AREA_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.used = self.most = 0
        self.writer = None

    def take(self, size):
        address = self.start + self.used
        self.used += -(-max(size, 1) // 512) * 512
        self.most = max(self.most, self.used)
        assert self.used <= AREA_BYTES
        return address

    def holds(self, address):
        return 0 <= address - self.start < AREA_BYTES

    def poison(self):
        ctypes.memset(self.start, 0xFF, self.most)


class Pool:
    """It has no snapshot of its own, since PyTorch's is unsafe."""

    ids, alive = itertools.count(1), weakref.WeakSet()

    def __init__(self, area):
        self.area, self.segments, self.id = area, [], (0, next(self.ids))
        self.alive.add(self)

    def adopt(self, tensor):
        size = max(tensor.untyped_storage().nbytes(), 1)
        self.segments.append({"address": self.area.take(size), "total_size": size, "blocks": []})
        storage = memory_at(self.segments[-1]["address"], size).untyped_storage()
        storage[: tensor.untyped_storage().nbytes()].copy_(tensor.untyped_storage())
        return tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def memory_snapshot():
    return [one | {"segment_pool_id": pool.id} for pool in Pool.alive for one in pool.segments]


class Graph(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.operations = pool, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a capture waits"
        fixed = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        read = [t for t in pytree.tree_leaves(fixed) if isinstance(t, torch.Tensor)]
        storages = {tensor.untyped_storage().data_ptr() for tensor in read}
        results, shape = pytree.tree_flatten(func(*args, **(kwargs or {})))
        made = {}
        for index, one in enumerate(results):
            is_real = isinstance(one, torch.Tensor) and not one.is_meta
            if is_real and one.untyped_storage().data_ptr() not in storages:
                results[index] = self.pool.adopt(one)
                made[index] = results[index].detach()
        if made or func._schema.is_mutable:
            self.operations.append((func, fixed, read, made))
        return pytree.tree_unflatten(results, shape)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, (args, kwargs), _, made in self.operations:
                results = pytree.tree_leaves(func(*args, **kwargs))
                for index, place in made.items():
                    place.copy_(results[index])

    def raw_cuda_graph(self):
        return self

    def reset(self):
        pass


class Generator:
    seed = offset = 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0


class Library:
    """Every handle is a number, and `objects` has what it stands for."""

    def __init__(self, megaaot):
        self.megaaot, self.objects, self.numbers = megaaot, {}, itertools.count(1)
        self.cache, self.areas, self.scratch = {}, {}, Area()
        self.generator = self.drawing_from = Generator()
        self.recording, self.options = None, {}

    def __getattr__(self, name):
        if name in ("megaaot_request_free", "megaaot_unload", "megaaot_arena_free"):
            return lambda handle: None
        if name.removeprefix("megaaot_request_") in ("dim", "int", "float", "bool", "string"):
            return lambda handle, field, value: self.objects[handle.value].update({field: value})
        raise AttributeError(name)

    def give(self, handle, thing):
        handle.value = next(self.numbers)
        self.objects[handle.value] = thing

    def key_of(self, request):
        return repr(sorted(self.objects[request.value].items()))

    def megaaot_arena_reserve(self, slot, tensors, count, size, handle):
        self.give(handle, None)

    def megaaot_arena_move(self, handle, size, end):
        pass

    def megaaot_request_from_arena(self, name, source, size, arena, handle):
        self.give(handle, {b" name": name, b" source": source})

    def megaaot_request_on_event(self, handle, callback, user):
        pass

    def megaaot_request_option(self, handle, name, value):
        self.options[handle.value, name] = value

    def megaaot_request_saved_area(self, handle, area):
        self.objects[handle.value][b"arena.saved"] = area

    def megaaot_record_begin(self, request, arena, handle):
        assert self.recording is None
        number = self.objects[request.value].get(b"arena.saved")
        saved = None if number is None else self.areas.get(number) or Area()
        self.areas[number] = saved
        for area in filter(None, [self.scratch, saved]):
            area.used, area.writer = 0, None
        self.recording = types.SimpleNamespace(
            key=self.key_of(request), saved=saved, tensors={}, graphs={}, note=None
        )
        self.give(handle, self.recording)

    def megaaot_record_free(self, handle):
        self.recording = None

    def megaaot_saved_alloc(self, size, device, stream):
        return self.recording.saved.take(size)

    def megaaot_record_tensor(self, handle, tensors, size):
        tensor, recording = tensors[0], self.recording
        layout = tensor.layout()
        like = torch.empty(0, dtype=self.megaaot.torch._tensors._TYPES[layout.type])
        tensor.bytes = torch.Size(layout.shape).numel() * like.itemsize
        tensor.data = tensor.data or self.scratch.take(tensor.bytes)
        assert self.scratch.holds(tensor.data) or recording.saved.holds(tensor.data)
        assert layout.name not in recording.tensors
        recording.tensors[layout.name] = tensor.layout()

    def megaaot_record_graph(self, handle, name, graph):
        areas = list(filter(None, [self.scratch, self.recording.saved]))
        for func, _, read, _ in graph.operations:
            for tensor in filter(torch.Tensor.numel, read):
                if not any(area.holds(tensor.data_ptr()) for area in areas):
                    raise self.megaaot.UsageError(f"{func} uses memory outside the arena")
        self.recording.graphs[name] = graph

    def megaaot_record_note(self, handle, name, text):
        self.recording.note = text

    def trial(self, make_call):
        recording, results = self.recording, []
        for index, (round_, name) in enumerate(itertools.product(range(3), recording.graphs)):
            for area in filter(None, [self.scratch, name == b"forward" and recording.saved]):
                area.poison()
            if make_call(index, self.megaaot._library.Call(name, round_, index == 0, 7)):
                raise self.megaaot.UsageError("the plain step failed during verification")
            results.append(self.read("output"))
        return results

    def views(self, role):
        view_of = self.megaaot.torch._tensors.view_of
        layouts = [one for one in self.recording.tensors.values() if one.role == role]
        return {one.name: view_of(one, torch.device("cpu"), None) for one in layouts}

    def read(self, role):
        return {name: view.clone() for name, view in self.views(role).items()}

    def megaaot_record_finish(self, handle, make_inputs, run_plain, user):
        inputs, generator = [], Generator()
        generator.manual_seed(7)

        def call_plainly(index, call):
            failed = make_inputs(ctypes.pointer(call), None)
            inputs.append(self.read("input"))
            return failed or run_plain(ctypes.pointer(call), None)

        def replay(index, call):
            for name, view in self.views("input").items():
                view.copy_(inputs[index][name])
            self.replay(self.recording.graphs[call.graph], generator)

        expected = self.trial(call_plainly)
        try:
            torch.testing.assert_close(self.trial(replay), expected, equal_nan=True)
        except AssertionError as error:
            message = f"the recording doesn't do what the plain step does: {error}"
            raise self.megaaot.UsageError(message) from None
        self.cache[self.recording.key] = self.recording

    def replay(self, graph, generator):
        self.drawing_from = generator
        graph.replay()
        self.drawing_from = self.generator

    def megaaot_load(self, request, handle):
        mode = os.environ.get("MEGAAOT_GRAPHS", "").encode()
        assert self.options.get((request.value, b"graphs"), mode) != b"block"
        if self.key_of(request) not in self.cache:
            raise self.megaaot.MissError("no cache has it")
        stored = self.cache[self.key_of(request)]
        self.give(handle, types.SimpleNamespace(**vars(stored), generator=Generator()))

    def megaaot_bundle_key(self, handle):
        return self.objects[handle.value].key.encode()

    def megaaot_bundle_note(self, handle, name):
        return self.objects[handle.value].note

    def megaaot_find_graph(self, handle, name, graph):
        assert name in self.objects[handle.value].graphs
        self.give(graph, (self.objects[handle.value], name))

    def megaaot_find_tensor(self, handle, name, pointer):
        layout = self.objects[handle.value].tensors[name.decode()]
        self.found = self.megaaot._library.c_tensors([layout])
        self.found[0].bytes = layout.bytes
        pointer.contents = self.found[0]

    def megaaot_write_tensor(self, handle, name, address, size, stream):
        layout = self.objects[handle.value].tensors[name.decode()]
        assert (address, size) == (layout.address, layout.bytes)
        self.scratch.poison()

    def megaaot_set_random(self, handle, seed, offset):
        vars(self.objects[handle.value].generator).update(seed=seed, offset=offset)

    def megaaot_random_offset(self, handle):
        return self.objects[handle.value].generator.offset

    def megaaot_launch(self, graph, stream):
        bundle, name = self.objects[graph.value]
        if bundle.saved:
            assert name == b"forward" or bundle.saved.writer is bundle
            bundle.saved.writer = bundle if name == b"forward" else None
        self.replay(bundle.graphs[name], bundle.generator)


class Overlay:
    def __init__(self, beneath, **attributes):
        vars(self).update(attributes, beneath=beneath)

    def __getattr__(self, name):
        return getattr(self.beneath, name)


def let_checkpoints_rewind(generator):
    """PyTorch does so for a real GPU's generator."""

    def get_rng_state():
        return torch.get_rng_state(), generator.seed, generator.offset

    def set_rng_state(state):
        host, generator.seed, generator.offset = state
        torch.set_rng_state(host)

    for module in (torch.random, torch.utils.checkpoint):
        module.torch = Overlay(torch, get_rng_state=get_rng_state, set_rng_state=set_rng_state)


def install(megaaot):
    """For the rest of the process. Returns the GPU's generator."""
    library = Library(megaaot)
    nothing, stream = contextlib.nullcontext, types.SimpleNamespace(cuda_stream=0, query=bool)
    cuda = types.SimpleNamespace(
        default_generators={None: library.generator},
        current_stream=lambda device=None: stream,
        memory_snapshot=memory_snapshot,
        mem_get_info=lambda: (1, 1),
        device=nothing,
        stream=nothing,
        **dict.fromkeys(["synchronize", "Stream", "is_current_stream_capturing"], bool),
    )
    for name, module in sys.modules.items():
        if name.startswith("megaaot.") and hasattr(module, "library"):
            module.library = lambda: library
        if name.startswith("megaaot.torch.") and vars(module).get("torch") is torch:
            module.torch = Overlay(torch, cuda=cuda)

    @contextlib.contextmanager
    def own_generator(generator):
        before = dict(vars(generator))
        try:
            yield
        finally:
            vars(generator).clear()
            vars(generator).update(before)

    def new_pool(function):
        return Pool(library.recording.saved if "saved" in function else library.scratch)

    def capture(run, pool, scratch, generator):
        with Graph(pool) as graph:
            run()
        return graph

    @torch.library.custom_op("simulated::rand_like", mutates_args=())
    def rand_like(like: torch.Tensor) -> torch.Tensor:
        source = library.drawing_from
        source.offset += 4
        seed = hash((source.seed, source.offset)) % 2**32
        return torch.rand(like.shape, generator=torch.Generator().manual_seed(seed))

    vars(megaaot.torch._capture).update(
        allocating_from=lambda pool, device: nothing(),
        capture=capture,
        drop_caches=torch.clear_autocast_cache,
        find_random=lambda graph, generator: None,
        make_workspaces=lambda pool, device: None,
        new_pool=new_pool,
        own_generator=own_generator,
        refusing_waits=nothing,
    )
    megaaot.torch._block.copy_kernel.load = lambda device: move_bytes
    megaaot.torch._streams.current_handle = lambda device: stream.cuda_stream
    vars(megaaot.torch._tensors).update(_Memory=memory_at, on_gpu=lambda tensor: True)
    megaaot.torch._settings.check_watching = bool
    let_checkpoints_rewind(library.generator)
    return library.generator
