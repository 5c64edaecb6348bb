#!/bin/bash
# ./dev package DIR: the command, the libraries, their headers and the Python package.
set -euo pipefail
out=$1
libraries=(loader/libmegaaot.so loader/libmegaaot.a aot/record/libmegaaot_aot.so)
bazel build --noshow_progress --show_result=0 //:megaaot //loader:libmegaaot.{so,a} \
    //aot/record:libmegaaot_aot.so
install -D -t "$out/bin" bazel-bin/tools/command/megaaot
install -D -m 644 -t "$out/lib" "${libraries[@]/#/bazel-bin/}"
install -D -m 644 -t "$out/include" loader/include/megaaot.h aot/record/include/megaaot_aot.h
rm -rf "$out/python/megaaot"
find python/megaaot \( -name '*.py' -o -name py.typed \) -exec install -D -m 644 {} "$out/{}" \;
echo "Put $out/bin on PATH and $out/python on PYTHONPATH."
