"""Measures each of the loader's targets on a GPU, and prints the figure beside the target.
docs/results.md is the method.
"""

import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from workshop import HERE, TOP, Failure, Json, Workshop, make_parser, open_workshop

SHAPES, FIRST_BATCH = 64, 2
REGRESSION = TOP / "examples/regression/regression.yaml"


def verdict(what: str, figure: float, target: str, is_met: bool) -> None:
    print(f"{'met' if is_met else 'MISSED':6}  {what}: {figure:.4g} (target: {target})", flush=True)


def at_most(what: str, figure: float, limit: float) -> None:
    verdict(what, figure, f"at most {limit:g}", figure <= limit)


def detail(text: str) -> None:
    print(f"        {text}", flush=True)


def median(loads: Iterable[Json], figure: str) -> float:
    return float(statistics.median(load[figure] for load in loads))


def profile(title: str, loads: list[Json]) -> None:
    events, ready = [load["load"]["attributes"] for load in loads], [x["ready_ms"] for x in loads]
    phases = [f"{n[:-3]} {median(events, n):.2f}" for n in events[0] if n.endswith("_ms")]
    request = statistics.median(ms - e["total_ms"] for ms, e in zip(ready, events, strict=True))
    detail(
        f"{title}, ms: ready {median(loads, 'ready_ms'):.2f} ({min(ready):.2f} to {max(ready):.2f}"
        f" in {len(loads)}), first step {median(loads, 'first_step_ms'):.2f}"
    )
    detail(f"  request {request:.2f}; load: {', '.join(phases)}")


def load(shop: Workshop, *words: object, shares: bool = False) -> list[Json]:
    started, loads = shop.run(HERE / "loads", *words, env={"MEGAAOT_SHARE_MODULES": int(shares)})
    return [one | {"process_ms": 1e3 * (one["first_step_at"] - started)} for one in loads]


def regression(shop: Workshop, runs: int) -> None:
    lock = shop.build(REGRESSION)
    detail("the regression example, which has no target")
    profile("batch 1797", [load(shop, lock, 0, 1797, 1, "batch")[0] for _ in range(runs)])


def recorded(model: str, limit_ms: float, shop: Workshop, runs: int) -> None:
    lock, said = shop.recording(model)
    loads = [load(shop, lock, 0)[0] for _ in range(runs)]
    at_most(f"{model} {shop.size}, request to ready, ms", median(loads, "ready_ms"), limit_ms)
    profile(model, loads)
    at_most(f"{model} {shop.size}, MB stored", said["bundles"][0]["stored_bytes"] / 1e6, 1)


def process(shop: Workshop, runs: int) -> None:
    lock, _ = shop.recording("compiled")
    empties: list[float] = []
    plain: list[Json] = []
    prefetched: list[Json] = []
    for _ in range(runs):
        started, (said,) = shop.run(HERE / "empty")
        empties.append(1e3 * (said["ready_at"] - started))
        plain += load(shop, lock, 10)
        prefetched += load(shop, "--prefetch", lock, 10)
    empty, spread = statistics.median(empties), f"{min(empties):.1f} to {max(empties):.1f}"
    for title, loads in (("no prefetch", plain), ("prefetched", prefetched)):
        ours = statistics.median(one["process_ms"] - one["fill_ms"] for one in loads)
        step = median(loads, "step_ms")
        what = f"C, {title}, process start to first step, over an empty program and a step"
        at_most(what, ours / (empty + step), 1.3)
        detail(f"ms: megaaot {ours:.1f}, the empty program {empty:.1f} ({spread}), step {step:.2f}")
        profile(title, loads)


def show_shapes(title: str, processes: list[list[Json]]) -> None:
    by_shape = list(zip(*processes, strict=True))
    costs = [statistics.median(x["ready_ms"] + x["first_step_ms"] for x in xs) for xs in by_shape]
    worst = max(costs[1:])
    at_most(f"{title}, the dearest further shape over the first", worst / costs[0], 0.5)
    detail(
        f"ms to load and launch once: the first {costs[0]:.2f}, the median of the others "
        f"{statistics.median(costs[1:]):.2f}, number {costs.index(worst, 1) + 1} {worst:.2f}"
    )
    profile("the first", list(by_shape[0]))
    profile("the others", [one for same in by_shape[1:] for one in same])


