"""Jobs of several ranks whose steps have collectives of their own.

The cases run on a GPU and on the simulated one. Each needs the fixture `jobs`.
"""

import re
import socket

import pytest
from framework_cases import EXAMPLES, FOLDER, HAS_GPU, TEXT

# Each has its layouts and its number of ranks. The shards of three ranks are uneven.
JOBS = [("fsdp tensor ddp experts compiled", 2), ("fsdp", 3), ("both hybrid", 4)]
# A GPU's cases run side by side, so there each layout is a job.
if HAS_GPU:
    JOBS = [(layout, ranks) for layouts, ranks in JOBS for layout in layouts.split()]


@pytest.mark.parametrize(("layouts", "ranks"), JOBS)
def test_one_process_records_a_job_that_trains_and_resumes_as_the_plain_one(jobs, layouts, ranks):
    words = FOLDER / "sharded_job.py", *layouts.split()
    printed = jobs.run("ci", *words, is_recording=True, options=[f"--ranks={ranks}"])
    assert re.search(r"rank 0: \d+ bundles?, in .* of GPU memory", printed)
    assert not list((jobs.directory / "ci").glob("*-ci")), "a rank with no peers saves nothing"
    print(jobs.run("job", *words, ranks=ranks, MEGAAOT_ON_MISS="error"))


def test_ranks_that_differ_stay_together(jobs):
    words = "-m", "pytest", "-x", "--noconftest", "-p", "no:cacheprovider"
    printed = jobs.run(
        "job", *words, FOLDER / "peer_scenarios.py", ranks=2, MEGAAOT_RANK_TIMEOUT="60"
    )
    assert re.search(r"= \d+ passed", printed)


def test_the_example_trains_as_it_does_with_megaaot_disabled(jobs):
    words = EXAMPLES / "train_sharded.py", TEXT, "--tensor=2", "--layers=1", "--width=32"
    words += "--length=16", "--steps=3", "--checkpoint=saved"

    def losses(name, **variables):
        printed = jobs.run(name, *words, ranks=2, **variables)
        assert (jobs.directory / name / "saved").exists()
        return [float(one) for one in re.findall(r"loss ([\d.]+)", printed)]

    jobs.run("ci", *words, is_recording=True, options=["--ranks=2"])
    plain = losses("plain", MEGAAOT_DISABLE="1")
    assert plain and losses("ours", MEGAAOT_ON_MISS="error") == pytest.approx(plain, rel=2e-3)


SAVING = """
import megaaot.torch, os, pathlib, pytest, shutil, torch, torch.distributed as dist
import ctypes, huggingface_hub, safetensors.numpy, safetensors.torch
dist.init_process_group("gloo")
os.chdir("../real")
torch.save([1], "data")
assert torch.load("data") == [1]
weight = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
step = megaaot.torch.step(lambda: dist.all_reduce(weight), name="sum", state={"weight": weight})
step()
torch.save({"weight": weight}, "new")
with open("last/log", "a") as log:
    log.write("more")
open("last/added", "w").close()
os.link("last/weights", f"link{dist.get_rank()}")
os.utime("last/weights")
assert b"no_checkpoint" in safetensors.torch.save({"weight": weight})
for change in (
    lambda: torch.save({"weight": weight}, "last/weights"),
    lambda: safetensors.numpy.save_file({"weight": weight.cpu().numpy()}, "last/weights"),
    lambda: huggingface_hub.save_torch_state_dict({"weight": weight}, "last"),
    lambda: open("last/weights", "wb"),
    lambda: os.remove("last/log"),
    lambda: os.remove("last/complete"),
    lambda: os.replace("new", "last/weights"),
    lambda: os.rename("last", "older"),
    lambda: shutil.rmtree("last/shards"),
):
    os.write(2, b"next change\\n")
    with pytest.raises(PermissionError):
        change()
os.write(2, b"next change\\n")
assert not ctypes.CDLL(None).fopen(b"last/weights", b"w")
"""


