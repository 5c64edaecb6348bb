load("//tests:rules.bzl", "python_test")

python_test(name = "search_test")
