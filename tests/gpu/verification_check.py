"""Verification accepts and prunes every sound recording of GPT-2, and refuses planted faults.

`verification_check.py [COUNT [WORKERS]]` records gpt.py's compiled 124M step COUNT times, 40 by
default, each from other weights and another batch, and once with each fault. It fails unless all
end as they should. The workers share the GPU, and each needs up to 9 GiB of it.
"""

import contextlib
import ctypes
import functools
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

from cuda_driver import call

TOP = os.getcwd()
WORKER_MIB = 9 << 10
REFUSAL = "the recording doesn't do what the plain step does: "

# Each is planted only while the step is captured.
SETTINGS = {
    "wrong argument: epsilon 1% high": {"eps": 1.01e-8},
    "wrong argument: weight decay 10% high": {"weight_decay": 0.011},
    "frozen scalar: a rate 0.01% stale": {"lr": 3.0003e-4},
}
LAST_GRADIENT = "wrong argument: one element of the last gradient 0.1% high"
FIRST_GRADIENT = "wrong argument: a gradient of the first block 5% high"
FROZEN_WEIGHT = "frozen scalar: a loss weight that grows by 0.01% a step"
FROZEN_COUNT = "frozen scalar: Adam's count for one bias"
SHORT_GRID = "wrong argument: the last kernel one block short"
# How far through the graph each is.
DROPPED = {"dropped node: in the backward pass": 0.75, "dropped node: the update's last": 1.0}
FAULTS = [
    *SETTINGS,
    LAST_GRADIENT,
    FIRST_GRADIENT,
    FROZEN_WEIGHT,
    FROZEN_COUNT,
    SHORT_GRID,
    *DROPPED,
]


def edit_graph(fault, handle):
    """The step runs on one stream, so its graph is a chain."""
    graph, count = ctypes.c_void_p(handle), ctypes.c_size_t()
    call("cuGraphGetNodes", graph, None, ctypes.byref(count))
    handles = (ctypes.c_void_p * count.value)()
    call("cuGraphGetNodes", graph, handles, ctypes.byref(count))
    nodes = [ctypes.c_void_p(one) for one in handles]

    def is_kernel(node):
        kind = ctypes.c_int()
        call("cuGraphNodeGetType", node, ctypes.byref(kind))
        return kind.value == 0

    end = round(len(nodes) * DROPPED.get(fault, 1))
    index = next(i for i in reversed(range(end)) if is_kernel(nodes[i]))
    if fault == SHORT_GRID:
        parameters = (ctypes.c_uint32 * 32)()  # a CUDA_KERNEL_NODE_PARAMS, whose third is gridDimX
        call("cuGraphKernelNodeGetParams_v2", nodes[index], parameters)
        parameters[2] -= 1
        call("cuGraphKernelNodeSetParams_v2", nodes[index], parameters)
        return
    call("cuGraphDestroyNode", nodes[index])
    for after in nodes[index + 1 : index + 2]:
        ends = ctypes.byref(nodes[index - 1]), ctypes.byref(after)
        call("cuGraphAddDependencies", graph, *ends, ctypes.c_size_t(1))


def editing_graphs(fault):
    import torch

    if fault != SHORT_GRID and fault not in DROPPED:
        return contextlib.nullcontext()
    unedited = torch.cuda.CUDAGraph.raw_cuda_graph

    @functools.cache
    def edited(graph):
        edit_graph(fault, unedited(graph))
        return unedited(graph)

    return mock.patch.object(torch.cuda.CUDAGraph, "raw_cuda_graph", edited)


