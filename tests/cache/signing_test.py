"""megaaot keygen, --sign and MEGAAOT_TRUSTED_KEYS."""

import re
import shutil

import pytest

TRUSTED = "MEGAAOT_TRUSTED_KEYS"


@pytest.fixture
def keys(megaaot):
    return {name: megaaot.json("keygen", name)["public_key"] for name in ("ours", "other")}


def statuses(result):
    return [bundle["status"] for bundle in result["bundles"]]


def signers(megaaot, *options, **keywords):
    tiers = megaaot.json("cache", "list", *options, **keywords)["tiers"]
    return [bundle["signer"] for tier in tiers for bundle in tier["bundles"]]


def sealed_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("v1/*/*.mdb")}


def test_keygen_writes_a_pair_and_overwrites_neither(megaaot, tmp_path):
    secret, public = tmp_path / "megaaot.key", tmp_path / "megaaot.key.pub"
    output = megaaot("keygen", umask=0).stdout
    assert re.fullmatch("megaaot-secret-key-[0-9a-f]{64}\n", secret.read_text())
    assert re.fullmatch("ed25519-[0-9a-f]{64}\n", public.read_text())
    assert public.read_text() in output and secret.read_text()[-65:-1] not in output
    assert secret.stat().st_mode & 0o777 == 0o600
    assert not public.stat().st_mode & 0o022
    before = secret.read_text(), public.read_text()
    assert "never overwritten" in megaaot("keygen", code=2).stderr
    assert (secret.read_text(), public.read_text()) == before
    secret.unlink()
    megaaot("keygen", code=2)
    assert not secret.exists()
    assert megaaot.json("keygen", "second")["public_key"] not in before[1]


def test_trusted_keys_are_files_or_keys(megaaot, regression, keys, tmp_path):
    megaaot("build", regression, "--sign", "ours")
    assert signers(megaaot) == [keys["ours"]] * 2
    (tmp_path / "team").write_text(f"# builders\r\n{keys['other']} old\r\n\r\n  {keys['ours']}#new")
    for value in ("ours.pub", keys["ours"], f"other.pub:{keys['ours']}", "team"):
        megaaot("fetch", "regression.lock", env={TRUSTED: value})
    megaaot("fetch", "regression.lock", env={TRUSTED: keys["other"]}, code=4)


def test_a_mistake_with_keys_is_refused_and_shows_no_secret(megaaot, regression, keys, tmp_path):
    secret = (tmp_path / "ours").read_text().strip()
    (tmp_path / "empty").write_text("# nobody\n")
    for value, cause in [
        ("ours", "ours:1: this is not a public key"),
        (secret, "it holds a secret key"),
        ("empty", "holds no public key"),
        ("absent", "cannot open absent"),
        (":", "names no key"),
        (keys["ours"][:-1], "64 hex digits"),
        (f"{keys['ours']},{keys['other']}", "':' separates keys"),
    ]:
        message = megaaot("cache", "list", env={TRUSTED: value}, code=2).stderr
        assert cause in message and secret[-64:] not in message
    for value, cause in [("ours.pub", "not a secret key"), (secret, "not the key itself")]:
        message = megaaot("build", regression, "--sign", value, code=2).stderr
        assert cause in message and secret[-64:] not in message


@pytest.mark.parametrize("tier", ["local", "shared"])
@pytest.mark.parametrize(
    ("signing", "cause"), [((), "it is not signed"), (("--sign", "other"), "not a trusted key")]
)
def test_only_trusted_bundles_are_used(megaaot, regression, keys, tier, signing, cause):
    if tier == "shared":
        megaaot.env["MEGAAOT_SHARED"] = "shared"
    megaaot("build", regression, *signing)
    if tier == "shared":
        shutil.rmtree(megaaot.cache)
    trusting = {TRUSTED: keys["ours"]}
    error = megaaot("fetch", "regression.lock", env=trusting, code=4).stderr
    assert cause in error
    assert "`megaaot build --sign KEY` replaces it" in error
    assert cause in megaaot("inspect", "regression.lock", env=trusting, code=4).stderr
    assert megaaot("cache", "list", env=trusting).stdout.count("refused") == 2
    # They are sound, and others may trust them, so a repair leaves them.
    verified = megaaot.json("cache", "verify", "--repair", "--tier", tier, env=trusting, code=4)
    assert [problem["status"] for problem in verified["tiers"][0]["problems"]] == ["untrusted"] * 2
    assert statuses(megaaot.json("fetch", "regression.lock")) == (
        ["cached" if tier == "local" else "fetched"] * 2
    )


def test_an_altered_bundle_is_refused_in_both_tiers(megaaot, regression, keys, tmp_path):
    megaaot("build", regression, "--sign", "ours", "--shared", "shared")
    for path in [megaaot.cache / "data.mdb", *tmp_path.glob("shared/v1/*/*.mdb")]:
        path.write_bytes(path.read_bytes().replace(b"dim classes 10", b"dim classes 11"))
    trusting = {TRUSTED: "ours.pub"}
    local = megaaot("fetch", "regression.lock", env=trusting, code=4)
    assert "changed since it was signed" in local.stderr
    shutil.rmtree(megaaot.cache)
    megaaot("fetch", "regression.lock", "--shared", "shared", env=trusting, code=4)


