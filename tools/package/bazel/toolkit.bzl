"""megaaot_toolkit: NVRTC, its headers and ptxas, as files that Bazel tracks and sends to executors."""

ToolkitInfo = provider(
    "A CUDA toolkit.",
    fields = {"files": "All that a build reads of it.", "root": "Its directory."},
)

def _toolkit_files(ctx):
    if not [file for file in ctx.files.srcs if file.basename.startswith("libnvrtc.so.")]:
        fail("this toolkit has no libnvrtc.so.13 or .12; add NVIDIA's package of NVRTC")
    return [ToolkitInfo(files = depset(ctx.files.srcs), root = ctx.label.workspace_root)]

toolkit_files = rule(_toolkit_files, attrs = {"srcs": attr.label_list(allow_files = True)})

_BUILD = """
load({rules}, "toolkit_files")

toolkit_files(
    name = {name},
    srcs = glob(
        [
            "**/bin/ptxas",
            "**/include/**",
            "**/lib/libnvrtc-builtins.so.*",
            "**/lib/libnvrtc.so.*",
        ],
        allow_empty = True,
    ),
    visibility = ["//visibility:public"],
)
"""

def _find_nvrtc(root):
    for release in ("13", "12"):
        for folder in ("targets/x86_64-linux/lib", "lib64", "lib"):
            library = root.get_child(folder, "libnvrtc.so." + release)
            if library.exists:
                return library
    fail("%s has no libnvrtc.so.13 or .12; name a CUDA toolkit or a conda prefix" % root)

def _link_installed(ctx):
    root = ctx.workspace_root.get_child(ctx.attr.path)
    library = _find_nvrtc(root)
    folder = library.realpath.dirname
    ctx.symlink(library, "lib/" + library.basename)
    for file in folder.readdir():
        # The name that NVRTC opens is libnvrtc-builtins.so.MAJOR.MINOR.
        if file.basename.startswith("libnvrtc-builtins.so.") and file.basename.count(".") == 3:
            ctx.symlink(file, "lib/" + file.basename)
    for name, path in {
        "bin/ptxas": root.get_child("bin/ptxas"),
        "include": folder.dirname.get_child("include"),
    }.items():
        if path.exists:
            ctx.symlink(path, name)

def _toolkit(ctx):
    if bool(ctx.attr.path) == bool(ctx.attr.wheels):
        fail("give megaaot_toolkit either path or wheels")
    if ctx.attr.path:
        _link_installed(ctx)
    for url, sha256 in ctx.attr.wheels.items():
        ctx.download_and_extract(url, sha256 = sha256, type = "zip")

    # A module's repository has a longer name, which ends in the one that it was given.
    name = ctx.name.replace("+", "~").rpartition("~")[2]
    ctx.file("BUILD", _BUILD.format(name = repr(name), rules = repr(str(Label("//:toolkit.bzl")))))

megaaot_toolkit = repository_rule(_toolkit, attrs = {
    "path": attr.string(doc = "An installed CUDA toolkit or conda prefix."),
    "wheels": attr.string_dict(doc = "NVIDIA's wheels: each URL, and its SHA-256."),
})
