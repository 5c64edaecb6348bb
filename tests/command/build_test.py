"""`megaaot build`: its results, retries, lock file, events and terminal."""

import contextlib
import json
import os
import pty
import re
import termios
from pathlib import Path

import pytest
from helpers import KERNEL, digests, edit, keys, small, use_scripted_nvrtc, write


def test_the_result_describes_each_bundle(megaaot, regression):
    result = megaaot.json("build", regression)
    lock = json.loads((megaaot.directory / "regression.lock").read_text())
    assert (result["name"], result["lock"]) == ("regression", "regression.lock")
    assert re.fullmatch("[0-9a-f]{32}", result["revision"])
    assert (lock["revision"], keys(lock), digests(lock)) == (
        result["revision"],
        keys(result),
        digests(result),
    )
    for bundle, batch in zip(result["bundles"], [256, 1797], strict=True):
        assert bundle["arch"] == "sm_90"
        assert bundle["dims"] == {"batch": batch, "classes": 10, "features": 64}
        assert bundle["config"] == {"weight_decay": 0.0001}
        assert 0 < bundle["stored_bytes"] < bundle["bytes"]


def test_a_second_build_compiles_nothing(megaaot, regression):
    compiles = use_scripted_nvrtc(megaaot) / "compiles"
    first = megaaot.json("build", regression)
    second = megaaot.json("build", regression)
    assert (first["compiled"], second["compiled"], compiles.stat().st_size) == (2, 0, 2)
    assert [bundle["status"] for bundle in first["bundles"]] == ["built", "built"]
    assert second["bundles"] == [bundle | {"status": "cached"} for bundle in first["bundles"]]


def test_only_what_changed_is_compiled_again(megaaot, regression):
    def compiled(*options):
        megaaot("build", regression, *options)
        return sorted(e["attributes"]["source"] for e in megaaot.events("after_aot_compile"))

    assert compiled() == ["regression.cu", "sgd.cu"]
    edit(regression.with_name("warp.cuh"), "lanes /= 2", "lanes >>= 1")
    assert compiled() == ["regression.cu"]
    edit(regression, "COUNT: classes * features", "COUNT: classes * features - 1")
    assert compiled() == ["sgd.cu"]
    edit(regression, "block: 256", "block: 512")
    assert compiled("--set", "batch=7", "--set", "weight_decay=0") == []


def test_several_manifests_give_an_object_each(megaaot, regression, tmp_path):
    output = megaaot("build", small(tmp_path), regression, "--set", "batch=8", "--json").stdout
    results = [json.loads(line) for line in output.splitlines()]
    assert [(r["name"], len(r["bundles"])) for r in results] == [("small", 1), ("regression", 1)]
    assert {file.name for file in tmp_path.glob("*.lock")} == {"small.lock", "regression.lock"}


def test_more_bundles_than_one_group_share_a_compile(megaaot, tmp_path):
    manifest = small(tmp_path, grid="n", rest=f"dims: {{n: {list(range(1, 71))}}}")
    result = megaaot.json("build", manifest, "--check")
    assert len(set(digests(result))) == 70
    assert result["compiled"] == 1 + 2  # once to build, and once for each group that is checked


def test_a_compile_error_shows_the_log_and_is_not_retried(megaaot, tmp_path):
    compiles = use_scripted_nvrtc(megaaot) / "compiles"
    write(tmp_path / "bad.cuh", "\n__device__ int f() { return missing; }\n")
    result = megaaot("build", small(tmp_path, '#include "bad.cuh"\n' + KERNEL), "--json", code=1)
    assert 'bad.cuh(2): error: identifier "missing" is undefined' in result.stderr
    assert "small.yaml:4:13: " in result.stderr
    assert (result.stdout, compiles.stat().st_size) == ("", 1)
    events = megaaot.events()
    assert "aot_retry" not in [event["name"] for event in events]
    assert (events[-1]["name"], events[-1]["attributes"]["status"]) == (
        "after_aot_compile",
        "failed",
    )


def test_a_compiler_that_dies_is_retried(megaaot, tmp_path):
    use_scripted_nvrtc(megaaot, "km")
    result = megaaot("build", small(tmp_path), "--json")
    assert json.loads(result.stdout)["compiled"] == 1
    assert "attempt 1 of 3: the compiler died of signal 9" in result.stderr
    events = [e for e in megaaot.events() if "attempt" in e["attributes"]]
    assert [(e["name"], e["attributes"]["attempt"]) for e in events] == [
        ("before_aot_compile", 1),
        ("aot_retry", 1),
        ("aot_retry", 2),
        ("after_aot_compile", 3),
    ]
    assert {e["attributes"]["max_retries"] for e in events} == {2}
    assert events[2]["attributes"]["operation"] == "compile"
    assert "NVRTC_ERROR_OUT_OF_MEMORY" in events[2]["attributes"]["cause"]


