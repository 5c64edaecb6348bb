load("//tests:rules.bzl", "TRITON_ENV", "python_test")

[
    python_test(
        name = name,
        data = [
            "conftest.py",
            "requirements.txt",
            "//tests/programs:foreign",
        ],
        env = TRITON_ENV,
    )
    for name in [
        "files_test",
        "parameters_test",
        "revision_test",
    ]
]
