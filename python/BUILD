# The Python package, and its two compiled helpers. It uses only the public C API.

filegroup(
    name = "python",
    srcs = glob(["megaaot/**/*.py"]) + [
        "megaaot/py.typed",
        ":megaaot/libexec/megaaot_copy.fatbin",
        ":megaaot/libexec/megaaot_dicts.so",
    ],
    visibility = ["//tests:__subpackages__"],
)

# Python can't open a library that needs a sanitizer's.
cc_binary(
    name = "megaaot/libexec/megaaot_dicts.so",
    srcs = [
        "native/attributes.c",
        "native/dicts.c",
    ],
    copts = ["-fno-sanitize=all"],
    linkopts = ["-nostdlib"],
    linkshared = True,
)

exports_files(
    [
        "declare.py",
        "native/copy.cu",
    ],
    visibility = ["//tests:__subpackages__"],
)

# Each serves its whole generation. There is no PTX, so no driver can compile at load.
genrule(
    name = "copy_kernel",
    srcs = ["native/copy.cu"],
    outs = ["megaaot/libexec/megaaot_copy.fatbin"],
    cmd = """
        for sm in 80 90 100 110 120; do
            $(location //tools/bazel:cubin) $< sm_$$sm >$(@D)/sm_$$sm.cubin
            images+=(--image3=kind=elf,sm=$$sm,file=$(@D)/sm_$$sm.cubin)
        done
        $(location @deps//:fatbinary) --64 --create=$@ "$${images[@]}"
    """,
    tools = [
        "//tools/bazel:cubin",
        "@deps//:fatbinary",
    ],
)
