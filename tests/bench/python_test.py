"""megaaot.torch.bench, with the CPU standing in for the GPU."""

import ctypes
import functools
import importlib
import json
import operator
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch

if b"libasan" in Path("aot/record/libmegaaot_aot.so").read_bytes():
    pytestmark = pytest.mark.skip("Python can't open a library that is built with ASan")
    os.environ["MEGAAOT_DISABLE"] = "1"
else:
    ctypes.CDLL(os.path.abspath("tests/fake/libcuda.so.1"))
    ctypes.CDLL(os.path.abspath("tests/fake/libcupti.so.13"))
os.environ |= {
    "MEGAAOT_LIBRARY": os.path.abspath("aot/record/libmegaaot_aot.so"),
    "MEGAAOT_COMMAND": os.path.abspath("tools/command/megaaot"),
    "MEGAAOT_CACHE": tempfile.mkdtemp(dir=os.environ["TEST_TMPDIR"]),
    "LD_LIBRARY_PATH": os.path.abspath("tests/fake"),
}
sys.path[:0] = [os.path.abspath("python"), os.path.abspath("tests/bench/stand_in")]
no_gpu = importlib.import_module("no_gpu")
no_gpu.install()
package = importlib.import_module("megaaot")
bench, _observe = package.torch.bench, package.torch._bench.observe

BATCH = (torch.ones(4, 2, dtype=torch.int64),)


def idle(ids):
    pass


def layout(value):
    return {n: layout(v) for n, v in value.items()} if isinstance(value, dict) else None


def test_python_and_the_command_write_one_format(megaaot):
    file, options = megaaot.directory / "python.json", {"label": "\N{SNOWMAN}", "state": {}}
    recorded = bench(no_gpu.step(idle, name="same", state={}), BATCH, **options)
    assert recorded["observed"]["compilers"] == ["recorder"]
    step = no_gpu.step(idle, name="same", state={})
    ours = bench(step, BATCH, **options, tokens=8, compiled=False, receipt=file)
    assert ours == json.loads(file.read_text())
    assert (ours["status"], ours["key"], ours["observed"]["graphs"]) == ("ok", step.key, "whole")
    assert ours["shapes"] == {"ids.0": 4, "ids.1": 2}
    assert bench(step, BATCH, **options)["load_ms"] == {}, "it was loaded already"

    np.save(megaaot.directory / "ids.npy", BATCH[0].numpy())
    np.save(megaaot.directory / "w.npy", np.ones(4, np.float32))
    megaaot.env["MEGAAOT_CACHE"] = os.environ["MEGAAOT_CACHE"]
    theirs = megaaot.json("bench", step.key, "--state=.", "--in=ids=ids.npy", "--receipt=c.json")
    assert layout(ours | {"startup_ms": 0}) == layout(theirs | {"startup_ms": 0})
    assert megaaot.json("compare", "python.json", "c.json")["a"]["label"] == "\N{SNOWMAN}"


def signalled(call):
    """Makes a call from C with a signal pending, as when one comes while the library works."""
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit("pre-empted"))
    pend = functools.partial(getattr(ctypes.CDLL(None), "raise"), signal.SIGUSR1.value)
    try:
        return list(map(operator.call, [pend, call]))[1]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_event_does_not_swallow_a_signal():
    with pytest.raises(SystemExit, match="pre-empted"):
        signalled(functools.partial(package._native.history.CALLBACK, b"aot_retry", b"{}", None))


def test_a_signal_during_verification_fails_it_and_is_kept():
    module = importlib.import_module("megaaot.torch._engine.recording.recorder")
    recorder, calls = object.__new__(module.Recorder), []
    callback = recorder._callback(lambda call: calls.append(call.round))
    call = functools.partial(callback, package._native.library.Call(round=2), None)
    assert (call(), calls) == (0, [2])
    assert (signalled(call), calls) == (1, [2])
    assert isinstance(recorder.failure, SystemExit)


def test_the_warm_up_leaves_no_trace_in_the_state():
    def train(warmup):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer, count = torch.optim.NAdam(model.parameters()), torch.zeros(())

        def step(ids):
            optimizer.zero_grad()
            (model(ids + torch.rand(4, 2)) * torch.rand(4, 2)).sum().backward()
            optimizer.step()
            count.add_(1)

        state = {"model": model, "more": [optimizer, count]}
        bench(step, BATCH, label="", state=state, warmup=warmup, steps=6)
        assert count == 1 + 6
        return model.state_dict()

    torch.testing.assert_close(train(0), train(9), rtol=0, atol=0)


