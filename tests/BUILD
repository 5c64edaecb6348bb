exports_files([
    ".clang-tidy",
    "conftest.py",
])
