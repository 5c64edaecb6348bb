exports_files([
    "megaaot",
    "build.sh",
    "publish.sh",
])
