"""compile_module.py NVRTC SOURCE OUT [PTXAS]: compiles a file for sm_90a with that library of
NVRTC's. With a PTXAS, NVRTC only makes the PTX."""

import ctypes
import subprocess
import sys
from pathlib import Path


def compile_with(library, source, form):
    """`form` is "CUBIN" or "PTX"."""
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc, program, size = ctypes.CDLL(str(library)), ctypes.c_void_p(), ctypes.c_size_t()

    def result(kind):
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"module.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_90a")):
        sys.exit(result("ProgramLog").decode())
    return result(form)


def main(library, source, out, ptxas=None):
    made = compile_with(Path(library), Path(source).read_bytes(), "PTX" if ptxas else "CUBIN")
    if ptxas:
        text = made.rstrip(b"\0").decode()
        subprocess.run([ptxas, "-arch=sm_90a", "-lineinfo", "-ias", text, "-o", out], check=True)
    else:
        Path(out).write_bytes(made)


if __name__ == "__main__":
    main(*sys.argv[1:])