def test_a_played_rank_leaves_a_real_jobs_checkpoints_alone(jobs):
    (last := jobs.directory / "real/last").joinpath("shards").mkdir(parents=True)
    files = [last / name for name in ("weights", "model.safetensors", "shards/0", "log")]
    (last / "complete").touch()
    for file in files:
        file.write_text("real ")
    options = ["--ranks=2", f"--shared={last.parent}"]
    printed = jobs.run("ci", "-c", SAVING, is_recording=True, options=options)
    assert list(last.parent.glob("v1/sum/*.mdb")) and not list(last.parent.glob(".v1*"))
    # The command prints the reason, for each of the two ranks' ten changes.
    reasons = printed.split("next change\n")[1:]
    assert ["give it an empty directory" in one for one in reasons] == [True] * 20
    assert [file.read_text() for file in files] == ["real "] * 3 + ["real moremore"]
    stub = last.parent / ".new.played1"
    assert b"no_checkpoint_is_saved" in stub.read_bytes() and not (last.parent / "new").exists()


HOLDING = """
import megaaot.torch, os, pytest, torch, torch.distributed as dist
dist.init_process_group("gloo")
os.chdir("../real")
if not dist.get_rank():
    refused = pytest.raises(megaaot.UsageError, match="weights open for writing")
    with open("weights", "r+b"), refused:
        dist.all_reduce(torch.ones(1))
with open(f"new{dist.get_rank()}", "w") as new, open("log", "a") as log, open("weights"):
    dist.all_reduce(torch.ones(1))
    new.write("played")
    log.write(" more")
weight = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
megaaot.torch.step(lambda: dist.all_reduce(weight), name="sum", state={"weight": weight})()
"""


def test_a_file_that_is_open_at_the_first_collective_is_guarded_too(jobs):
    (real := jobs.directory / "real").mkdir()
    for name in ("weights", "log"):
        (real / name).write_text("real")
    jobs.run("ci", "-c", HOLDING, is_recording=True, options=["--ranks=2"])
    expected = {"weights": "real", "log": "real more more"}
    expected |= dict.fromkeys([".new0.played1", ".new1.played1"], "played")
    assert {one.name: one.read_text() for one in real.iterdir()} == expected


def test_a_played_rank_that_the_command_didnt_start_is_refused(jobs):
    played = {"MEGAAOT_PLAYED_RANK": str(jobs.directory), "RANK": "0", "WORLD_SIZE": "2"}
    with pytest.raises(AssertionError, match="put a launcher such as srun or docker before"):
        jobs.run("ci", "-c", "import megaaot.torch", **played)


UPLOADING = """
import megaaot.torch, io, pytest, socket, subprocess, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
weight = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
step = megaaot.torch.step(lambda: dist.all_reduce(weight), name="sum", state={"weight": weight})
step()
store = "127.0.0.1", int(sys.argv[1])
connection = socket.create_connection(store)
torch.save({"weight": weight}, io.BytesIO())
with pytest.raises(BrokenPipeError):
    connection.sendall(b"checkpoint")
with pytest.raises(PermissionError, match="turn its checkpoints or its uploads off"):
    socket.create_connection(store)
child = f"import socket; socket.create_connection({store})"
assert subprocess.run([sys.executable, "-Sc", child]).returncode
assert len(list(torch.utils.data.DataLoader(torch.ones(2), num_workers=1))) == 2
"""


def test_a_played_rank_sends_no_checkpoint_to_a_remote_store(jobs):
    with socket.create_server(("127.0.0.1", 0)) as store:
        words = "-c", UPLOADING, str(store.getsockname()[1])
        jobs.run("ci", *words, is_recording=True, options=["--ranks=2"])
        store.setblocking(False)
        for _ in range(2):
            with store.accept()[0] as connection:
                assert connection.recv(100) == b""
        with pytest.raises(BlockingIOError):
            store.accept()
