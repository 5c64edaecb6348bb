"""Every way to start training a model, side by side on one GPU. It writes start.json and start.svg
after each process, so a run that is cut short keeps what it has. docs/results.md is the method.
"""

import contextlib
import json
import statistics
import sys
from pathlib import Path

import chart
from contenders import CONTENDERS, eager
from targets import detail, verdict
from workshop import SIZES, Failure, Json, Workshop, make_parser, open_workshop

# How many times faster than each of these the first step from Python is to be done.
SPEEDUP_TARGETS = {"warm": 10, "cold": 100}
# By size, in ms: what a hit's first step may take beyond a steady one, and a miss beyond `warm`'s.
HIT_TARGETS, MISS_TARGETS = {"llama-1b": 50, "llama-8b": 150}, {"llama-1b": 7000}
# Of the time to the first step with megaaot.torch.compile, over that of the work that none avoids.
PROCESS_TARGET = 1.05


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
        "model": SIZES[size],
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
        shop.cache_bytecode()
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
    headings = [*chart.PANELS.values(), "GPU memory", "Imports", "Host memory"]
    print(f"| | {' | '.join(headings)} |\n|{'---|' * (1 + len(headings))}")
    for one in contenders.values():
        figures = {name: figure["median"] for name, figure in one["figures"].items()}
        cells = [chart.duration(figures[name]) for name in chart.PANELS]
        cells.append(f"{figures['memory_gib']:.2f} GiB")
        if "imports_ms" in figures:
            cells += [chart.duration(figures["imports_ms"]), f"{figures['host_gib']:.2f} GiB"]
        cells += [""] * (len(headings) - len(cells))
        print(f"| {one['title']} | {' | '.join(cells)} |")
    for name, one in contenders.items():
        for doubt in one["doubts"]:
            print(f"{name} did not run as requested: {doubt}")


def judge(results: Json) -> None:
    """Prints each target whose contenders ran. It isn't met if one didn't run as requested."""
    contenders, size = results["contenders"], results["size"]

    def median(name: str, figure: str = "model_to_first_step_ms") -> float:
        return float(contenders[name]["figures"][figure]["median"])

    def have_run(*names: str) -> bool:
        return all(name in contenders for name in names)

    def are_sound(*names: str) -> bool:
        return not any(contenders[name]["doubts"] for name in names)

    def at_most(what: str, figure: float, limit: float | None, *names: str) -> None:
        if limit is None:
            detail(f"{what}: {figure:.4g}")
        else:
            verdict(what, figure, f"at most {limit:g}", figure <= limit and are_sound(*names))

    for rival, wanted in SPEEDUP_TARGETS.items():
        if have_run(rival, "python-local"):
            times = median(rival) / median("python-local")
            what = f"Python, model ready to first step, times faster than torch.compile {rival}"
            is_met = times >= wanted and are_sound(rival, "python-local")
            verdict(what, times, f"at least {wanted}", is_met)
    if have_run("python-local"):
        extra = median("python-local") - median("python-local", "step_ms")
        what = "a hit's first step, ms more than a steady one"
        at_most(what, extra, HIT_TARGETS.get(size), "python-local")
    if have_run("python-miss", "warm"):
        what = "a miss, ms more than the first step of torch.compile warm"
        extra = median("python-miss") - median("warm")
        at_most(what, extra, MISS_TARGETS.get(size), "python-miss", "warm")
    if have_run("python-deferred", "eager"):
        least = median("eager", "imports_ms") + median("eager", "making_ms")
        least += median("python-deferred", "step_ms")
        what = "process start to first step, over the imports, making the model and a step"
        ratio = median("python-deferred", "process_to_first_step_ms") / least
        at_most(what, ratio, PROCESS_TARGET, "python-deferred", "eager")


def main() -> None:
    parser = make_parser(__doc__, CONTENDERS, SIZES)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two files")
    options = parser.parse_args()
    able = [name for name, one in CONTENDERS.items() if options.size in one.sizes]
    if unable := [name for name in options.names if name not in able]:
        parser.error(f"{unable[0]} can't train {options.size}; choose from {', '.join(able)}")
    names = [name for name in able if name in (options.names or able)]
    with open_workshop(options) as shop:
        options.out.mkdir(parents=True, exist_ok=True)
        results = contest(shop, names, options.runs or 3, options.out)
    show(results)
    judge(results)
    sys.exit(f"failed: {', '.join(results['failures'])}" if results["failures"] else None)


if __name__ == "__main__":
    main()
