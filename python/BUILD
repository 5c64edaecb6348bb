filegroup(
    name = "python",
    srcs = glob(["megaaot/**/*.py"]) + [
        "megaaot/py.typed",
        ":megaaot/libexec/megaaot_dicts.so",
    ],
    visibility = ["//tests:__subpackages__"],
)

# Python can't open a library that needs a sanitizer's.
cc_binary(
    name = "megaaot/libexec/megaaot_dicts.so",
    srcs = ["native/dicts.c"],
    copts = ["-fno-sanitize=all"],
    linkopts = ["-nostdlib"],
    linkshared = True,
)
