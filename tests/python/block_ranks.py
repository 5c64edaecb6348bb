"""gpt.py with each Block compiled, on two ranks, with and without `megaaot.torch.block`.

Each case asserts for itself. On the CPU the GPU is simulated, and the model is tiny.
"""

import json
import os
import subprocess
import sys
import time

RANKS = 2


def start_ranks(directory, env, device, cases, rank_env=lambda rank: {}):
    """Returns each rank's reports, by case."""
    (directory / "store").unlink(missing_ok=True)
    logs = [directory / f"rank{rank}.log" for rank in range(RANKS)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            own = env | {"RANK": str(rank), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            words = [sys.executable, __file__, directory, device, *cases]
            with log.open("w") as file:
                own |= rank_env(rank)
                processes.append(subprocess.Popen(words, env=own, stdout=file, stderr=file))
        # A rank that fails leaves the other in a collective.
        deadline, codes = time.monotonic() + 500, [None]
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0] * RANKS, "\n".join(log.read_text()[-4000:] for log in logs)
    return [json.loads(log.with_suffix(".json").read_text()) for log in logs]


def train(case, device, wrap):
    import gpt
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    on_gpu = device == "cuda"
    layers, heads, width, batch, seq = gpt.SIZES["small"] if on_gpu else (3, 2, 16, 2, 8)
    gpt.VOCAB = gpt.VOCAB if on_gpu else 32
    torch.manual_seed(0)
    model, hooks = gpt.GPT(layers, heads, width, seq).to(device), []
    mesh = torch.distributed.init_device_mesh(device, (RANKS,))
    for index, layer in enumerate(list(model.blocks)):
        layer = wrap(torch.compile(layer, backend="inductor" if on_gpu else "aot_eager"))
        policy = MixedPrecisionPolicy()
        if case == "fsdp_checkpointed":
            layer = checkpoint_wrapper(layer)
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
        for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
            register = getattr(layer, f"register_{kind}_hook")
            register(lambda *_, name=f"{kind} {index}": hooks.append(name))
        model.blocks[index] = (
            layer if case == "ddp" else fully_shard(layer, mesh=mesh, mp_policy=policy)
        )
    if case == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=mesh)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4, eps=1e-6), []
    data = torch.Generator().manual_seed(torch.distributed.get_rank())
    for _ in range(20 if on_gpu else 3):
        ids = torch.randint(32, (batch, seq), generator=data).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = model(ids, ids.roll(1, 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, hooks


def main(directory, device, *cases):
    if device == "cpu":
        import simulated_gpu

        simulated_gpu.install()
    import megaaot.torch
    import torch
    from torch._dynamo.utils import counters

    rank, reports = int(os.environ["RANK"]), {}
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(
        backend, f"file://{directory}/store", rank=rank, world_size=RANKS
    )
    for case in cases:
        wrapped = []

        def wrap(layer, name=case, wrapped=wrapped):
            wrapped.append(megaaot.torch.block(layer, name=name))
            return layer

        torch.compiler.reset()
        counters.clear()
        losses, hooks = train(case, device, wrap)
        compiles = counters["stats"]["unique_graphs"]
        expected, expected_hooks = train(case, device, lambda layer: layer)
        assert hooks == expected_hooks and hooks
        tolerance = 1e-6 if device == "cpu" else 2e-3
        torch.testing.assert_close(losses, expected, rtol=tolerance, atol=0)
        assert compiles <= 1 or torch.__version__ < "2.10"  # There a recording compiles again.
        reports[case] = {
            "keys": [
                one.bundle.key
                for layer in wrapped
                for (one,) in layer.forward._finder.by_call.values()
            ],
            "compiles": compiles,
            "gap": max(abs(a - b) for a, b in zip(losses, expected, strict=True)),
        }
    with open(f"{directory}/rank{rank}.json", "w") as file:
        json.dump(reports, file)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
