"""The ways to start training that side_by_side.py compares. Each run is a new process."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from workshop import COMMAND, GPT_SIZES, SIZES, TOP, Json, Workshop

# The manifest's dims for each of gpt.py's sizes.
DIMS = {
    "124m": {"depth": 12, "heads": 12, "batch": 8, "sequence": 1024},
    "small": {"depth": 6, "heads": 4, "batch": 4, "sequence": 128},
}
VOCABULARY = 50304


def outcome(receipt: Json, process_s: float, model_ms: float) -> Json:
    figures = {
        "process_to_first_step_ms": 1e3 * process_s,
        "model_to_first_step_ms": model_ms,
        "step_ms": receipt["step_ms"],
        "memory_gib": receipt["peak_memory_bytes"] / 2**30,
    }
    figures |= {f"load_{phase}_ms": ms for phase, ms in receipt["load_ms"].items()}
    seen = f"requested {receipt['requested']}, observed {receipt['observed']}"
    doubts = [] if receipt["status"] == "ok" else [seen]
    return {"figures": figures, "doubts": doubts, "receipt": receipt}


def in_python(shop: Workshop, way: str, env: Mapping[str, object], *words: object) -> Json:
    # Only a process that may record watches modules load, and the others mustn't pay for that.
    policy = {"MEGAAOT_ON_MISS": "record" if way in ("megaaot", "deferred", "miss") else "error"}
    started, (*_, said) = shop.run(*shop.trainer(way, *words), env={**env, **policy})
    receipt = said["receipt"]
    model_ms = said["preparing_ms"] + receipt["startup_ms"]["first_step"]
    result = outcome(receipt, receipt["first_step_at"] - started, model_ms)
    result["figures"] |= {
        "imports_ms": 1e3 * (said["imported_at"] - started),
        "making_ms": said["making_ms"],
        "host_gib": said["host_gib"],
    }
    return result | {"torch": said["torch"]}


def expect_inductor(result: Json, is_expected: bool) -> Json:
    if ("inductor" in result["receipt"]["observed"]["compilers"]) != is_expected:
        result["doubts"].append(f"PyTorch's caches were {'warm' if is_expected else 'cold'}")
    return result


def eager(shop: Workshop) -> Json:
    return in_python(shop, "eager", shop.torch_caches(shop.torch / "warm"))


def cold(shop: Workshop) -> Json:
    """It leaves the caches warm, and the artifacts saved."""
    shutil.rmtree(shop.torch)
    shop.torch.mkdir()
    caches = shop.torch_caches(shop.torch / "warm")
    return expect_inductor(
        in_python(shop, "save-artifacts", caches, shop.torch / "artifacts"), True
    )


def compile_once(shop: Workshop) -> None:
    if not (shop.torch / "artifacts").exists():
        print("compiling, to warm PyTorch's caches", file=sys.stderr, flush=True)
        cold(shop)


def warm(way: str, shop: Workshop) -> Json:
    compile_once(shop)
    caches, mark = shop.torch_caches(shop.torch / "warm"), shop.torch / "reduce-overhead"
    if way == "reduce-overhead" and not mark.exists():
        print("compiling for reduce-overhead", file=sys.stderr, flush=True)
        in_python(shop, way, caches)
        mark.touch()
    return expect_inductor(in_python(shop, way, caches), False)


def from_artifacts(shop: Workshop) -> Json:
    compile_once(shop)
    caches = shop.torch_caches(shop.emptied("torch"))
    return expect_inductor(
        in_python(shop, "load-artifacts", caches, shop.torch / "artifacts"), False
    )


def expect_no_tracing(result: Json) -> Json:
    if "dynamo" in result["receipt"]["observed"]["compilers"]:
        result["doubts"].append("Dynamo traced the model again")
    return result


def precompiled(shop: Workshop) -> Json:
    """Saving the artifacts is what writes Dynamo's entries to its cache, which is then warm."""
    env = shop.torch_caches(shop.torch / "precompile") | {"TORCH_CACHING_PRECOMPILE": 1}
    if not (artifacts := shop.torch / "precompile-artifacts").exists():
        print("compiling for caching precompile", file=sys.stderr, flush=True)
        in_python(shop, "save-artifacts", env, artifacts)
    return expect_no_tracing(in_python(shop, "precompiled", env))


def compiled_ahead(shop: Workshop) -> Json:
    """It keeps the caches that its compile left, as `warm` does."""
    caches, file = shop.torch_caches(shop.torch / "aot"), shop.torch / "aot-function"
    if not file.exists():
        print("compiling with aot_compile", file=sys.stderr, flush=True)
        in_python(shop, "aot", caches, file)
    return expect_no_tracing(in_python(shop, "aot", caches, file))


def tier(shop: Workshop, name: str) -> dict[str, object]:
    """Only that tier can hold the bundle."""
    if name == "local":
        return {}
    return {"MEGAAOT_CACHE": shop.emptied("empty-cache"), "MEGAAOT_SHARED": shop.shared}


