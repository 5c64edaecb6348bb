"""What users name stays text, in paths and in the source that megaaot generates."""

import json

import pytest

KERNEL = "__global__ void k(float *x) { *x = 1; }\n"
ODD = ['a"b', "a\\", "a b", "a\nb", "$(touch made)", "%s%n", "a>b", "-rf", "a'b;", "é"]


def build(megaaot, code=0, source="k.cu", kernel=None, **more):
    manifest = {
        "name": "names",
        "kernels": {"k": {"source": source} | (kernel or {})},
        "buffers": {"output": {"x": "f32[1]"}},
        "graphs": {"step": [{"launch": "k(out x)", "grid": 1, "block": 1}]},
    }
    (megaaot.directory / "k.cu").write_text(KERNEL)
    (megaaot.directory / "m.json").write_text(json.dumps(manifest | more))
    return megaaot("build", "m.json", "--shared=shared", code=code)


@pytest.mark.parametrize("name", ["../up", "a/b", "/root", "..", ".hidden", "-x", "a b", "a" * 101])
def test_a_programs_name_cannot_choose_a_path(megaaot, name):
    assert "can't name a program" in build(megaaot, code=2, name=name).stderr
    assert not (megaaot.directory.parent / "up.lock").exists()
    assert not (megaaot.directory / "shared").exists()


def test_a_files_name_is_only_a_name(megaaot):
    for name in ODD:
        (megaaot.directory / name).mkdir()
        (megaaot.directory / name / "h.h").write_text(KERNEL)
        # The header includes its includer, so that name is written into an #include.
        (megaaot.directory / name / "back.h").write_text('#if 0\n#include "link.cu"\n#endif\n')
        source = megaaot.directory / name / f"{name}.cu"
        source.write_text('#include <h.h>\n#include "back.h"\n')
        (megaaot.directory / name / "link.cu").symlink_to(source)
        assert "1 bundle" in build(megaaot, source=f"{name}/{name}.cu", include=name).stdout, name
    assert not (megaaot.directory / "made").exists()


def test_a_value_cannot_start_a_line_of_source(megaaot):
    config = {"text": "1\n#error injected"}
    define = build(megaaot, code=2, config=config, kernel={"defines": {"X": "text"}})
    assert "a define must be one line" in define.stderr
    for text in ("1\r#error injected", "1\\", "1 //"):
        defines = {"defines": {"A": "text", "B": 2}}
        (megaaot.directory / "b.cu").write_text(f"static_assert(B == 2);\n{KERNEL}")
        build(megaaot, source="b.cu", config={"text": text}, kernel=defines)
    for text in ("k\n#error injected", "k\r#error injected"):
        entry = build(megaaot, code=None, config={"text": text}, kernel={"entry": "{text}"})
        assert entry.returncode in (1, 2)
        assert "#error directive" not in entry.stderr


@pytest.mark.parametrize(
    "more",
    [
        {"kernel": {"defines": {"A=1 -DB": 1}}},
        {"config": {"a\nconfig b": 1}},
        {"graphs": {"../step": [{"zero": "x"}]}},
        {"buffers": {"output": {"x/y": "f32[1]"}}},
    ],
)
def test_other_names_are_identifiers(megaaot, more):
    assert "can't name" in build(megaaot, code=2, **more).stderr