def test_a_signature_travels_without_the_key(megaaot, regression, keys, tmp_path):
    megaaot("build", regression, "--sign", "ours", env={"MALLOC_PERTURB_": 17})
    again = ("--cache", "again", "--shared", "direct")
    megaaot("build", regression, "--sign", "ours", *again, env={"MALLOC_PERTURB_": 90})
    (tmp_path / "ours").unlink()
    megaaot("cache", "push", "--shared", "first", env={"MALLOC_PERTURB_": 165})
    megaaot("fetch", "regression.lock", "--cache", "node", "--shared", "first")
    megaaot("cache", "push", "--cache", "node", "--shared", "second")
    files = [sealed_files(tmp_path / name) for name in ("direct", "first", "second")]
    assert len(files[0]) == 2 and files[0] == files[1] == files[2]
    trusting = {TRUSTED: "ours.pub"}
    megaaot("fetch", "regression.lock", "--cache", "last", "--shared", "second", env=trusting)
    megaaot("fetch", "regression.lock", "--cache", "last", env=trusting)


@pytest.mark.parametrize("signing", [(), ("--sign", "other")])
def test_build_never_signs_what_it_found(megaaot, regression, keys, signing):
    megaaot.env["MEGAAOT_SHARED"] = "shared"
    megaaot("build", regression, *signing)
    signed = megaaot.json("build", regression, "--sign", "ours")
    assert (signed["compiled"], statuses(signed)) == (2, ["built", "built"])
    assert signers(megaaot, env={TRUSTED: "ours.pub"}) == [keys["ours"]] * 4
    # Its own compiles it does reuse.
    more = megaaot.json("build", regression, "--sign", "ours", "--set", "batch=256,512")
    assert (more["compiled"], statuses(more)) == (0, ["cached", "built"])


@pytest.fixture
def small(tmp_path):
    path = tmp_path / "z.yaml"
    path.write_text('name: z\nbuffers: {output: {y: "f32[4]"}}\ngraphs: {step: [{zero: y}]}\n')
    return path


@pytest.mark.parametrize(
    "words", [("build", "z.yaml"), ("cache", "push"), ("cache", "push", "z.lock")], ids=" ".join
)
def test_a_rotation_is_not_undone_without_a_key(megaaot, small, keys, tmp_path, words):
    megaaot.env["MEGAAOT_SHARED"] = "shared"
    megaaot("build", small, "--sign", "other")
    megaaot("build", small, "--sign", "ours", "--cache", "ci")
    rotated = sealed_files(tmp_path / "shared")
    error = megaaot(*words, env={TRUSTED: "other.pub"}, code=4).stderr
    assert keys["ours"] in error and f"add that key to {TRUSTED}" in error
    megaaot("cache", "verify", "--repair", env={TRUSTED: "other.pub"}, code=4)
    megaaot(*words)
    assert sealed_files(tmp_path / "shared") == rotated
    # A node that has moved on replaces its own copy with the one that it trusts.
    for status in ("fetched", "cached"):
        assert statuses(megaaot.json("fetch", "z.lock", env={TRUSTED: "ours.pub"})) == [status]


@pytest.mark.parametrize("shared", [None, "shared"])
def test_an_unsigned_build_leaves_a_signed_local_entry(megaaot, regression, keys, shared):
    megaaot("build", regression, "--sign", "ours")
    env = {TRUSTED: "other.pub", "MEGAAOT_SHARED": shared}
    result = megaaot("build", regression, env=env, code=0 if shared else 4)
    assert f"is signed by {keys['ours']}, and an unsigned bundle never" in result.stderr
    assert signers(megaaot) == [keys["ours"]] * 2
    # The compiled kernels have kept their signatures too.
    assert megaaot.json("build", regression, "--sign", "ours", "--set", "batch=8")["compiled"] == 0


def test_an_unsigned_build_replaces_a_damaged_signed_entry(megaaot, small, keys, tmp_path):
    megaaot.env["MEGAAOT_SHARED"] = "shared"
    megaaot("build", small, "--sign", "ours")
    for path in [megaaot.cache / "data.mdb", *tmp_path.glob("shared/v1/*/*.mdb")]:
        path.write_bytes(path.read_bytes().replace(b"sm_", b"SM_"))
    megaaot("build", small)
    assert signers(megaaot) == [None] * 2
    megaaot("cache", "verify")


@pytest.mark.parametrize("trusted", [None, "other.pub", "other.pub:ours.pub"])
@pytest.mark.parametrize("roots", ["shared", "first:shared"])
def test_push_with_a_key_signs_anew(megaaot, small, keys, trusted, roots):
    megaaot("build", small, "--sign", "other", "--shared", "shared")
    push = ("cache", "push", "--sign", "ours", "--shared", roots)
    assert statuses(megaaot.json(*push, env={TRUSTED: trusted})) == ["pushed"]
    expected = ["ours", "ours"] + ["other"] * roots.count(":")
    assert signers(megaaot, "--shared", roots) == [keys[name] for name in expected]
    assert statuses(megaaot.json(*push, env={TRUSTED: trusted})) == ["present"]
    megaaot("fetch", "z.lock", "--cache", "node", "--shared", roots, env={TRUSTED: "ours.pub"})
