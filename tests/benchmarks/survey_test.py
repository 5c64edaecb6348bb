"""survey.py on the simulated GPU, and the rule by which it judges a run."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

TOP = Path(__file__).absolute().parents[2]
BENCHMARKS = TOP / "tools/benchmarks/gpu"
sys.path.insert(0, str(BENCHMARKS))
verdicts = importlib.import_module("survey_verdicts")
survey = importlib.import_module("survey")

# Runs the survey with each of its servers changed first, by the file that is named.
CHANGED_SURVEY = """
import sys, survey
survey.SERVER[-1] = sys.argv.pop(1)
sys.exit(survey.main())
"""
# Its cases train one small layer, and each name says what is done to that.
CHANGED_SERVER = """
import json, os, sys, time, survey_server, survey_training, torch
from survey_architectures import ARCHITECTURES
from survey_verdicts import CALLED

def make(name):
    is_hit = os.environ.get("MEGAAOT_ON_MISS") == "error"
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    power = 4 if name == "other_setting" and is_hit else 2
    if name == "other_weight" and is_hit:
        model.bias.data[0] += 1e-6
    if name == "crashes" and is_hit:
        os.abort()
    if name == "compiles" and is_hit:
        torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.ones(2))
    if name == "hangs":
        time.sleep(1000)

    def train(batch):
        print(CALLED)
        loss = model(batch["x"]).pow(power).mean()
        (loss * loss.item() if name == "waits" else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    rows = range(2, 10) if name == "rare_shapes" else [2, 2]
    batches = [{"x": torch.arange(4.0 * count).cos().view(count, 4)} for count in rows]
    return survey_training.Training(model, [optimizer], train, batches)

survey_training.architecture_training = make
names = sys.argv[2:] if sys.argv[1] == "serve" else [json.loads(sys.argv[2])["name"]]
ARCHITECTURES.update(dict.fromkeys(names, ARCHITECTURES["llama"]))
survey_server.main()
"""


def run_survey(tmp_path, program, names):
    """Returns the exit status, the printed line of each case, and the page."""
    paths = f"{TOP}/tests/python/simulated_gpu/site:{BENCHMARKS}"
    done = subprocess.run(
        [sys.executable, *program, "--jobs=2", "--page", tmp_path / "page.md", "--only", *names],
        env=os.environ | {"PYTHONPATH": paths},
        text=True,
        capture_output=True,
    )
    lines = dict(line.split(None, 1) for line in done.stdout.splitlines())
    assert set(names) <= set(lines), done.stdout + done.stderr
    return done.returncode, lines, (tmp_path / "page.md").read_text()


def test_architectures_work_from_a_miss_and_from_a_hit(tmp_path):
    names = ["llama", "bert", "t5", "opt", "vit"]
    status, lines, page = run_survey(tmp_path, [BENCHMARKS / "survey.py"], names)
    for name in names:
        assert re.match(r"works .* [1-9] recorded, 0 plain, bit for bit", lines[name])
        assert re.search(rf"\| {name} \| [a-z-]+ \| works \|", page)
    assert status == 0 and "5 of 5 work (100%)" in page


def run_changed_survey(tmp_path, names, *options):
    server = tmp_path / "server.py"
    server.write_text(CHANGED_SERVER)
    return run_survey(tmp_path, ["-c", CHANGED_SURVEY, server, *options], names)


def test_calls_that_ran_plainly_are_counted_and_then_recorded_for_the_hit(tmp_path):
    _, lines, _ = run_changed_survey(tmp_path, ["rare_shapes"])
    assert re.match(r"works .* 6 recorded, 2 plain", lines["rare_shapes"])


def test_a_case_that_hangs_is_ended(tmp_path):
    _, lines, _ = run_changed_survey(tmp_path, ["hangs"], "--seconds=1")
    assert re.match(r"failed .* ran out of time in the plain run", lines["hangs"])


def test_each_way_of_not_working_gets_its_verdict(tmp_path):
    names = ["other_weight", "other_setting", "waits", "crashes", "compiles"]
    status, lines, page = run_changed_survey(tmp_path, names)
    assert re.match(r"WRONG .* from a hit, .* away, where 0 is allowed", lines["other_weight"])
    assert re.match(r"failed .* in a new process: MissError", lines["other_setting"])
    assert re.match(r"refused ", lines["waits"]) and re.search(r"server\.py:\d+`", page)
    assert re.match(r"failed .* the hit run ended with status -6", lines["crashes"])
    assert re.match(r"failed .* the hit compiled 1 graphs", lines["compiles"])
    assert status == 1


def result(weight, count=1):
    final = {"weight": np.array([weight, 1], np.float32), "count": np.array(count)}
    return verdicts.Result({"weight": np.array([0, 1], np.float32)}, final)


@pytest.mark.parametrize(
    ("plains", "tried", "update_share", "is_equal"),
    [
        ([1, 1], result(1), 0, True),
        ([1, 1], result(1 + 2**-23), 0, False),
        ([1, 1.01], result(1.039), 0, True),
        ([1, 1.01], result(1.041), 0, False),
        ([1, 1.01], result(np.nan), 0, False),
        ([1, 1.01], result(1, count=2), 0, False),
        ([1, 1 + 2**-23], result(1.0009), 1e-3, True),
        ([1, 1 + 2**-23], result(1.0011), 1e-3, False),
    ],
)
def test_the_rule(plains, tried, update_share, is_equal):
    found = verdicts.difference(tried, [result(one) for one in plains], update_share)
    assert (found is None) == is_equal


@pytest.mark.parametrize(
    ("working", "others", "passes"),
    [
        (9, ["refused"], True),
        (8, ["refused"], False),
        (99, ["WRONG"], False),
        (99, ["failed"], False),
    ],
)
def test_what_fails_the_survey(working, others, passes):
    words = ["works"] * working + others
    assert survey.passes([verdicts.Verdict("name", "causal", word) for word in words]) == passes