def recorded_in_python(name: str, shop: Workshop) -> Json:
    shop.recording("compiled")
    return in_python(shop, "megaaot", shop.torch_caches(shop.emptied("torch")) | tier(shop, name))


def deferred(shop: Workshop) -> Json:
    shop.recording("deferred")
    return in_python(shop, "deferred", shop.torch_caches(shop.emptied("torch")))


def missed(shop: Workshop) -> Json:
    """It records into an empty cache. An earlier recording has warmed PyTorch's."""
    shop.recording("compiled")
    env = shop.torch_caches(shop.torch / "warm") | {"MEGAAOT_CACHE": shop.emptied("empty-cache")}
    result = expect_inductor(in_python(shop, "miss", env), False)
    if "recorder" not in result["receipt"]["observed"]["compilers"]:
        result["doubts"].append("nothing was recorded")
    return result


def in_c(shop: Workshop, env: Mapping[str, object], *words: object, built_s: float = 0) -> Json:
    """The time that filling the tensors takes is left out."""
    file, dims = shop.folder / "receipt.json", DIMS[shop.size]
    tokens = dims["batch"] * dims["sequence"]
    started, _ = shop.run(COMMAND, "bench", *words, "--tokens", tokens, "--receipt", file, env=env)
    receipt = json.loads(file.read_text())
    phases = receipt["startup_ms"]
    process_s = built_s + receipt["first_step_at"] - started - phases["tensors"] / 1e3
    return outcome(receipt, process_s, 1e3 * built_s + phases["load"] + phases["first_step"])


def recorded_in_c(name: str, shop: Workshop) -> Json:
    lock, _ = shop.recording("compiled")
    inputs = [f"--in={tensor}=state/{tensor}.npy" for tensor in ("ids", "targets")]
    return in_c(shop, tier(shop, name), lock, "--graph=step", "--state=state", *inputs)


def manifest(is_cached: bool, shop: Workshop) -> Json:
    dims = DIMS[shop.size]
    batch = np.random.default_rng(0).integers(VOCABULARY, size=(2, dims["batch"], dims["sequence"]))
    inputs = {
        "ids": batch[0].astype("i4"),
        "targets": batch[1].astype("i4"),
        "rate": np.float32(3e-4),
    }
    for name, values in inputs.items():
        np.save(shop.folder / f"{name}.npy", values)
    env = {} if is_cached else {"MEGAAOT_CACHE": shop.emptied("empty-cache")}
    # gpt.py doesn't clip.
    options = [f"--set={name}={value}" for name, value in (dims | {"max_norm": 0}).items()]
    options += [f"--arch={shop.target}", "--lock=gpt2.lock", "--json"]
    started, (built,) = shop.run(
        COMMAND, "build", TOP / "examples/gpt2/gpt2.yaml", *options, env=env
    )
    built_s = 0 if is_cached else time.time() - started
    files = [f"--in={name}={name}.npy" for name in inputs]
    result = in_c(shop, env, "gpt2.lock", "--init=init", "--graph=train", *files, built_s=built_s)
    if not is_cached and not built["compiled"]:
        result["doubts"].append("nothing was compiled")
    return result


class Contender(NamedTuple):
    title: str
    run: Callable[[Workshop], Json]
    is_megaaot: bool = False
    uses_python: bool = True
    sizes: Collection[str] = tuple(SIZES)


def without_python(title: str, run: Callable[[Workshop], Json], is_megaaot: bool) -> Contender:
    return Contender(title, run, is_megaaot, False, GPT_SIZES)


# The cold compile comes before those that need what it leaves.
CONTENDERS = {
    "eager": Contender("PyTorch, eager", eager),
    "cold": Contender("torch.compile, cold", cold),
    "warm": Contender("torch.compile, warm caches", partial(warm, "compile")),
    "artifacts": Contender("torch.compile, cache artifacts", from_artifacts),
    "reduce-overhead": Contender(
        "torch.compile, reduce-overhead", partial(warm, "reduce-overhead")
    ),
    "whole-graph": Contender("torch.compile, captured whole", partial(warm, "whole-graph")),
    "precompile": Contender("torch.compile, caching precompile", precompiled),
    # It takes one whole graph, and the 8B model is compiled by layer.
    "aot": Contender("torch.compile, aot_compile", compiled_ahead, sizes=[*GPT_SIZES, "llama-1b"]),
    "nvrtc": without_python("Manifest, NVRTC at start-up", partial(manifest, False), False),
    "python-miss": Contender("megaaot, Python, a miss", missed, True),
    "python-local": Contender("megaaot, Python, local", partial(recorded_in_python, "local"), True),
    "python-shared": Contender(
        "megaaot, Python, shared", partial(recorded_in_python, "shared"), True
    ),
    "python-deferred": Contender("megaaot, Python, its own compile", deferred, True),
    "c-local": without_python("megaaot, C, local", partial(recorded_in_c, "local"), True),
    "c-shared": without_python("megaaot, C, shared", partial(recorded_in_c, "shared"), True),
    "manifest": without_python("megaaot, C, manifest, local", partial(manifest, True), True),
}
