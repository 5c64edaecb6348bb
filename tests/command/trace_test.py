"""`megaaot trace`, on events that the product wrote and on files that have suffered."""

import json
import subprocess

import pytest

T = 1_800_000_000


def event(name, time, rank=0, **attributes):
    scope = {"program": "p", "key": "k", "rank": rank}
    return json.dumps({"name": name, "time": T + time, "attributes": scope | attributes}) + "\n"


def compiling(start, end, source="a.cu", **scope):
    return [
        event("before_aot_compile", start, source=source, **scope),
        event("after_aot_compile", end, source=source, **scope),
    ]


def records_of(text):
    """Checks what Perfetto needs: that the slices of a thread nest, and that all has a name."""
    records = json.loads(text)["traceEvents"]
    named = {(r["name"], r["pid"], r["tid"]): r["args"]["name"] for r in records if r["ph"] == "M"}
    shown = [r for r in records if r["ph"] != "M"]
    open_ends = {}
    for record in sorted(shown, key=lambda r: (r["ts"], -r.get("dur", 0))):
        record["rank"] = f"{named['process_name', record['pid'], 0]} {record['pid']}"
        record["row"] = named["thread_name", record["pid"], record["tid"]]
        ends = open_ends.setdefault(record["tid"], [])
        ends[:] = [end for end in ends if end > record["ts"]]
        ends.append(record["ts"] + record.get("dur", 0))
        assert ends[-1] == min(ends) >= record["ts"], record
    return shown


def trace(megaaot, *files):
    """The slices as (name, start, end) in seconds from T, and the warnings."""
    for i, contents in enumerate(files):
        data = contents if isinstance(contents, bytes) else "".join(contents).encode()
        (megaaot.directory / f"e{i}").write_bytes(data)
    result = megaaot("trace", *(f"e{i}" for i in range(len(files))))
    shown = [
        (r["name"], r["ts"] / 1e6 - T, (r["ts"] + r.get("dur", 0)) / 1e6 - T)
        for r in records_of(result.stdout)
    ]
    return sorted(shown, key=lambda s: (s[1], -s[2])), result.stderr


def test_a_build_and_the_loads_of_two_ranks_make_one_timeline(megaaot, regression):
    megaaot.env |= {"MEGAAOT_EVENTS": "events.%r", "LD_LIBRARY_PATH": megaaot.top / "tests/fake"}
    megaaot("build", regression, "-j2")
    for rank in (0, 1):
        megaaot(
            "run", "regression.lock", "--set=batch=256", "--steps=0", env={"SLURM_PROCID": rank}
        )
    result = megaaot("trace", "events.1", "events.0")
    records = records_of(result.stdout)
    assert result.stderr == ""
    assert {(r["rank"], r["row"], r["name"]) for r in records} >= {
        ("rank 0", "builds", "build regression"),
        ("rank 0", "builds", "schedule"),
        ("rank 0", "compiles", "compile sgd.cu"),
        ("rank 0", "events", "aot_cache_miss"),
        ("rank 0", "loads", "load regression"),
        ("rank 1", "loads", "lookup"),
        ("rank 1", "events", "aot_cache_hit"),
    }
    loaded = json.loads((megaaot.directory / "events.1").read_text().splitlines()[-1])
    (load,) = (r for r in records if (r["rank"], r["name"]) == ("rank 1", "load regression"))
    assert load["args"] == loaded["attributes"]
    assert load["dur"] == round(1e3 * loaded["attributes"]["total_ms"])
    assert load["ts"] + load["dur"] == round(1e6 * loaded["time"])


def test_stages_and_phases_lie_inside_their_slices(megaaot):
    stages = ["before_build", "after_capture", "after_schedule", "after_backend_done"]
    build = [event(name, time) for name, time in zip(stages, (1, 3, 4, 7), strict=True)]
    load = event(
        "after_load", 20, total_ms=5000, lookup_ms=1000, build_ms=2000, instantiate_ms=9000
    )
    assert trace(megaaot, [*build, load])[0] == [
        ("build p", 1, 7),
        ("capture", 1, 3),
        ("schedule", 3, 4),
        ("encode", 4, 7),
        ("load p", 15, 20),
        ("lookup", 15, 16),
        ("build", 16, 18),
        ("instantiate", 18, 20),
    ]


