"""`megaaot env`, and the same defaults from Python."""

import json
import sys

import pytest

DEFAULTS = {
    "CUDA_MODULE_LOADING": "LAZY",
    "TORCHINDUCTOR_CUDAGRAPHS": "1",
    "TORCHINDUCTOR_TRITON_CUDAGRAPHS": "1",
    "TORCH_COMPILE_CUDAGRAPH_TREES": "1",
}
UNSET = dict.fromkeys(DEFAULTS)
USERS = UNSET | {"CUDA_MODULE_LOADING": "EAGER", "TORCHINDUCTOR_CUDAGRAPHS": ""}
SOURCES = dict(zip(DEFAULTS, 2 * ["user_provided"] + 2 * ["set_by_megaaot"], strict=True))


def by_name(rows):
    return {row["name"]: (row["value"], row["source"]) for row in rows}


def test_each_setting_says_where_its_value_came_from(megaaot):
    env = {"MEGAAOT_TIMEOUT": "5s", "MEGAAOT_CACHE_SIZE": "", "MEGAAOT_ON_MISS": "error"}
    settings = by_name(megaaot.json("env", "--cache=here", env=env)["settings"])
    assert settings["MEGAAOT_CACHE"] == ("here", "option")
    assert settings["MEGAAOT_TIMEOUT"] == ("5s", "environment")
    assert settings["MEGAAOT_CACHE_SIZE"] == ("2G", "default")
    assert settings["MEGAAOT_SHARED"] == (None, "default")
    assert settings["MEGAAOT_ON_MISS"] == ("error", "environment")
    assert ["MEGAAOT_TIMEOUT", "environment", "5s"] in map(
        str.split, megaaot("env", env=env).stdout.splitlines()
    )
    assert not (megaaot.directory / "here").exists()


def test_only_what_the_user_has_not_set_is_exported(megaaot):
    lines = [f"export {name}={value}" for name, value in DEFAULTS.items()]
    assert megaaot("env", "--export", env=UNSET).stdout.splitlines() == lines
    assert megaaot("env", "--export", env=USERS).stdout.splitlines() == lines[2:]
    defaults = by_name(megaaot.json("env", env=USERS)["defaults"])
    assert {name: source for name, (_, source) in defaults.items()} == SOURCES


def test_they_can_be_turned_off(megaaot):
    off = USERS | {"MEGAAOT_NO_ENV_DEFAULTS": "1"}
    assert megaaot("env", "--export", env=off).stdout == ""
    defaults = by_name(megaaot.json("env", env=off)["defaults"])
    assert defaults["CUDA_MODULE_LOADING"] == ("EAGER", "user_provided")
    assert defaults["TORCH_COMPILE_CUDAGRAPH_TREES"] == (None, "off")
    wrong = {"MEGAAOT_NO_ENV_DEFAULTS": "yes"}
    assert "must be 0 or 1" in megaaot("env", "--export", env=wrong, code=2).stderr


def test_python_applies_them_only_when_asked(recorder):
    script = """if True:
        import json, os, megaaot
        before = set(os.environ)
        sources = [megaaot.apply_env_defaults() for _ in range(2)]
        print(json.dumps([sources, {n: v for n, v in os.environ.items() if n not in before}]))
    """
    # Python itself has no sanitizer, so the library can't be loaded there if it has one.
    with open(recorder.env["MEGAAOT_LIBRARY"], "rb") as library:
        if b"__asan_init" in library.read():
            pytest.skip("the library is built with ASan")
    recorder.program = sys.executable
    sources, added = json.loads(recorder("-c", script, env=USERS).stdout)
    assert sources == [SOURCES, SOURCES]
    assert added == dict(list(DEFAULTS.items())[2:])
