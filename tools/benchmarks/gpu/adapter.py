"""What a megaaot step costs on the host: `adapter.py SIZE`. It prints a line of JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import megaaot.torch
from megaaot._native.library import library
from megaaot.torch._calls.call import Call

# isort: split
import gpt_step
import torch

ROUNDS, CALLS = 25, 4
# About a second, which is far longer than the calls that are queued behind it take.
SLEEP_CYCLES = 2_000_000_000


def host_us(call: Callable[[], object]) -> float:
    """The GPU catches up between rounds, so that a full queue never makes the host wait."""
    times = []
    for _ in range(ROUNDS):
        for _ in range(CALLS):
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
        torch.cuda.synchronize()
    return statistics.median(times)


def waits(call: Callable[[], object]) -> bool:
    """Whether the calls return only once work that was queued before them has ended."""
    ended = torch.cuda.Event()
    torch.cuda._sleep(SLEEP_CYCLES)
    ended.record()
    for _ in range(CALLS):
        call()
    has_ended = ended.query()
    torch.cuda.synchronize()
    return bool(has_ended)


def main(size: str) -> None:
    function, state, batch = gpt_step.make(size, torch.compile)
    optimizer = state["optimizer"]
    assert isinstance(optimizer, torch.optim.Optimizer)
    step = megaaot.torch.step(function, name="gpt", state=state)
    step(*batch)
    launcher = next(iter(step._finder.by_call.values()))[0]
    stream = torch.cuda.current_stream().cuda_stream
    call = Call(step._names, batch, {})

    def scheduled() -> None:
        optimizer.param_groups[0]["lr"] *= 0.9999
        step(*batch)

    result = {
        "step_us": host_us(lambda: step(*batch)),
        "scheduled_us": host_us(scheduled),
        "launch_us": host_us(lambda: library().megaaot_launch(launcher.graphs["step"], stream)),
        "guards_us": host_us(lambda: step._select_for(call, None)),
        "arguments_us": host_us(lambda: Call(step._names, batch, {})),
        "outputs_us": host_us(lambda: launcher.conclude(None, launcher.copy_of)),
        "waits": waits(scheduled),
        "sees_waits": waits(lambda: step(*batch).item()),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
