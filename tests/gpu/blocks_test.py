"""Blocks on a GPU: the cases of tests/python, and what only CUDA can show."""

import functools
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from ranks import rank_env

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("block_cases")
from block_cases import *  # noqa: E402, F403
from block_cases import WIDTH, Layer  # noqa: E402
from block_ranks import RANKS, start_ranks  # noqa: E402

WITH_INDUCTORS_GRAPHS = """
import megaaot
megaaot.apply_env_defaults()
import json, megaaot.torch, gpt, torch

def losses(way):
    torch.manual_seed(0)
    model = gpt.GPT(2, 2, 64, 32).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, layer in enumerate(list(model.blocks) if way != "plain" else ()):
        layer = model.blocks[index] = torch.compile(layer)
        if way == "block":
            megaaot.torch.block(layer)

    def train(ids):
        optimizer.zero_grad()
        loss = model(ids, ids.roll(1, 1))
        loss.backward()
        optimizer.step()
        return loss.detach()

    state = {"model": model, "optimizer": optimizer}
    step = megaaot.torch.step(train, name="gpt", state=state) if way == "step" else train
    ids = torch.randint(100, (4, 32), device="cuda")
    torch.compiler.reset()
    return [step(ids).item() for _ in range(5)]

print(json.dumps({way: losses(way) for way in ("plain", "block", "step")}))
assert torch._inductor.config.triton.cudagraphs
"""


@pytest.fixture(scope="session")
def gpu(adapter):
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    return types.SimpleNamespace(megaaot=adapter, device="cuda", generator=generator)


@pytest.mark.ranks
def test_gpt_under_fsdp2_and_ddp_matches_and_a_warm_start_compiles_nothing(recorder):
    cases = ["fsdp", "fsdp_checkpointed", "ddp"]
    for compiles, on_miss in [({0, 1}, "record"), ({0}, "error")]:
        env = recorder.env | {"MEGAAOT_ON_MISS": on_miss}
        env["TORCHINDUCTOR_CACHE_DIR"] = str(recorder.directory / "inductor")
        reports = start_ranks(
            recorder.directory, env, "cuda", cases, lambda rank: rank_env(rank, RANKS)
        )
        for case in cases:
            print(on_miss, case, [(one[case]["compiles"], one[case]["gap"]) for one in reports])
            assert {one[case]["compiles"] for one in reports} <= compiles
            assert reports[0][case]["keys"] == reports[1][case]["keys"]
        assert bool(recorder.events("after_backend_done")) == (on_miss == "record")


def test_steps_and_blocks_record_with_the_environment_defaults_on(recorder):
    script = recorder.directory / "trainer.py"
    script.write_text(WITH_INDUCTORS_GRAPHS)
    done = subprocess.run(
        [sys.executable, script], env=recorder.env, text=True, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
    losses = json.loads(done.stdout)
    for way in ("block", "step"):
        assert losses[way] == pytest.approx(losses["plain"], rel=1e-4)
    assert len(recorder.events("after_backend_done")) >= 3


@functools.cache
def table():
    return torch.arange(WIDTH, device="cuda").cos()


class Tabled(Layer):
    def forward(self, x):
        return super().forward(x * table())


def test_a_table_that_the_first_layer_caches_is_stored_with_every_layer(bench):
    plain, wrapped = bench.twins(Tabled)
    bench.train(wrapped)
    bench.check([plain, wrapped], bench.train)
    assert bench.counts["record"] == 2


class Waiting(Layer):
    def forward(self, x):
        return self.up(x) * x.max().item()


def test_a_block_that_waits_for_the_gpu_is_refused_at_its_line(bench):
    with pytest.raises(bench.refusal, match=r"x\.max\(\)\.item\(\)` can't be captured"):
        bench.wrap(Waiting())(bench.batch())


def test_blocks_on_two_streams_take_turns_with_the_scratch(bench):
    def run(model):
        inputs, outputs = [bench.batch(4096) for _ in model], []
        torch.cuda.synchronize()
        for layer, x in zip(model, inputs, strict=True):
            with torch.cuda.stream(torch.cuda.Stream()):
                outputs.append(layer(x))
        torch.cuda.synchronize()
        sum(y.square().mean() for y in outputs).backward()
        return outputs

    bench.check(bench.twins(), run, steps=5)
