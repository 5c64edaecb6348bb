"""The pruner understands the cubins of the newest PyTorch and Triton, for Hopper and Blackwell.

It runs in the environment that has those. The cuobjdump that Triton brings reads the results.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

PRUNE = Path("tests/record/prune_file").absolute()
PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]
TOOLS = PACKAGES / "triton/backends/nvidia/bin"
SAMPLES, PRUNED_MIN = 100, 95


def dump(*words, **options):
    words = [TOOLS / "cuobjdump", *words]
    return subprocess.run(words, text=True, capture_output=True, check=True, **options).stdout


def kernels_of(cubin):
    return re.findall(r"STT_FUNC +\w+ +STO_ENTRY +(\S+)", dump("--dump-elf-symbols", cubin))


def description(cubin, kernel):
    """Its instructions, with their encodings, and the registers and memory that it takes."""
    code = dump("--dump-sass", "--function", kernel, cubin)
    usage = re.search(rf"{re.escape(kernel)}:\n(.*)", dump("--dump-resource-usage", cubin))
    return re.findall(r"/\* 0x\w+ \*/", code), usage[1]


def why_not_pruned(cubin, kernel):
    """If it is pruned, this checks that the kernel is unchanged and that no other is left."""
    pruned = cubin.with_suffix(".pruned")
    done = subprocess.run([PRUNE, cubin, kernel, pruned], text=True, capture_output=True)
    if done.returncode:
        assert done.returncode == 1, done.stderr
        return f"{cubin.name}: {done.stdout}"
    assert kernels_of(pruned) == [kernel]
    instructions, usage = description(cubin, kernel)
    assert instructions and description(pruned, kernel) == (instructions, usage)
    return None


def test_nearly_all_of_pytorchs_cubins_are_pruned(tmp_path):
    library = PACKAGES / "torch/lib/libtorch_cuda.so"
    names = re.findall(r"\S+\.sm_(?:90|1\d\d)[af]?\.cubin", dump("--list-elf", library))
    # Every so many of them, and some more, since a third or so have under two kernels.
    chosen = names[:: len(names) // (2 * SAMPLES)]
    dump("--extract-elf", ",".join(chosen), library, cwd=tmp_path)
    found = [(cubin, kernels_of(cubin)) for cubin in sorted(tmp_path.iterdir())]
    several = [(cubin, kernels) for cubin, kernels in found if len(kernels) > 1]
    samples = [several[len(several) * place // SAMPLES] for place in range(SAMPLES)]
    assert len({cubin for cubin, _ in samples}) == SAMPLES
    assert {"90", "100", "120"} <= {re.search(r"sm_(\d+)", one.name)[1] for one, _ in samples}
    outcomes = [why_not_pruned(cubin, kernels[len(kernels) // 2]) for cubin, kernels in samples]
    print(f"{outcomes.count(None)} of {SAMPLES} were pruned")
    assert outcomes.count(None) >= PRUNED_MIN, "".join(filter(None, outcomes))


PTX = """
.version 9.0
.target sm_{target}
.address_size 64
.extern .func (.param .b32 count) vprintf(.param .b64 text, .param .b64 values);
"""
# Its call gives the module a call graph.
KERNEL = """
.visible .entry {name}(.param .u64 text) {{
    .reg .b64 %text;
    .param .b64 format;
    .param .b64 values;
    .param .b32 count;
    ld.param.u64 %text, [text];
    st.param.b64 [format], %text;
    st.param.b64 [values], {number};
    call.uni (count), vprintf, (format, values);
    griddepcontrol.launch_dependents;
    ret;
}}
"""


@pytest.mark.parametrize("target", ["90a", "100a", "103a", "120a"])
def test_what_tritons_assembler_makes_is_pruned(tmp_path, target):
    names = ["first", "kept", "last"]
    kernels = (KERNEL.format(name=name, number=number) for number, name in enumerate(names))
    source, cubin = tmp_path / "module.ptx", tmp_path / "module.cubin"
    source.write_text(PTX.format(target=target) + "".join(kernels))
    words = [TOOLS / "ptxas-blackwell", f"-arch=sm_{target}", "-lineinfo", source, "-o", cubin]
    subprocess.run(words, check=True)
    assert sorted(kernels_of(cubin)) == names
    assert why_not_pruned(cubin, "kept") is None
