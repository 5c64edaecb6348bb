"""Times a Llama under FSDP2, compiled by layer, with mixed precision and clipping.

`start` runs two real ranks on the one GPU, plain with warm compile caches and from a recording. It
gives the first step's time and a rank's memory. Communicators are made before the clock starts.
`large` records an 8B-shaped model for 64 ranks, and then times the load of one rank.
"""

import argparse
import json
import os
import pkgutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TOP = Path(__file__).absolute().parents[3]
IS_SIMULATED = "simulated_gpu" in sys.modules
DEVICE = "cpu" if IS_SIMULATED else "cuda"
# Layers, width, the MLP's width, heads of queries and of keys, words, and a batch's shape.
SIZES = {
    "tiny": (2, 64, 128, 2, 1, 128, 2, 16),
    "start": (8, 512, 1536, 8, 4, 8192, 32, 1024),
    "large": (32, 4096, 14336, 32, 8, 128256, 1, 4096),
}
LARGE_RANKS, STEPS = 64, 4
PHASES = {
    "state": "megaaot.torch._step.step:Step._refresh",
    "key": "megaaot.torch._key.reading.take",
    "load": "megaaot._native.handles:Bundle.__init__",  # which calls back for the key
    "graphs": "megaaot.torch._engine.launcher:Launcher.check_assumptions",
    "launch": "megaaot.torch._engine.launcher:Launcher.launch",
}
Figures = dict[str, float]


def make_model(size: str, compile_layer: Any) -> Any:
    import torch
    import transformers
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads vocab_size"
    sizes: Any = dict(zip(names.split(), SIZES[size], strict=False))
    sizes["attn_implementation"] = "eager" if IS_SIMULATED else "sdpa"
    config = transformers.LlamaConfig(**sizes)
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    layers, backend = model.model.layers, "aot_eager" if IS_SIMULATED else "inductor"
    for number, layer in enumerate(layers):
        wrapped = checkpoint_wrapper(layer, preserve_rng_state=False) if size == "large" else layer
        layers[number] = compile_layer(wrapped, backend=backend)
    for module in (*layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device=DEVICE)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    with torch.no_grad():
        for one in model.parameters():
            one.to_local().normal_(float(one.ndim == 1), 0.02)
    return model