def make_step(seed, fault):
    """Returns the function, its state and a batch."""
    import gpt
    import torch

    layers, heads, width, batch, seq = gpt.SIZES["124m"]
    torch.manual_seed(seed)
    with torch.device("cuda"):
        model = gpt.GPT(layers, heads, width, seq)
        tokens = torch.randint(gpt.VOCAB, (2, batch, seq))
        weight = torch.ones(())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True, capturable=True)
    forward = torch.compile(model)

    def update(planted):
        if planted == LAST_GRADIENT:
            model.norm.weight.grad[:1].mul_(1.001)
        if planted == FIRST_GRADIENT:
            model.blocks[0].up.weight.grad.mul_(1.05)
        if planted in SETTINGS:
            group = optimizer.param_groups[0]
            own = {key: group[key] for key in SETTINGS[planted]}
            group.update(SETTINGS[planted])
            optimizer.step()
            group.update(own)
        else:
            optimizer.step()
        if planted == FROZEN_COUNT:
            optimizer.state[model.blocks[5].proj.bias]["step"].fill_(1)

    def train_step(ids, targets):
        planted = fault if fault and torch.cuda.is_current_stream_capturing() else None
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = forward(ids, targets)
        (loss * (1.0 if planted == FROZEN_WEIGHT else weight)).backward()
        weight.add_(1e-4)
        update(planted)
        return loss.detach()

    return train_step, {"model": model, "optimizer": optimizer, "weight": weight}, tokens.unbind()


def start_worker(folder):
    own = tempfile.mkdtemp(dir=folder)
    os.environ["MEGAAOT_CACHE"], os.environ["MEGAAOT_EVENTS"] = f"{own}/cache", f"{own}/events"


def events_named(name):
    events = map(json.loads, Path(os.environ["MEGAAOT_EVENTS"]).read_text().splitlines())
    return [event["attributes"] for event in events if event["name"] == name]


def record(seed, fault):
    """Returns whether it ended as it should, and how."""
    import megaaot.torch

    Path(os.environ["MEGAAOT_EVENTS"]).write_text("")
    # Recording collects garbage often, which is slow while all of PyTorch's objects are looked at.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    function, state, batch = make_step(seed, fault)
    step = megaaot.torch.step(function, name=f"{'faulty' if fault else 'sound'}{seed}", state=state)
    start = time.perf_counter()
    try:
        with editing_graphs(fault):
            step.prepare(*batch)
    except megaaot.UsageError as error:
        is_right = bool(fault) and REFUSAL in str(error)
        outcome = "refused: " + str(error).replace(REFUSAL, "").partition(". Capture")[0]
    else:
        (pruning,) = events_named("after_prune")
        is_right = not fault and pruning["status"] == "pruned"
        doubts = [f"; tried again, as {retry['cause']}" for retry in events_named("aot_retry")]
        outcome = f"accepted, {pruning['status']}{''.join(doubts)}"
    step.close()
    return is_right, f"{time.perf_counter() - start:.0f} s, {outcome}"


def workers_that_fit():
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits", "--id=0"]
    return max(1, min(8, int(subprocess.check_output(query)) // WORKER_MIB))


def main(count=40, workers=0):
    start = time.perf_counter()
    sys.path += [f"{TOP}/python", f"{TOP}/examples/pytorch"]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["MEGAAOT_LIBRARY"] = f"{TOP}/aot/record/libmegaaot_aot.so"
    os.environ["MEGAAOT_COMMAND"] = f"{TOP}/tools/command/megaaot"
    os.environ |= {"MEGAAOT_ON_MISS": "record", "OMP_NUM_THREADS": "1"}
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    workers = workers or workers_that_fit()
    # The faults take longest, so they come as soon as each worker has compiled the model.
    cases, right = [(seed, None) for seed in range(count)], []
    cases[workers:workers] = enumerate(FAULTS)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, context, start_worker, (folder,)) as pool:
            pending = {pool.submit(record, *case): case for case in cases}
            for done in as_completed(pending):
                seed, fault = pending[done]
                error = done.exception()
                is_right, outcome = (False, repr(error)) if error else done.result()
                right += [fault] * is_right
                print("ok" if is_right else "WRONG", f"[{fault or seed}]", outcome, flush=True)
    sound = right.count(None)
    print(
        f"{sound} of {count} recordings were accepted and pruned, and {len(right) - sound} of "
        f"{len(FAULTS)} faults were refused, in {time.perf_counter() - start:.0f} s"
    )
    sys.exit(len(right) != len(cases))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
