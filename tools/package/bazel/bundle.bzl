"""megaaot_bundle: builds a manifest's bundles in actions that Bazel can cache and run elsewhere."""

load(":toolkit.bzl", "ToolkitInfo")

MegaaotBundleInfo = provider(
    "The outputs of a megaaot_bundle.",
    fields = {
        "lock": "The lock file.",
        "shared": "A directory that is a shared cache, and holds the lock file's bundles.",
    },
)

def _sources(ctx):
    return [ctx.file.manifest] + ctx.files.srcs

def _options(ctx):
    options = ["--arch=" + ",".join(ctx.attr.arch)] if ctx.attr.arch else []
    for name, values in sorted(ctx.attr.values.items()):
        options.append("--set=%s=%s" % (name, ",".join(values)))
    return options

def _build(ctx, listing, shared, lock = None, parts = [], options = []):
    toolkit = ctx.attr.toolkit[ToolkitInfo]
    arguments = ctx.actions.args()
    arguments.add_all([listing, ctx.executable._megaaot, toolkit.root, shared.path, lock or "-"])
    arguments.add_all([len(parts)] + parts, expand_directories = False)
    arguments.add_all([ctx.file.manifest.short_path] + _options(ctx) + options)
    ctx.actions.run(
        executable = ctx.executable._build,
        arguments = [arguments],
        inputs = depset([listing] + _sources(ctx) + parts, transitive = [toolkit.files]),
        tools = [ctx.executable._megaaot],
        outputs = [shared] + ([lock] if lock else []),
        env = {"PATH": "/usr/bin:/bin"},
        mnemonic = "MegaaotBuild",
        progress_message = "Building the bundles of %{label} " + " ".join(options),
    )

def _path_and_place(file, expander):
    if not file.is_directory:
        return [file.path, file.short_path]
    return [
        word
        for inner in expander.expand(file)
        for word in (inner.path, file.short_path + "/" + inner.tree_relative_path)
    ]

def _bundle(ctx):
    if ctx.attr.shards < 1:
        fail("shards must be 1 or more")
    for file in ctx.files.srcs:
        if file.extension == "py":
            fail("%s needs a Python with Triton, which Bazel can't track; " % file.short_path +
                 "build this manifest with `megaaot build`")
    listing = ctx.actions.declare_file(ctx.label.name + ".sources")
    lines = ctx.actions.args().set_param_file_format("multiline")
    ctx.actions.write(listing, lines.add_all(_sources(ctx), map_each = _path_and_place))
    parts = []
    for shard in range(ctx.attr.shards if ctx.attr.shards > 1 else 0):
        parts.append(ctx.actions.declare_directory("%s.shard%d" % (ctx.label.name, shard)))
        _build(ctx, listing, parts[-1], options = ["--shard=%d/%d" % (shard, ctx.attr.shards)])
    lock = ctx.actions.declare_file(ctx.label.name + ".lock")
    shared = ctx.actions.declare_directory(ctx.label.name + ".shared")
    _build(ctx, listing, shared, lock, parts)
    return [
        DefaultInfo(files = depset([lock, shared]), runfiles = ctx.runfiles([lock, shared])),
        MegaaotBundleInfo(lock = lock, shared = shared),
    ]

def _tool(name):
    return attr.label(default = Label("//:" + name), allow_single_file = True, executable = True, cfg = "exec")

_bundle_rule = rule(_bundle, attrs = {
    "arch": attr.string_list(),
    "manifest": attr.label(allow_single_file = True, mandatory = True),
    "shards": attr.int(default = 1),
    "srcs": attr.label_list(allow_files = True),
    "toolkit": attr.label(providers = [ToolkitInfo], mandatory = True),
    "values": attr.string_list_dict(),
    "_build": _tool("build.sh"),
    "_megaaot": _tool("megaaot"),
})

def _publish(ctx):
    bundle = ctx.attr.bundle[MegaaotBundleInfo]
    files = [ctx.file._publish, ctx.file._megaaot, bundle.lock, bundle.shared]
    words = ["'./%s'" % file.short_path.replace("'", "'\\''") for file in files]
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, '#!/bin/sh\nexec %s "$@"\n' % " ".join(words), is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles(files))]

_publish_rule = rule(_publish, executable = True, attrs = {
    "bundle": attr.label(providers = [MegaaotBundleInfo]),
    "_megaaot": _tool("megaaot"),
    "_publish": _tool("publish.sh"),
})

def _words(value):
    items = value if type(value) in ("list", "tuple", "range") else [value]
    return [str(item).lower() if type(item) == "bool" else str(item) for item in items]

def megaaot_bundle(name, manifest, toolkit, srcs = [], arch = [], values = {}, shards = 1, **kwargs):
    """Builds NAME.lock and the shared cache NAME.shared. `bazel run NAME.publish` publishes them.

    Args:
      name: The target's name.
      manifest: The manifest.
      toolkit: A repository that megaaot_toolkit made, such as "@cuda".
      srcs: Every file that the manifest reaches: sources, headers and profiles.
      arch: The targets, in place of the manifest's.
      values: For a dim or a config value, its value or a list of them, in place of the manifest's.
      shards: How many actions share the bundles.
      **kwargs: What all rules take, such as visibility and tags.
    """
    _bundle_rule(
        name = name,
        manifest = manifest,
        toolkit = toolkit,
        srcs = srcs,
        arch = arch,
        values = {key: _words(value) for key, value in values.items()},
        shards = shards,
        **kwargs
    )
    _publish_rule(name = name + ".publish", bundle = name, **kwargs)
