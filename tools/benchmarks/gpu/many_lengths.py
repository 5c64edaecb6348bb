"""Trains a small Llama on batches of many lengths, plainly and with an empty cache.

Recording every length would take far longer than it saves, so the adapter must record few, and add
little to the calls that it runs plainly. Each call is timed, on both sides, from a length's first
use on. Only the recordings are taken out: from the lookup that misses to the one that then hits.

cuDNN's attention is off unless it is asked for. It builds a plan for each new length, on both
sides, which would hide the adapter's own cost.
"""

import argparse
import collections
import random
import sys
from typing import Any

import torch
from llama_pair import Lap, loss_gap, open_pair
from targets import at_most, detail

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
ROWS, SHORTEST, BATCHES_IN_TURN = 4, 32, 25
MOST_TIME, MOST_RECORDINGS = 1.1, 10
LAUNCHED = "launched a bundle, with its loading"


def draw_lengths(batches: int, count: int) -> list[int]:
    """Each of `count` lengths at least once, in a random order."""
    source, lengths = random.Random(0), list(range(SHORTEST, SHORTEST + count))
    lengths += source.choices(lengths, k=batches - count)
    source.shuffle(lengths)
    return lengths


def recording_seconds(events: list[dict[str, Any]]) -> list[float]:
    seconds, missed_at, has_stored = [], 0.0, False
    for event in events:
        if event["name"] == "aot_cache_miss":
            missed_at = event["time"]
        elif event["name"] == "after_aot_artifact_save":
            has_stored = True
        elif event["name"] == "aot_cache_hit" and has_stored:
            seconds.append(event["time"] - missed_at)
            has_stored = False
    return seconds


def hidden_first_uses(lengths: list[int], plain: list[Lap], recorded: list[Lap]) -> float:
    """A length that is recorded when it is first met pays for its first use, such as the choice
    of kernels, inside the recording. This is the plain side's time for those calls."""
    firsts = map(lengths.index, set(lengths))
    return sum(plain[at].seconds for at in firsts if not recorded[at].plain_calls)


def show_calls(lengths: list[int], plain: list[Lap], recorded: list[Lap], aside: float) -> None:
    """Shows which kind of call gains or loses the time. `aside` is that of the recordings."""
    by_kind = collections.defaultdict(list)
    for at, length in enumerate(lengths):
        kind = (
            "ran plainly, at a new length" if lengths.index(length) == at else "ran plainly again"
        )
        by_kind[kind if recorded[at].plain_calls else LAUNCHED].append(at)
    for kind, calls in by_kind.items():
        ours, theirs = (sum(side[at].seconds for at in calls) for side in (recorded, plain))
        ours -= aside if kind == LAUNCHED else 0
        detail(f"{len(calls)} calls {kind}: {ours:.2f} s, against {theirs:.2f} s plain")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=500)
    parser.add_argument("--lengths", type=int, default=200, help="how many different ones")
    parser.add_argument("--cudnn", action="store_true", help="allows cuDNN's attention")
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(options.cudnn)
    lengths = draw_lengths(options.batches, options.lengths)
    plain: list[Lap] = []
    recorded: list[Lap] = []
    with open_pair(SIZES, ROWS, is_padded=True) as pair:
        for start in range(0, len(lengths), BATCHES_IN_TURN):
            turn = pair.take_turns([[one] for one in lengths[start : start + BATCHES_IN_TURN]])
            plain += turn[0]
            recorded += turn[1]
        recordings = recording_seconds(pair.events())
    plain_seconds, whole_seconds = (sum(lap.seconds for lap in side) for side in (plain, recorded))
    seconds = whole_seconds - sum(recordings) + hidden_first_uses(lengths, plain, recorded)
    detail(f"plain: {plain_seconds:.2f} s for {len(lengths)} batches of {options.lengths} lengths")
    detail(f"recorded: {seconds:.2f} s, and {sum(recordings):.2f} s of recordings")
    show_calls(lengths, plain, recorded, sum(recordings))
    firsts = {lengths.index(length) for length in lengths}
    rest = [at for at, lap in enumerate(recorded) if lap.plain_calls or at not in firsts]
    ours, theirs = (sum(side[at].seconds for at in rest) for side in (recorded, plain))
    detail(f"without the calls that recorded a new length, and so their loads: {ours / theirs:.3f}")
    detail(f"the losses differ by at most {loss_gap(plain, recorded):.2g} of their size")
    at_most("time over the plain run's, recordings aside", seconds / plain_seconds, MOST_TIME)
    at_most("recordings", len(recordings), MOST_RECORDINGS)
    return int(seconds > MOST_TIME * plain_seconds or len(recordings) > MOST_RECORDINGS)


if __name__ == "__main__":
    sys.exit(main())
