load("//tests:rules.bzl", "python_test")

python_test(
    name = "adapter_test",
    data = ["//python"],
)

python_test(
    name = "training_test",
    data = ["//python"],
)
