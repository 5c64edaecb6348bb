load("//tests:rules.bzl", "python_test")

python_test(
    name = "adapter_test",
    data = ["//python"],
)
