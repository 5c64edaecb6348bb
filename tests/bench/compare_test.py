"""`megaaot compare`, on receipts that are made up for it."""

import copy
import json

import pytest

GIB = 1 << 30
PATH = {"graphs": "whole", "compiled": False}


def receipt(laps=(10, 10.2, 9.8, 10, 10), **changes):
    made = {
        "receipt": 1,
        "label": "run",
        "status": "ok",
        "shapes": {"batch": 8},
        "ranks": 1,
        "warmup": 10,
        "steps": 50,
        "elapsed_ms": 10 * sum(laps),
        "step_ms": sum(laps) / 5,
        "lap_step_ms": list(laps),
        "peak_memory_bytes": 4 * GIB,
        "gpu": {"name": "One", "multiprocessors": 132, "memory_bytes": 80 * GIB},
        "driver": {"release": "580.1", "cuda": 13000},
        "requested": PATH | {"kernels": ["fused"]},
        "observed": PATH | {"kernels": {"fused": 2}},
    }
    return copy.deepcopy(made | changes)


FAST = (5, 5, 5, 5, 5)


@pytest.fixture
def compare(megaaot):
    def run(a, b, *options, code=0):
        for name, one in (("a.json", a), ("b.json", b)):
            data = one if isinstance(one, bytes) else json.dumps(one).encode()
            (megaaot.directory / name).write_bytes(data)
        return megaaot("compare", "a.json", "b.json", *options, code=code)

    return run


@pytest.fixture
def judge(compare):
    def run(*arguments):
        result = json.loads(compare(*arguments, "--json").stdout)
        return result["verdict"], result["winner"]

    return run


def test_the_faster_wins_from_either_side(compare, judge):
    fast = receipt(FAST, label="fast", peak_memory_bytes=3 * GIB)
    result = json.loads(compare(receipt(), fast, "--json").stdout)
    assert (result["speedup"], result["memory_difference_bytes"]) == (2, -GIB)
    assert (result["verdict"], result["winner"]) == ("faster", "b")
    assert judge(fast, receipt()) == ("faster", "a")
    text = compare(receipt(), fast).stdout
    assert "2.000 times the speed of A, in 1.0 GiB less memory\nwinner: B (fast)\n" in text


@pytest.mark.parametrize(("step", "verdict"), [(9.61, "tie"), (9.59, "faster"), (10.39, "tie")])
def test_a_difference_within_either_spread_is_a_tie(judge, step, verdict):
    assert judge(receipt(), receipt([step] * 5))[0] == verdict
    assert judge(receipt([step] * 5), receipt())[0] == verdict


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("observed", {"graphs": "off"}, "graphs was requested as whole, and observed as off"),
        ("observed", {"graphs": None}, "observed as absent"),
        ("observed", {"compiled": True}, "compiled was requested as false"),
        ("observed", {"compiled": "false"}, "compiled was requested as false"),
        ("observed", {"kernels": {"fused": 0}}, "'fused' was not seen to run"),
        ("observed", {"kernels": ["fused"]}, "'fused' was not seen to run"),
        ("requested", {"of_a_later_version": 3}, "of_a_later_version was requested as 3"),
    ],
)
def test_a_path_that_was_not_observed_cannot_win_whatever_the_status(compare, part, change, cause):
    fast = receipt(FAST)
    fast[part] |= change
    text = compare(receipt(), fast).stdout
    assert cause in text
    assert text.endswith("winner: A (run), by forfeit\n")


def test_what_was_not_requested_or_is_not_known_does_not_count(judge):
    fast = receipt(FAST, requested={"graphs": None}, observed={"compiled": True}, later=[{}])
    assert judge(receipt(), fast) == ("faster", "b")
    assert judge(receipt(), fast | {"status": "unmet"}) == ("forfeit", "a")


def test_the_memory_budget(compare, judge):
    pair = receipt(), receipt(FAST, peak_memory_bytes=5 * GIB)
    assert judge(*pair, "--memory-budget=5G") == ("faster", "b")
    assert judge(*pair, f"--memory-budget={5 * GIB - 1}") == ("forfeit", "a")
    assert judge(*pair, "--memory-budget=3G") == ("neither", None)
    assert "--memory-budget: 'lots'" in compare(*pair, "--memory-budget=lots", code=2).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shapes": {"batch": 4}}, "shapes.batch (8 and 4)"),
        ({"shapes": {"batch": 8, "depth": 2}}, "shapes.depth (absent and 2)"),
        ({"shapes": {}}, "shapes.batch (8 and absent)"),
        ({"warmup": 0}, "warmup (10 and 0)"),
        ({"steps": 100, "elapsed_ms": 1000}, "steps (50 and 100)"),
        ({"gpu": {"name": "Two", "multiprocessors": 132}}, "gpu.name (One and Two)"),
        ({"gpu": {"name": "One", "multiprocessors": 60}}, "gpu.multiprocessors (132 and 60)"),
        (
            {"receipt": 2, "shapes": "anything"},
            "version 2, and this megaaot reads up to 1; upgrade",
        ),
        ({"status": "fine"}, "the status is 'fine'"),
        ({"step_ms": 5}, "step_ms makes a step 5 ms, and the laps make it 10"),
        ({"elapsed_ms": 250}, "elapsed_ms makes a step 5 ms"),
        ({"lap_step_ms": [10]}, "two laps or more"),
        ({"lap_step_ms": [20, 0, 10, 10, 10]}, "a lap must be a time above zero"),
    ],
)
def test_unlike_or_inconsistent_receipts_are_refused(compare, change, cause):
    result = compare(receipt(), receipt(**change), code=2)
    assert cause in result.stderr
    assert not result.stdout


def test_another_driver_is_only_a_warning(compare):
    other = receipt(driver={"release": "590.2", "cuda": 13000})
    assert "driver.release (580.1 and 590.2)" in compare(receipt(), other).stderr


@pytest.mark.parametrize("field", receipt())
def test_every_field_is_checked(compare, field):
    """Two receipts that are damaged alike would agree with each other."""
    others = {name: value for name, value in receipt().items() if name != field}
    values = [None, [[]]] + ([] if field == "label" else [-1, "10", float("nan"), True])
    for damaged in [others, *(others | {field: value} for value in values)]:
        assert "a.json" in compare(damaged, damaged, code=2).stderr


def test_what_is_not_a_whole_receipt_is_refused(compare, megaaot):
    whole = json.dumps(receipt()).encode()
    files = [whole[:length] for length in range(0, len(whole), 37)]
    files += [b"[]", b"{}", b"\xff\x00", b"[" * 1000, whole * 2, whole[:-1] + b', "steps": 5}']
    for damaged in files:
        assert "b.json" in compare(whole, damaged, code=2).stderr
    for path in ("absent.json", "."):
        assert path in megaaot("compare", "a.json", path, code=2).stderr


def test_a_label_may_hold_a_surrogate_pair(compare):
    assert "run \U0001f680" in compare(receipt(label="run \U0001f680"), receipt(FAST)).stdout