@pytest.mark.parametrize(
    ("script", "options", "attempts", "cause"),
    [
        ("kkk", [], 3, "the compiler died of signal 9"),
        ("k", ["--retries", 0], 1, "the compiler died of signal 9"),
        ("hhh", ["--time-limit", "50ms"], 3, "the compiler ran past the time limit of 0.05 s"),
    ],
)
def test_attempts_run_out(megaaot, tmp_path, script, options, attempts, cause):
    use_scripted_nvrtc(megaaot, script)
    error = megaaot("build", small(tmp_path), *options, code=1).stderr.splitlines()[-1]
    assert f"compiling k.cu for sm_90, attempt {attempts} of {attempts}: {cause}" in error
    assert len(megaaot.events("aot_retry")) == attempts - 1
    assert not (tmp_path / "small.lock").exists()


def test_a_failed_build_keeps_the_lock_and_its_finished_compiles(megaaot, regression, tmp_path):
    megaaot("build", regression)
    before = (tmp_path / "regression.lock").read_text()
    edit(regression.with_name("warp.cuh"), "lanes /= 2", "lanes >>= 1")
    edit(regression.with_name("sgd.cu"), "COUNT", "CUONT")
    megaaot("build", regression, "-j1", code=1)
    assert (tmp_path / "regression.lock").read_text() == before
    edit(regression.with_name("sgd.cu"), "CUONT", "COUNT")
    assert megaaot.json("build", regression)["compiled"] == 0


@pytest.mark.parametrize("text", ["notes", '{"pins": [{"revision": "4f2a"}]}', '{"name": "small"}'])
def test_a_file_that_is_no_lock_is_not_overwritten(megaaot, tmp_path, text):
    other = write(tmp_path / "small.lock", text)
    assert "is not a megaaot lock file" in megaaot("build", small(tmp_path), code=2).stderr
    assert other.read_text() == text


@pytest.mark.parametrize(
    ("old", "new"), [('"n": 4', '"n": 5'), ('  "name"', '<<<<<<< HEAD\n  "name"')]
)
def test_an_edited_lock_is_refused_until_it_is_built_again(megaaot, tmp_path, old, new):
    manifest, lock = small(tmp_path, rest="dims: {n: 4}"), tmp_path / "other.lock"
    megaaot("build", manifest, "--lock", lock)
    before = lock.read_text()
    edit(lock, old, new)
    assert re.search(r"other.lock:\d+:\d+: ", megaaot("fetch", lock, code=2).stderr)
    megaaot("build", manifest, "--lock", lock)
    assert lock.read_text() == before


def test_events_tell_of_each_stage(megaaot, tmp_path):
    manifest = small(tmp_path)
    (key,) = keys(megaaot.json("build", manifest, env={"RANK": 3}))
    events = megaaot.events()
    assert [event["name"] for event in events] == [
        "aot_cache_miss",
        "before_build",
        "before_aot_compile",
        "after_aot_compile",
        "after_capture",
        "after_schedule",
        "after_backend_done",
        "after_aot_artifact_save",
    ]
    seen = {event["name"]: event["attributes"] for event in events}
    assert {(a["program"], a["key"], a["rank"]) for a in seen.values()} == {("small", key, 3)}
    assert seen["aot_cache_miss"]["reason"] == "absent"
    assert Path(seen["after_aot_artifact_save"]["aot_path"]).is_file()
    for name in ("before_build", "after_capture", "after_schedule", "after_backend_done"):
        assert (seen[name]["node_count"], seen[name]["graph_mode"]) == (1, "whole")
        assert "source_file" not in seen[name]
    assert abs(events[-1]["time"] - (tmp_path / "small.lock").stat().st_mtime) < 3600
    megaaot("build", manifest, env={"RANK": 3, "MEGAAOT_EVENTS": "rank%r.jsonl"})
    hit = json.loads((tmp_path / "rank3.jsonl").read_text())
    assert hit["name"] == "aot_cache_hit"
    assert hit["attributes"]["aot_path"] == seen["after_aot_artifact_save"]["aot_path"]


