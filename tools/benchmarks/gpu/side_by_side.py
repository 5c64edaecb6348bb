"""Every way to start training GPT-2, side by side on one GPU. It writes start.json and start.svg
after each process, so a run that is cut short keeps what it has. docs/results.md is the method.
"""

import contextlib
import json
import statistics
import sys
from pathlib import Path

import chart
from contenders import CONTENDERS, eager
from targets import verdict
from workshop import Failure, Json, Workshop, make_parser, open_workshop

# How many times faster than each of these the first step from Python is to be done.
SPEEDUP_TARGETS = {"warm": 10, "cold": 100}


def summarise(name: str, runs: list[Json]) -> Json:
    values = {figure: [run["figures"][figure] for run in runs] for figure in runs[0]["figures"]}
    return {
        "title": CONTENDERS[name].title,
        "is_megaaot": CONTENDERS[name].is_megaaot,
        "figures": {
            figure: {"median": statistics.median(seen), "least": min(seen), "most": max(seen)}
            for figure, seen in values.items()
        },
        "doubts": sorted({doubt for run in runs for doubt in run["doubts"]}),
        "receipts": [run["receipt"] for run in runs],
    }


def collect(size: str, runs: dict[str, list[Json]], failures: dict[str, str]) -> Json:
    every = [run for some in runs.values() for run in some]
    receipt = every[0]["receipt"] if every else {}
    return {
        "size": size,
        "gpu": receipt.get("gpu"),
        "driver": receipt.get("driver"),
        "torch": next((run["torch"] for run in every if "torch" in run), None),
        "contenders": {name: summarise(name, some) for name, some in runs.items() if some},
        "failures": failures,
    }


def save(results: Json, out: Path) -> None:
    (out / "start.json").write_text(json.dumps(results, indent=1) + "\n")
    if results["contenders"]:
        (out / "start.svg").write_text(chart.draw(results), encoding="utf-8")
    else:
        (out / "start.svg").unlink(missing_ok=True)


def contest(shop: Workshop, names: list[str], rounds: int, out: Path) -> Json:
    """They take turns, so that a change in the machine falls on all alike."""
    runs: dict[str, list[Json]] = {name: [] for name in names}
    failures: dict[str, str] = {}
    if any(CONTENDERS[name].uses_python for name in names):
        # Otherwise the first would pay for reading PyTorch from the disk.
        with contextlib.suppress(Failure):
            eager(shop)
    for turn in range(rounds):
        for name in names:
            if name in failures or (turn and name == "cold"):
                continue
            try:
                runs[name].append(CONTENDERS[name].run(shop))
                shown = (f"{k} {v:.2f}" for k, v in runs[name][-1]["figures"].items())
                print(f"{name}: {', '.join(shown)}", file=sys.stderr, flush=True)
            except Failure as failure:
                failures[name] = str(failure)
                print(f"{name} FAILED: {failure}", file=sys.stderr, flush=True)
            save(collect(shop.size, runs, failures), out)
    return collect(shop.size, runs, failures)


def show(results: Json) -> None:
    contenders = results["contenders"]
    print("| |", " | ".join(chart.PANELS.values()), "| GPU memory |\n|---|---|---|---|---|")
    for one in contenders.values():
        times = [chart.duration(one["figures"][figure]["median"]) for figure in chart.PANELS]
        memory = one["figures"]["memory_gib"]["median"]
        print(f"| {one['title']} | {' | '.join(times)} | {memory:.2f} GiB |")
    for name, one in contenders.items():
        for doubt in one["doubts"]:
            print(f"{name} did not run as requested: {doubt}")
    for rival, wanted in SPEEDUP_TARGETS.items():
        if rival in contenders and "python-local" in contenders:
            pair = contenders[rival], contenders["python-local"]
            theirs, ours = (one["figures"]["model_to_first_step_ms"]["median"] for one in pair)
            is_met = theirs / ours >= wanted and not any(one["doubts"] for one in pair)
            what = f"Python, model ready to first step, times faster than torch.compile {rival}"
            verdict(what, theirs / ours, f"at least {wanted}", is_met)


def main() -> None:
    parser = make_parser(__doc__, CONTENDERS)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two files")
    options = parser.parse_args()
    names = [name for name in CONTENDERS if name in (options.names or CONTENDERS)]
    with open_workshop(options) as shop:
        options.out.mkdir(parents=True, exist_ok=True)
        results = contest(shop, names, options.runs or 3, options.out)
    show(results)
    sys.exit(f"failed: {', '.join(results['failures'])}" if results["failures"] else None)


if __name__ == "__main__":
    main()
