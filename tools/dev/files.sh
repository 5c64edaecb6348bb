# shellcheck shell=bash
# The project's files of each kind, for lint.sh and format.sh. It needs no git checkout.
find_files() {
    find . \( -path './.*' -o -path './bazel-*' -o -path ./third_party \) -prune -o -type f \( "$@" \) -print
}
c_files() { find_files -name '*.c' -o -name '*.h' -o -name '*.cc'; }
bazel_files() { find_files -name BUILD -o -name WORKSPACE -o -name '*.bzl'; }
shell_files() { find_files -name '*.sh' && echo dev && echo .ci/run; }
python_source() { find_files -name '*.py' -not -path './tests/*'; }
