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

# Its cases fork, which the sanitizers allow only in a process that has no other thread, and the fake
# driver's may outlast a case. So there is a shard for each.
c_test(
    name = "watchdog_test",
    shard_count = 3,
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
