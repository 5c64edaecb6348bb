"""Ways in which a stale or a different bundle could pass for the one that was meant."""

import json

import pytest

MANIFEST = """name: probe
config: {{text: {text}}}
kernels: {{k: {{source: k.cu, options: {options}}}}}
buffers: {{output: {{out: "i32[1]"}}}}
graphs: {{step: [{{launch: k(out out), grid: 1, block: 1}}]}}
"""
KERNEL = 'extern "C" __global__ void k(int *out) { *out = VALUE; }\n'


def write(megaaot, head, options=(), text='"x"'):
    manifest = MANIFEST.format(options=json.dumps(list(options)), text=text)
    (megaaot.directory / "m.yaml").write_text(manifest)
    (megaaot.directory / "k.cu").write_text(f"{head}\n{KERNEL}")


def test_a_published_bundle_stays_whatever_another_lock_file_says(megaaot):
    write(megaaot, "#define VALUE __TIME__[7] + __TIME__[6] * 256 + __TIME__[4] * 65536")

    def digest(name, *options):
        built = megaaot.json("build", "m.yaml", f"--cache={name}", f"--lock={name}.lock", *options)
        return built["bundles"][0]["digest"]

    mine, attempt = digest("mine"), 0
    while (published := digest(f"ci{attempt}", f"--shared=s{attempt}")) == mine:
        attempt += 1
    assert digest("mine", f"--shared=s{attempt}") == published
    megaaot("fetch", f"ci{attempt}.lock", "--cache=node", f"--shared=s{attempt}")


def test_signing_leaves_a_later_shared_directory_alone(megaaot):
    write(megaaot, "#define VALUE 1")
    for name in ("team", "mine"):
        megaaot("keygen", f"{name}.key")
    megaaot("build", "m.yaml", "--cache=a", "--sign=team.key", "--shared=team")
    megaaot("build", "m.yaml", "--cache=b", "--sign=mine.key", "--shared=mine", "--shared=team")
    for name in ("team", "mine"):
        trust = {"MEGAAOT_TRUSTED_KEYS": f"{name}.key.pub"}
        megaaot("fetch", "probe.lock", f"--cache=for-{name}", f"--shared={name}", env=trust)


def test_an_option_cannot_point_an_include_outside_the_revision(megaaot):
    for name in ("default.h", "outside.h"):
        (megaaot.directory / name).write_text("#define VALUE 1\n")
    option = f'-DH="{megaaot.directory}/outside.h"'
    write(megaaot, '#ifndef H\n#define H "default.h"\n#endif\n#include H', [option])
    assert "outside the revision" in megaaot("build", "m.yaml", code=2).stderr


def test_asking_for_a_header_through_a_macro_is_refused_and_not_answered_wrongly(megaaot):
    (megaaot.directory / "tuned.h").write_text("#define VALUE 1\n")
    head = '#define NAME "tuned.h"\n#if __has_include(NAME)\n#include "tuned.h"\n'
    write(megaaot, head + "#else\n#define VALUE 2\n#endif")
    assert "needs_a_plain_header_name" in megaaot("build", "m.yaml", code=1).stderr


def test_a_linked_header_looks_beside_the_link_that_was_included(megaaot):
    (megaaot.directory / "real.h").write_text('#include "config.h"\n')
    for name, config in (("a", "#error the wrong one"), ("b", "#define VALUE 2")):
        (megaaot.directory / name).mkdir()
        (megaaot.directory / name / "link.h").symlink_to("../real.h")
        (megaaot.directory / name / "config.h").write_text(f"{config}\n")
    write(megaaot, '#if 0\n#include "a/link.h"\n#else\n#include "b/link.h"\n#endif')
    assert megaaot.json("build", "m.yaml")["compiled"] == 1


def test_an_edited_default_is_refused(megaaot):
    write(megaaot, "#define VALUE 1")
    megaaot("build", "m.yaml")
    lock = megaaot.directory / "probe.lock"
    lock.write_text(lock.read_text().replace('"x"', '"y"', 1))
    assert "the default of 'text' is not" in megaaot("fetch", lock, code=2).stderr


def test_any_string_survives_the_lock_file(megaaot):
    text = "a\u0085b \u2028 \ufeff\uffff\u00e9"
    write(megaaot, "#define VALUE 1", text=json.dumps(text))
    megaaot("build", "m.yaml")
    assert megaaot.json("fetch", "probe.lock")["bundles"][0]["config"] == {"text": text}


@pytest.mark.parametrize("command", ["list", "stats", "verify", "gc"])
def test_a_shared_directory_that_is_not_there_does_not_look_healthy(megaaot, command):
    assert (
        "check the path and the mount" in megaaot("cache", command, "--shared=typo", code=5).stderr
    )