def test_only_the_timed_steps_count(monkeypatch):
    """Call n takes n seconds, and the GPU ends it only when it is waited for."""
    calls, queued, now = [], [], [0]

    def step(ids):
        calls.append(ids)
        queued.append(len(calls))

    def wait(_):
        now[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(no_gpu.Torch.cuda, "synchronize", wait)
    monkeypatch.setattr(no_gpu.Torch.cuda, "mem_get_info", lambda _: (abs(len(calls) - 7), 100))
    receipt = bench(step, BATCH, label="", state={}, warmup=2, steps=6, tokens=13)
    assert receipt["startup_ms"] == {"first_step": 1000}
    assert receipt["lap_step_ms"] == [4500, 6000, 7000, 8000, 9000]
    assert (receipt["elapsed_ms"], receipt["step_ms"]) == (39000, 6500)
    assert (receipt["tokens_per_second"], receipt["peak_memory_bytes"]) == (2, 100)


def test_a_compile_is_observed_and_one_in_the_timed_steps_spoils_the_run():
    compiled = torch.compile(lambda ids: ids + 1, backend="eager", dynamic=False)
    with pytest.warns(match="the compiler 'dynamo' was used"):
        receipt = bench(compiled, BATCH, label="", state={}, compiled=False)
    assert (receipt["status"], receipt["observed"]["compilers"]) == ("unmet", ["dynamo"])
    assert bench(compiled, BATCH, label="", state={}, compiled=False)["status"] == "ok"
    with pytest.warns(match="compiled was requested as true, and no compiler was used"):
        assert bench(compiled, BATCH, label="", state={}, compiled=True)["status"] == "unmet"
    assert bench(compiled, BATCH, label="", state={})["requested"]["compiled"] is None
    batches = iter([*BATCH * 5, torch.ones(3)])
    with pytest.warns(match="it compiled during the timed steps"):
        bench(lambda ids: compiled(next(batches)), BATCH, label="", state={}, warmup=0, steps=5)


def test_a_step_that_runs_its_function_has_no_graph(monkeypatch):
    monkeypatch.setenv("MEGAAOT_DISABLE", "1")
    monkeypatch.setattr(_observe, "stop_watching", lambda: None)
    step = importlib.import_module("megaaot.torch._step.step").step(idle, name="idle", state={})
    with pytest.warns(match="graphs was requested as whole.*no kernel named 'gemm' ran"):
        receipt = bench(step, BATCH, label="", kernels=["gemm"])
    assert (receipt["status"], receipt["key"]) == ("unmet", None)


@pytest.mark.parametrize(
    ("calls", "mode"),
    [
        ([("cudaLaunchKernel", "a"), ("cuLaunchKernel", "b")], "off"),
        ([("cudaGraphLaunch", "a")], "whole"),
        ([(None, "a", "b"), ("cudaLaunchKernel", "kernel<FillFunctor<long>>")], "whole"),
        ([("cudaGraphLaunch", "a", "b"), ("cuGraphLaunch", "c")], "block"),
        ([("cudaGraphLaunch", "a", "b"), ("cudaLaunchKernel", "c")], "partial"),
        ([("cudaGraphLaunch",)], None),
    ],
)
def test_the_graph_mode_is_read_from_a_trace(calls, mode):
    events = [{"name": "process_name"}]
    for number, (call, *kernels) in enumerate(calls):
        named = [("kernel", name) for name in kernels] + [("cuda_runtime", call)] * bool(call)
        events += [{"cat": c, "name": name, "args": {"correlation": number}} for c, name in named]
    assert _observe.read_trace(events) == (mode, [name for call in calls for name in call[1:]])


def test_the_library_refuses_a_receipt_of_the_wrong_size():
    made, text = package._native.declarations.megaaot_receipt(), ctypes.c_char_p()
    with pytest.raises(package.UsageError, match="receipt_size must be"):
        package._native.library.library().megaaot_format_receipt(made, 8, text, text)


def test_a_failure_replaces_an_earlier_receipt(tmp_path):
    bench(idle, BATCH, label="", state={}, receipt=tmp_path / "a.json")
    with pytest.raises(ZeroDivisionError):
        bench(lambda ids: 1 / 0, BATCH, label="", state={}, receipt=tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state": None}, "give `state`"),
        ({"state": {"x": 1}}, "x in `state` is a int"),
        ({"args": ()}, "give `shapes`"),
        ({"args": BATCH[0]}, "a tuple of its arguments"),
        ({"shapes": {"rows": (1, 2)}}, "whole number"),
        ({"steps": 4}, "steps must be a whole number, 5 or more"),
        ({"warmup": -1}, "warmup must be"),
        ({"tokens": 0}, "tokens must be"),
        ({"graphs": "some"}, "graphs must be"),
        ({"kernels": "gemm"}, "a list of patterns"),
        ({"receipt": "absent/a.json"}, "cannot write"),
    ],
)
def test_bench_refuses_before_any_step(change, cause):
    with pytest.raises(package.UsageError, match=cause):
        bench(lambda ids: 1 / 0, **({"args": BATCH, "label": "", "state": {}} | change))
