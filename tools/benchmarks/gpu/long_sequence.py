"""Times a step of an eager Llama from transformers at a long sequence, plain and recorded.

The library reads a tensor on the host to choose the causal attention kernel. A graph that lost that
choice would be slower than the plain step, and more so the longer the sequence.
"""

import argparse
import statistics
import sys

from llama_pair import Lap, loss_gap, open_pair
from targets import at_most, detail

SIZES = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
ROWS, STEPS_IN_LAP = 2, 10
TARGET = 1.0


def step_ms(title: str, laps: list[Lap]) -> float:
    times = [1e3 * lap.seconds / STEPS_IN_LAP for lap in laps]
    median = statistics.median(times)
    detail(f"{title}: {median:.2f} ms a step ({min(times):.2f} to {max(times):.2f})")
    return median


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence", type=int, default=4096)
    parser.add_argument("--laps", type=int, default=9, help=f"of {STEPS_IN_LAP} steps")
    options = parser.parse_args()
    lap = [options.sequence] * STEPS_IN_LAP
    with open_pair(SIZES, ROWS, is_padded=False) as pair:
        # The first lap records.
        first = pair.take_turns([lap])
        turns = [pair.take_turns([lap]) for _ in range(options.laps)]
    plain, recorded = ([turn[side][0] for turn in turns] for side in (0, 1))
    if any(one.plain_calls for one in recorded):
        sys.exit("the recorded trainer ran some calls plainly")
    ratio = step_ms("recorded", recorded) / step_ms("plain", plain)
    detail(f"the first lap's losses differ by at most {loss_gap(*first):.2g} of their size")
    at_most(f"{ROWS} x {options.sequence} tokens, recorded over plain", ratio, TARGET)
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
