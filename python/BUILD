filegroup(
    name = "python",
    srcs = glob(["megaaot/**/*.py"]) + ["megaaot/py.typed"],
    visibility = ["//tests:__subpackages__"],
)