def shapes(shop: Workshop, runs: int, title: str, lock: Path, *dims: str) -> None:
    words = [lock, 0, FIRST_BATCH, SHAPES, *dims]
    show_shapes(title, [load(shop, *words) for _ in range(runs)])
    show_shapes(f"{title}, sharing modules", [load(shop, *words, shares=True) for _ in range(runs)])


def built_shapes(shop: Workshop, runs: int) -> None:
    batches = ",".join(str(FIRST_BATCH + i) for i in range(SHAPES))
    lock = shop.build(REGRESSION, f"--set=batch={batches}")
    shapes(shop, runs, f"{SHAPES} shapes of a manifest", lock, "batch")


def recorded_shapes(shop: Workshop, runs: int) -> None:
    lock, _ = shop.recording("shapes")
    shapes(shop, runs, f"{SHAPES} recorded shapes", lock, "ids.0", "targets.0")


def nodes(shop: Workshop, runs: int) -> None:
    lock = shop.build(HERE / "chain.yaml")
    loads: dict[int, list[Json]] = {1000: [], 10000: []}
    for _ in range(runs):
        for count, seen in loads.items():
            seen += load(shop, lock, 0, count, 1, "nodes")
    few, many = (median(seen, "ready_ms") for seen in loads.values())
    at_most("10,000 nodes over 1,000, request to ready", many / few, 12)
    for count, seen in loads.items():
        profile(f"{count} nodes", seen)


def launch(shop: Workshop, runs: int) -> None:
    lock = shop.build(HERE / "memset.yaml")
    seen = [shop.run(HERE / "launches", lock)[1][0] for _ in range(runs)]
    extra = statistics.median(one["megaaot_us"] - one["driver_us"] for one in seen)
    verdict("a launch from C, us more than cuGraphLaunch", extra, "under 2", extra < 2)
    detail(f"us: megaaot {median(seen, 'megaaot_us'):.2f}, driver {median(seen, 'driver_us'):.2f}")
    at_most("allocations in launches", max(one["allocations"] for one in seen), 0)


def adapter(shop: Workshop, _: int) -> None:
    """CUPTI slows the driver's own launch, which is counted against the adapter that starts it."""
    shop.recording("compiled")
    words = sys.executable, HERE / "adapter.py", shop.size
    seen = {
        title: shop.run(*words, env={"MEGAAOT_ON_MISS": policy})[1][-1]
        for title, policy in (("only loading", "error"), ("ready to record", "record"))
    }
    for title, one in seen.items():
        for figure, rate in (("step_us", "a fixed rate"), ("scheduled_us", "a new rate each time")):
            extra = one[figure] - seen["only loading"]["launch_us"]
            what = f"the adapter, {title}, us of host time a step, with {rate}"
            verdict(what, extra, "under 150", extra < 150)
        parts = (f"{name[:-3]} {us:.0f}" for name, us in one.items() if name.endswith("_us"))
        detail(f"us: {', '.join(parts)}")
        if not one["sees_waits"]:
            raise Failure("a step that does wait for the GPU wasn't seen to, so this shows nothing")
        at_most(f"the adapter, {title}, waits for the GPU", one["waits"], 0)


TARGETS: dict[str, Callable[[Workshop, int], None]] = {
    "regression": regression,
    "launch": launch,
    "nodes": nodes,
    "shapes": built_shapes,
    "compiled": partial(recorded, "compiled", 40),
    "process": process,
    "adapter": adapter,
    "eager": partial(recorded, "eager", 50),
    "recorded-shapes": recorded_shapes,
}
# Making its 64 recordings takes minutes.
ONLY_IF_NAMED = "recorded-shapes"


def main() -> None:
    options = make_parser(__doc__, TARGETS).parse_args()
    failed = []
    with open_workshop(options) as shop:
        for name in options.names or [name for name in TARGETS if name != ONLY_IF_NAMED]:
            try:
                TARGETS[name](shop, options.runs or 11)
            except Failure as failure:
                failed.append(name)
                print(f"FAILED  {name}: {failure}", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
