"""All that a CUDA or PTX compile reads is in the revision, or is refused."""

import json

import pytest
from helpers import KERNEL, keys, small, write

CHOOSE = '#ifndef CONFIG\n#define CONFIG "default.h"\n#endif\n#include CONFIG\n'
TEXT = "#define TEXT_(x) #x\n#define TEXT(x) TEXT_(x)\n"


def manifest(folder, head, *options):
    """@ stands for the folder."""
    options = json.dumps([option.replace("@", str(folder)) for option in options])
    return small(folder, head.replace("@", str(folder)) + KERNEL, kernel=f"options: {options}")


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ('#define SITE "@/site.h"\n#define CONFIG SITE\n' + CHOOSE, []),
        (TEXT + "#define CONFIG TEXT(SITE/site.h)\n" + CHOOSE, ["-DSITE=@"]),
        (CHOOSE, ['-DCONFIG="@/site.h"']),
        (CHOOSE, ["--define-macro=CONFIG=<@/site.h>"]),
        ('#define JOIN(a, b) a##b\n#if JOIN(__has_, include)("@/site.h")\n#endif\n', []),
        ('#include <cuda/std/version>\n#if _CCCL_HAS_INCLUDE("@/site.h")\n#endif\n', []),
        ("", ["-Xptxas=--options-file=@/site.h"]),
        ("", ["--ptxas-options=-optf=.@/site.h"]),
    ],
)
@pytest.mark.parametrize("exists", [True, False])
def test_a_file_that_nvrtc_opens_by_itself_is_refused(megaaot, tmp_path, head, options, exists):
    write(tmp_path / "default.h", "")
    if exists:
        write(tmp_path / "site.h", "\n")
    error = megaaot("build", manifest(tmp_path, head, *options), code=2).stderr
    assert f"{tmp_path}/site.h, which is outside the revision" in error


def test_has_include_next_is_refused_and_not_answered_wrongly(megaaot, tmp_path):
    write(tmp_path / "new.h", "")
    head = '#if __has_include_next("new.h")\n#endif\n'
    assert "plain_header_name" in megaaot("build", manifest(tmp_path, head), code=1).stderr


def test_an_absolute_path_that_is_written_out_counts_whether_or_not_it_exists(megaaot, tmp_path):
    path = manifest(tmp_path, '#if __has_include("@/site.h")\n#include "@/site.h"\n#endif\n')
    revisions = [megaaot.json("build", path)["revision"]]
    for text in ("", "// edited"):
        write(tmp_path / "site.h", text)
        revisions.append(megaaot.json("build", path)["revision"])
    assert len(set(revisions)) == 3


def test_an_option_may_hold_a_path_that_is_not_read(megaaot, tmp_path):
    write(tmp_path / "default.h", "")
    options = ['-DLOG="@/default.h"', "--fdevice-time-trace=@/trace", "--split-compile=2"]
    megaaot("build", manifest(tmp_path, CHOOSE, *options))
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_an_option_of_ptxas_cannot_name_a_file(megaaot, tmp_path):
    ptx = (megaaot.top / "tests/programs/foreign/scale.ptx").read_text()
    text = (megaaot.top / "tests/programs/foreign/scale.yaml").read_text()
    write(tmp_path / "scale.ptx", ptx)
    option = f"-O3 {write(tmp_path / 'more.ptx', ptx)}"
    write(tmp_path / "m.yaml", text.replace("scale.ptx", f"scale.ptx\n    options: ['{option}']"))
    assert "more.ptx, which is outside the revision" in megaaot("build", "m.yaml", code=2).stderr


def test_a_variable_that_changes_nvrtcs_code_changes_the_key(megaaot, tmp_path):
    path = small(tmp_path, "__global__ void k(float *x) { while (x[1]--) *x = sinf(*x) / x[2]; }")
    usual = megaaot.json("build", path)
    other = megaaot.json("build", path, "--check", env={"NV_NVVM_VERSION": "nvvm-latest"})
    assert keys(other) != keys(usual) and other["compiled"]
