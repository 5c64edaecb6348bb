load("//tests:rules.bzl", "c_test")

# --config=tsan runs the tests that have this tag, and no others.
c_test(
    name = "threads_test",
    srcs = [
        "cache_test.cc",
        "loader_test.cc",
        "race.h",
    ],
    tags = ["threads"],
    deps = [
        "//aot/record",
        "//tests/loader:fake_fixture",
    ],
)

# It forks, which TSan allows only in a process that has no other thread.
c_test(
    name = "watchdog_test",
    tags = ["threads"],
    deps = [
        "//tests/fake:nccl",
        "//tests/loader:fake_fixture",
    ],
)

c_test(
    name = "ending_test",
    tags = ["threads"],
    deps = [
        "//tests/fake:threads",
        "//tests/loader:fake_fixture",
    ],
)
