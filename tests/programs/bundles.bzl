"""Runs `megaaot build` as part of the build, for tests to load from."""

def _built_bundles(ctx):
    out = ctx.actions.declare_directory(ctx.label.name)
    builds = []
    for file in [file for file in ctx.files.srcs if file.extension == "yaml"]:
        for lock, values in (ctx.attr.locks or {file.basename.removesuffix(".yaml"): ""}).items():
            builds += [lock, " ".join([file.path] + [v if v.startswith("--") else "--set=" + v for v in values.split(" ") if v])]
    ctx.actions.run_shell(
        inputs = ctx.files.srcs,
        tools = [ctx.executable._megaaot],
        outputs = [out],
        arguments = [ctx.executable._megaaot.path, out.path] + builds,
        env = {"MEGAAOT_TOOLKIT": ctx.attr.toolkit},
        command = """
            set -e
            megaaot=$1 out=$2; shift 2
            cache=$(mktemp -d)
            trap 'rm -rf "$cache"' EXIT
            while [ $# -gt 0 ]; do
                "$megaaot" build $2 --cache "$cache" --shared "$out/shared" \
                    --lock "$out/$1.lock" >/dev/null
                shift 2
            done
        """,
        mnemonic = "MegaaotBuild",
    )
    return [DefaultInfo(files = depset([out]), runfiles = ctx.runfiles([out]))]

built_bundles = rule(_built_bundles, attrs = {
    "locks": attr.string_dict(doc = "For one manifest: each lock file's name, and its options and NAME=VALUE words."),
    "srcs": attr.label_list(allow_files = True),
    "toolkit": attr.string(),
    "_megaaot": attr.label(default = "//tools/command:megaaot", executable = True, cfg = "target"),
})
