"""Wherever a secret key or its file is put by mistake, no command, event or error shows it."""

import base64

import pytest

MANIFEST = 'name: z\nbuffers: {output: {y: "f32[4]"}}\ngraphs: {step: [{zero: y}]}\n'


@pytest.fixture
def secret(megaaot, tmp_path):
    megaaot("keygen", "ci.key")
    (tmp_path / "z.yaml").write_text(MANIFEST)
    megaaot("build", "z.yaml")
    return (tmp_path / "ci.key").read_text().strip()


def assert_hidden(megaaot, digits, *words, env=None):
    for form in ([], ["--json"]):
        result = megaaot(*words, *form, env=env, code=None)
        shown = result.stdout + result.stderr + str(megaaot.events())
        assert shown and result.returncode >= 0
        assert not any(digits[at : at + 16] in shown for at in range(0, 49, 8)), (words, env, shown)


def test_in_any_setting(megaaot, secret):
    names = [setting["name"] for setting in megaaot.json("env")["settings"]]
    assert "MEGAAOT_SIGNING_KEY" in names
    for name in names:
        for words in (["env"], ["doctor"], ["fetch", "z.lock"]):
            assert_hidden(megaaot, secret[-64:], *words, env={name: secret})


@pytest.mark.parametrize("form", ["digits", "base64", "with_newline", "in_a_list", "after_a_key"])
def test_in_another_form_where_a_key_belongs(megaaot, secret, form):
    value = {
        "digits": secret[-64:],
        "base64": base64.b64encode(secret.encode()).decode(),
        "with_newline": f"{secret}\r\n",
        "in_a_list": f"ci.key.pub:{secret[-64:]}",
        "after_a_key": f"ed25519-{'0' * 64},{secret[-64:]}",
    }[form]
    digits = value.strip()[-64:]
    for name in ("MEGAAOT_SIGNING_KEY", "MEGAAOT_TRUSTED_KEYS"):
        for words in (["env"], ["doctor"], ["fetch", "z.lock"], ["run", "z.lock"]):
            assert_hidden(megaaot, digits, *words, env={name: value})
    assert_hidden(megaaot, digits, "build", "z.yaml", "--sign", value)


def test_in_any_argument(megaaot, secret):
    for words in (
        [secret],
        ["build", secret],
        ["build", "z.yaml", secret],
        ["build", "z.yaml", "--set", secret],
        ["build", "z.yaml", f"--sing={secret}", f"--{secret}"],
        ["build", "z.yaml", "--shared", secret],
        ["fetch", secret],
        ["cache", "push", secret, "--shared", "shared"],
        ["cache", "list", "--cache", secret],
        ["keygen", secret],
    ):
        assert_hidden(megaaot, secret[-64:], *words)


def test_its_file_in_place_of_another(megaaot, secret, tmp_path):
    (tmp_path / "k.cu").write_text('#include "ci.key"\n')
    launch = "{launch: k(out y), grid: 1, block: 1}"
    kernels = "kernels: {k: {source: k.cu}}\n"
    (tmp_path / "k.yaml").write_text(MANIFEST.replace("{zero: y}", launch) + kernels)
    for words in (["build"], ["fetch"], ["inspect"], ["cache", "pin"], ["compare", "ci.key"]):
        assert_hidden(megaaot, secret[-64:], *words, "ci.key")
    assert_hidden(megaaot, secret[-64:], "build", "k.yaml")


def test_in_the_files_that_events_refer_to(megaaot, secret, tmp_path):
    (tmp_path / "z.yaml").write_text(f"{MANIFEST}config: {{note: {secret}}}\n")
    megaaot("build", "z.yaml", env={"MEGAAOT_EVENT_FILES": "files"})
    texts = "".join(path.read_text() for path in (tmp_path / "files").iterdir())
    assert "megaaot-secret-key-(hidden)" in texts and secret[-64:] not in texts


def test_paths_and_public_keys_are_still_shown(megaaot, secret, tmp_path):
    name = "megaaot-secret-key-ci"
    (tmp_path / "ci.key").rename(tmp_path / name)
    public = (tmp_path / "ci.key.pub").read_text().strip()
    env = {"MEGAAOT_SIGNING_KEY": name, "MEGAAOT_TRUSTED_KEYS": f"{public}:absent.pub"}
    values = {row["name"]: row["value"] for row in megaaot.json("env", env=env)["settings"]}
    assert env.items() <= values.items()
    megaaot("build", "z.yaml", "--sign", name)


def test_doctor_tries_the_signing_key(megaaot, secret):
    def settings(key):
        checks = megaaot.json("doctor", env={"MEGAAOT_SIGNING_KEY": key}, code=None)["checks"]
        return next(f"{c['status']}: {c['detail']}" for c in checks if c["name"] == "settings")

    assert settings("ci.key").startswith("ok")
    assert settings(secret).startswith("failed: MEGAAOT_SIGNING_KEY")
