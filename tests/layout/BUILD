load("//tests:rules.bzl", "python_test")

# `./dev lint` runs cycles.sh on the whole tree. This tests the checker itself.
python_test(
    name = "cycles_test",
    data = ["cycles.py"],
)
