"""The two kinds of test: GoogleTest over the C code, and pytest over whole programs."""

load("@deps//:prefix.bzl", "PREFIX")

_ENV = {"MEGAAOT_TOOLKIT": PREFIX}

def c_test(name, deps = [], data = [], srcs = None, linkopts = [], **kwargs):
    """A GoogleTest program from NAME.cc, which can use tests/support/support.h."""
    native.cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        data = data,
        env = _ENV,
        # Before the compiler's static libsupc++. Its `new` would call the malloc that
        # tests/fake/allocations wraps, and so a test's own allocations would be counted and failed.
        linkopts = ["-lstdc++"] + linkopts,
        deps = deps + ["//tests/support", "@deps//:gtest"],
        **kwargs
    )

# Where ./dev installs what tests/triton_builds/requirements.txt lists.
TRITON_ENV = {"TRITON_PYTHON": PREFIX + ".triton/bin/python"}

# And what tests/python/newest.txt lists.
NEWEST_ENV = {"TEST_PYTHON": PREFIX + ".newest/bin/python"}

# And tests/python/newest_torch.txt.
NEWEST_TORCH_ENV = {"TEST_PYTHON": PREFIX + ".torch/bin/python"}

# And tests/python/oldest.yml and newest_python.yml.
OLDEST_ENV = {"TEST_PYTHON": PREFIX + ".oldest/bin/python"}
NEWEST_PYTHON_ENV = {"TEST_PYTHON": PREFIX + ".python/bin/python"}

def python_test(name, data = [], env = {}, file = None, **kwargs):
    """A pytest run of `file`, by default NAME.py. It can use the fixtures of tests/conftest.py."""
    file = file or name + ".py"
    native.sh_test(
        name = name,
        srcs = ["//tests/support:pytest.sh"],
        args = ["$(location %s)" % file],
        data = data + [
            file,
            "//examples/regression:manifest",
            "//tests:conftest.py",
            "//tools/command:megaaot",
        ],
        env = _ENV | env,
        **kwargs
    )
