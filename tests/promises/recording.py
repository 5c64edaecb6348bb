"""Makes a recording of kernels that do nothing, with no GPU."""

import copy
import subprocess
from pathlib import Path


def record(megaaot, symbols, name="step", verifier=None, reads=None, env=None, **options):
    """Writes recorded.lock. The graph is two copies and then the kernels, as record.cc says.

    `reads` is a read list. `env` and `options` are for the run, whose result is returned.
    """
    here = megaaot.directory
    entries = [
        f".visible .entry {symbol}(.param .u64 p) {{ ret; }}\n" for symbol in sorted(set(symbols))
    ]
    (here / "k.ptx").write_text(
        ".version 8.0\n.target sm_90\n.address_size 64\n" + "".join(entries)
    )
    (here / "symbols").write_text("\n".join(symbols))
    ptxas = Path(megaaot.env["MEGAAOT_TOOLKIT"]) / "bin/ptxas"
    subprocess.run([ptxas, "-arch=sm_90", "k.ptx", "-o", "k.cubin"], cwd=here, check=True)
    recorder = copy.copy(megaaot)
    recorder.program = megaaot.top / "tests/promises/record"
    env = {
        "LD_LIBRARY_PATH": megaaot.top / "tests/fake",
        "MEGAAOT_COMMAND": verifier or megaaot.program,
    } | (env or {})
    words = ["k.cubin", "recorded.lock", name, *([reads] if reads else [])]
    with (here / "symbols").open() as listed:
        return recorder(*words, env=env, stdin=listed, **options)
