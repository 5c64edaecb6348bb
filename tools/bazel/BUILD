cc_binary(
    name = "cubin",
    srcs = ["cubin.c"],
    visibility = ["//python:__pkg__"],
    deps = ["@deps//:nvrtc"],
)