def test_events_can_attach_the_source_and_the_plan(megaaot, regression, tmp_path):
    megaaot("build", regression, "--set", "batch=8", env={"MEGAAOT_EVENT_FILES": tmp_path / "f"})
    seen = {event["name"]: event["attributes"] for event in megaaot.events()}
    assert "launch sgd(inout w," in Path(seen["before_build"]["source_file"]).read_text()
    for name, edges in [("after_capture", 0), ("after_schedule", 3), ("after_backend_done", 3)]:
        (graph,) = json.loads(Path(seen[name]["plan_file"]).read_text())["graphs"]
        assert (len(graph["nodes"]), len(graph["edges"])) == (4, edges)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a command"),
        ("biuld", "did you mean 'build'?"),
        ("build", "usage: megaaot build MANIFEST..."),
        ("build absent.yaml", "cannot open absent.yaml"),
        ("build .", "Is a directory"),
        ("build small.yaml small.yaml", "are both named 'small'"),
        ("build small.yaml --chekc", "did you mean '--check'?"),
        ("build small.yaml --check=yes", "--check takes no value"),
        ("build small.yaml --lock", "--lock needs a value"),
        ("build small.yaml --lock --json", "--lock needs a value"),
        ("build small.yaml --lock a --lock b", "--lock is given twice"),
        ("build small.yaml --lock=", "can't be the lock file"),
        ("build small.yaml --lock .", "can't be the lock file"),
        ("build small.yaml --lock absent/a.lock", "there is no directory absent"),
        ("build small.yaml small.yaml --lock a", "--lock names one manifest's"),
        ("build small.yaml -j0", "--jobs takes a whole number from 1"),
        ("build small.yaml --retries -1", "--retries takes a whole number from 0"),
        ("build small.yaml --time-limit soon", "'soon' is not a duration"),
        ("build small.yaml --arch sm_80a", "'sm_80a' is not a target"),
        ("build small.yaml --set batch", "--set: "),
        ("build small.yaml --set bach=1", "did you mean 'batch'?"),
        ("build small.yaml --set batch=1.5", "dim 'batch' takes an integer"),
        ("build small.yaml --set batch=1 --set batch=2", "'batch' is set twice"),
        ("fetch small.yaml", "this is not a lock file"),
        ("inspect a b", "doesn't expect 'b'"),
    ],
)
def test_a_wrong_call_does_nothing(megaaot, tmp_path, arguments, message):
    small(tmp_path, rest="dims: {batch: 4}")
    result = megaaot(*arguments.split(), code=2)
    assert message in result.stderr
    assert (result.stdout, megaaot.events()) == ("", [])


@pytest.mark.parametrize("variable", ["MEGAAOT_TOOLKIT", "MEGAAOT_EVENTS"])
def test_a_setting_that_cannot_work_is_named(megaaot, tmp_path, variable):
    result = megaaot("build", small(tmp_path), env={variable: tmp_path / "absent/x"}, code=5)
    assert variable in result.stderr


def test_the_toolkit_is_found_through_cuda_home(megaaot, tmp_path):
    toolkit = use_scripted_nvrtc(megaaot)
    megaaot("build", small(tmp_path), env={"MEGAAOT_TOOLKIT": None, "CUDA_HOME": toolkit})
    assert (toolkit / "compiles").exists()


def on_a_terminal(megaaot, *arguments, term="xterm"):
    """All that the command wrote to a terminal of 40 columns."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 40))
    written = b""
    with megaaot.start(*arguments, env={"TERM": term}, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how the end of a terminal's output shows
            while chunk := os.read(ours, 4096):
                written += chunk
    os.close(ours)
    return written.decode().replace("\r\n", "\n")


def test_progress_is_drawn_on_a_terminal_and_leaves_nothing_behind(megaaot, regression):
    edit(regression.with_name("sgd.cu"), "const int i", "int unused; const int i")
    written = on_a_terminal(megaaot, "build", regression, "-j1")
    drawn = re.findall(r"\r([^\r\n]+)\033\[K", written)
    assert {re.search(r"\d of \d", line)[0] for line in drawn} == {"0 of 2", "1 of 2"}
    assert max(map(len, drawn)) < 40
    left_on_screen = re.sub(r"[^\n]*\r\033\[K", "", written)
    piped = megaaot("build", regression, "--cache", "other")
    assert '"unused" was declared but never referenced' in piped.stderr
    assert left_on_screen == piped.stderr + piped.stdout
    assert "\r" not in on_a_terminal(megaaot, "build", regression, "--cache", "new", term="dumb")