def test_overlapping_work_and_files_out_of_order_never_share_a_row(megaaot):
    a, b = compiling(1, 5), compiling(3, 8, "b.cu")
    shown, _ = trace(megaaot, compiling(10, 12), [a[0], b[0], a[1], b[1]], compiling(4, 11))
    assert [slice[1:] for slice in shown] == [(1, 5), (3, 8), (4, 11), (10, 12)]


def test_a_killed_run_is_not_joined_to_the_next_or_to_another_ranks(megaaot):
    lines = [compiling(1, 0)[0], compiling(0, 2, rank=1)[1], *compiling(50, 52)]
    assert trace(megaaot, lines)[0] == [
        ("unfinished: compile a.cu", 1, 1),
        ("after_aot_compile", 2, 2),
        ("compile a.cu", 50, 52),
    ]


A, B = event("a", 1).encode(), event("b", 2).encode()


@pytest.mark.parametrize(
    ("contents", "skipped"),
    [
        (A + B + A[:40], "skipped 1 line that held no whole event, from line 3"),
        (A + A[:40] + B, "skipped 1 line that held no whole event, from line 2"),
        (A + b"Traceback:\n  \xff\xfe\n[1]\n{}\n" + B, "skipped 4 lines"),
        (A + b'{"name": "c", "time": 1e300, "attributes": {}}\n' + B, "skipped 1 line"),
        (A + event("c", 3, rank=-1).encode() + B, "skipped 1 line"),
        (A + b"{" * (3 << 20) + b"\n" + B, "skipped 1 line"),
        (A + b"\0" * (3 << 20) + B, None),
        (b"\xef\xbb\xbf" + (A + b"\n" + B).replace(b"\n", b"\r\n"), None),
        (b"0: " + A + b"[rank0]: " + B.strip(), None),
    ],
    ids=["torn", "torn and joined", "mixed", "time", "rank", "long", "hole", "windows", "labelled"],
)
def test_damage_costs_only_the_damaged_lines(megaaot, contents, skipped):
    shown, warnings = trace(megaaot, contents)
    assert shown == [("a", 1, 1), ("b", 2, 2)]
    assert skipped in warnings if skipped else warnings == ""


def test_other_files_and_its_own_output_may_be_among_the_operands(megaaot):
    here = megaaot.directory
    (here / "events").write_bytes(A)
    with (here / "timeline").open("w") as timeline, (here / "events").open() as piped:
        operands = [megaaot.program, "events", "./events", "timeline", "-"]
        result = megaaot("trace", *operands, stdout=timeline, stdin=piped)
    assert result.stderr == f"megaaot: warning: {megaaot.program} holds no events\n"
    assert [record["name"] for record in records_of((here / "timeline").read_text())] == ["a", "a"]


def test_nothing_is_printed_for_a_wrong_call(megaaot):
    (megaaot.directory / "events").write_bytes(A * 2000)
    (megaaot.directory / "empty").touch()
    for operands, cause in [
        (["events", "absent"], "cannot read absent"),
        (["events", "."], "is a directory"),
        (["empty"], "there are no events"),
    ]:
        result = megaaot("trace", *operands, code=2)
        assert (result.stdout, cause in result.stderr) == ("", True)
    with open("/dev/full", "w") as full:
        assert "No space left" in megaaot("trace", "events", stdout=full, code=5).stderr


def test_names_stay_text(megaaot):
    odd = '"}],\\ \x1b\n\u00e9 {"name": '
    (megaaot.directory / "e").write_text("".join(compiling(1, 2, odd, cause=odd, fields=[odd])))
    (record,) = records_of(megaaot("trace", "e").stdout)
    assert (record["name"], record["args"]["fields"]) == (f"compile {odd}", [odd])


def test_memory_does_not_grow_with_the_input(megaaot):
    def peak_kilobytes(count):
        with (megaaot.directory / "e").open("w") as file:
            file.writelines(
                line
                for i in range(count)
                for line in compiling(2 * i, 2 * i + 1, detail="x" * 2000)
            )
        # A sanitizer would keep all that is freed.
        env = {"ASAN_OPTIONS": "quarantine_size_mb=0"}
        with megaaot.start(
            "trace", "e", "-", env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        ) as process:
            # The pipe can't hold all this, so the file has been read when the write returns.
            process.stdin.write(" " * (1 << 18))
            process.stdin.flush()
            with open(f"/proc/{process.pid}/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    assert peak_kilobytes(5000) < peak_kilobytes(500) + 4000
