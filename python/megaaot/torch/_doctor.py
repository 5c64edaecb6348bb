"""What `megaaot doctor` says of PyTorch: its release, its allocator and its CUPTI, and whether a
step could be recorded with them. It makes the checks that a first miss would, and no GPU work."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from megaaot._errors import Error
from megaaot.torch._compat import graphs, release
from megaaot.torch._engine.watching import check_can_record
from megaaot.torch._key.tracing.stack import check_python


class Finding(NamedTuple):
    verdict: str  # "ok", "absent" or "warning"
    detail: str
    mend: str = ""


def _describe() -> str:
    parts = [f"{torch.__version__} under Python {sys.version.split()[0]} ({sys.executable})"]
    if release.number() > release.NEWEST:
        parts.append("which is later than any that was tested")
    settings = " ".join(f"{name}={value}" for name, value in graphs.allocator_settings().items())
    parts.append(f"allocator: {settings or 'default settings'}")
    cupti = re.search(r"/.*libcupti.*", Path("/proc/self/maps").read_text())
    parts.append(f"CUPTI: {cupti[0] if cupti else 'none'}")
    return ", ".join(parts)


def examine() -> Finding:
    found = _describe()
    try:
        release.check()
        check_python()
        if not torch.version.cuda:
            return Finding("absent", f"{found}. It isn't built for CUDA", "install one that is")
        check_can_record()
    except Error as error:
        cause, _, cure = str(error).removeprefix("cannot record: ").partition("; ")
        # A machine with no GPU isn't meant to record, so that is no fault of its setup.
        is_absent = not graphs.allocator_fault() and "no NVIDIA driver" in cause
        verdict = "absent" if is_absent else "warning"
        return Finding(verdict, f"{found}. It can't record: {cause}", cure or "reinstall megaaot")
    if not torch.cuda.is_available():
        mend = "see the driver's check, and that the driver is new enough for PyTorch's CUDA"
        return Finding("absent", f"{found}. It sees no GPU", mend)
    return Finding("ok", f"{found}. It can record")
