"""A compiled Llama from transformers, from its recording to another job."""

import json
import subprocess
import sys

import pytest


def test_it_hits_in_a_new_job_and_misses_with_another_rotary_function(recorder):
    def train(folder, *changes, **env):
        script = recorder.top / "tests/gpu/llama_trainer.py"
        words = [sys.executable, script, "cuda", "inductor", folder, *changes]
        env = recorder.env | {"MEGAAOT_CACHE": "cache"} | env
        return subprocess.run(
            words, env=env, cwd=recorder.directory, text=True, capture_output=True, timeout=300
        )

    def report(done):
        assert done.returncode == 0, done.stderr[-3000:]
        print(done.stdout)
        return json.loads(done.stdout.splitlines()[-1])

    first = report(train("first", PYTHONHASHSEED="1"))
    later = report(train("later", PYTHONHASHSEED="2", MEGAAOT_ON_MISS="error"))
    assert len(later["keys"]) == 1 and later["keys"] == first["keys"]
    assert first["graphs"] > 0 and later["graphs"] == 0
    assert (recorder.directory / "later/checkpoint/config.json").exists()
    plain = report(train("plain", MEGAAOT_DISABLE="1"))
    assert later["losses"] == pytest.approx(plain["losses"], rel=1e-4)

    changed = train("changed", "rotary", MEGAAOT_ON_MISS="error")
    message = changed.stderr.splitlines()[-1]
    print(message)
    assert "MissError" in message and "apply_rotary_pos_emb" in message
