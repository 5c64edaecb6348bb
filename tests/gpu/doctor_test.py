"""`megaaot doctor` with a real driver."""

import json
import re
import sys


def driver_check(megaaot, **env):
    done = megaaot("doctor", "--json", env={"MEGAAOT_TOOLKIT": None} | env, code=None)
    checks = json.loads(done.stdout)["checks"]
    return next(check for check in checks if check["name"] == "driver")


def test_the_gpu_is_found(megaaot):
    check = driver_check(megaaot)
    assert check["status"] == "ok"
    assert re.match(r"for CUDA 1\d\.\d+, with \d+ GPUs?: sm_\d+", check["detail"])


def test_a_hidden_gpu_is_absent(megaaot):
    check = driver_check(megaaot, CUDA_VISIBLE_DEVICES="")
    assert (check["status"], check["detail"]) == ("absent", "the driver sees no GPU")


def test_pytorch_can_record(recorder):
    env = {"MEGAAOT_TOOLKIT": None, "MEGAAOT_PYTHON": sys.executable, "MEGAAOT_TIMEOUT": "3m"}
    checks = recorder.json("doctor", env=env, code=None)["checks"]
    (check,) = [one for one in checks if one["name"] == "pytorch"]
    assert check["status"] == "ok", check
    assert re.search(r"CUPTI: /.*libcupti.*\. It can record$", check["detail"])