def timing_phases() -> Figures:
    """From now on, adds up the milliseconds that a hit spends in each of its phases."""
    spent = dict.fromkeys(PHASES, 0.0)

    def timed(name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent[name] += 1e3 * (time.perf_counter() - started)

        return call

    for name, path in PHASES.items():
        holder, _, member = path.rpartition(".")
        found = pkgutil.resolve_name(holder)
        setattr(found, member, timed(name, getattr(found, member)))
    return spent


def train(way: str, size: str) -> Figures:
    """One rank. `way` is "plain", "megaaot", or "load" for no step."""
    if way != "plain":
        import megaaot.torch
        from megaaot.torch._distributed.communicator import connect
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo" if IS_SIMULATED else "nccl")
    torch.manual_seed(dist.get_rank())
    model = make_model(size, torch.compile if way == "plain" else megaaot.torch.compile)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def plain(ids: torch.Tensor) -> Any:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step: Any = plain if way == "plain" else megaaot.torch.step(plain, name=size)
    ids = torch.randint(SIZES[size][-3], SIZES[size][-2:]).to(DEVICE)
    if way != "plain":
        connect(ids.device, dist.get_world_size())
    dist.all_reduce(torch.zeros(1, device=DEVICE))
    torch.cuda.synchronize()
    phases = {} if way == "plain" else timing_phases()
    times = [time.perf_counter()]
    for _ in range(1 if way == "load" else STEPS):
        loss = step.prepare(ids) if way == "load" else step(ids)
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        phases = dict(phases)  # only the first step's count
    dist.barrier()
    free, total = torch.cuda.mem_get_info()
    dist.barrier()
    dist.destroy_process_group()
    found = phases | {"first": times[1] - times[0], "steady": times[-1] - times[-2]}
    return found | {"memory": total - free, "loss": float(loss or 0)}


class Runs:
    """Starts ranks, with the caches in `work`."""

    def __init__(self, work: str, size: str) -> None:
        self.work, self.size = work, size
        env = {name: one for name, one in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        env |= {"MEGAAOT_CACHE": f"{work}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{work}/inductor"}
        env |= {"MEGAAOT_ON_MISS": "error"}
        env.setdefault("PYTHONPYCACHEPREFIX", f"{work}/bytecode")
        if not IS_SIMULATED:
            env["PYTHONPATH"] = str(TOP / "python")
            env.setdefault("MEGAAOT_LIBRARY", str(TOP / "aot/record/libmegaaot_aot.so"))
            env.setdefault("MEGAAOT_COMMAND", str(TOP / "tools/command/megaaot"))
        # NCCL then connects the ranks as a communicator is made, and not at its first use.
        self.env = env | {"NCCL_RUNTIME_CONNECT": "0", "LOCAL_RANK": "0"}

    def words(self, way: str) -> list[str]:
        return [sys.executable, __file__, f"--way={way}", f"--size={self.size}"]

    def record(self, ranks: int) -> float:
        """Returns the seconds that it took."""
        words = [self.env["MEGAAOT_COMMAND"], "record", f"--ranks={ranks}", "--"]
        started = time.perf_counter()
        subprocess.run([*words, *self.words("load")], env=self.env, cwd=self.work, check=True)
        return time.perf_counter() - started

    def load_alone(self, rank: int, size: int) -> Figures:
        """The command plays one rank, which is told that it is this one of the job."""
        words = [self.env["MEGAAOT_COMMAND"], "record", "--ranks=1", "--lock=loaded.lock", "--"]
        words += ["env", f"RANK={rank}", f"WORLD_SIZE={size}", "MEGAAOT_ON_MISS=error"]
        words += self.words("load")
        printed = subprocess.check_output(words, env=self.env, cwd=self.work, text=True)
        found: Figures = json.loads([one for one in printed.splitlines() if one[:1] == "{"][-1])
        return found

    def run(self, way: str, ranks: list[int], size: int) -> Figures:
        """The first rank's figures. NCCL lets ranks share a GPU if it takes them for hosts."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            more = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        more |= {"WORLD_SIZE": str(size), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        envs = [self.env | more | {"RANK": str(r), "NCCL_HOSTID": f"host{r}"} for r in ranks]
        started = [subprocess.Popen(self.words(way), env=e, stdout=subprocess.PIPE) for e in envs]
        printed = [one.communicate()[0] for one in started]
        if any(one.returncode for one in started):
            sys.exit(f"a rank of the {way} job has failed")
        found: Figures = json.loads(printed[0].splitlines()[-1])
        return found


def phases_text(found: Figures) -> str:
    own = found | {"load": found["load"] - found["key"]}
    return "ms: " + ", ".join(f"{name} {own[name]:.0f}" for name in PHASES if own[name])


def medians(runs: list[Figures]) -> Figures:
    return {name: statistics.median(one[name] for one in runs) for name in runs[0]}


def start(runs: Runs, count: int) -> None:
    from targets import at_most, detail

    ways = ("plain", "megaaot")
    if not (warmed := Path(runs.work, "warmed")).exists():
        runs.record(2)
        runs.run("plain", [0, 1], 2)
        warmed.touch()
    rounds = [{way: runs.run(way, [0, 1], 2) for way in ways} for _ in range(count)]
    if rounds:
        plain, ours = (medians([one[way] for one in rounds]) for way in ways)
        for way, found in zip(ways, (plain, ours), strict=True):
            detail(
                f"{way}: first step {found['first']:.3f} s, then {found['steady']:.3f}, "
                f"{found['memory'] / 2**31:.2f} GiB for each rank, last loss {found['loss']:.4f}"
            )
        detail(phases_text(ours))
        at_most("the first step, over plain", ours["first"] / plain["first"], 0.1)
        at_most("a rank's memory, over plain", ours["memory"] / (plain["memory"] or 1), 1.05)


def large(runs: Runs, count: int) -> None:
    from targets import at_most, detail

    if not Path(runs.work, f"{runs.size}.lock").exists():
        at_most(f"seconds to record for {LARGE_RANKS} ranks", runs.record(LARGE_RANKS), 300)
    rank = LARGE_RANKS // 2 + 1
    if loads := [runs.load_alone(rank, LARGE_RANKS) for _ in range(count)]:
        found = medians(loads)
        library = found["load"] - found["key"] + found["graphs"]
        at_most(f"ms for rank {rank} to load the bundle and build its graphs", library, 300)
        at_most("ms for all of Step.prepare, with the state and the key", 1e3 * found["first"], 300)
        detail(phases_text(found))


def main() -> None:
    parts = {"start": start, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="start")
    parser.add_argument("--size", choices=SIZES, help="another model than the part's own")
    parser.add_argument("--runs", type=int, default=3, help="3")
    parser.add_argument("--work", help="keeps the compiles and the recordings for the next command")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        print(json.dumps(train(options.way, options.size)))
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(work := options.work or folder).mkdir(exist_ok=True)
        parts[options.part](Runs(work, options.size or options.part), options.runs)


if __name__ == "__main__":
    main()
