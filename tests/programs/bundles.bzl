"""Runs `megaaot build` as part of the build, for tests to load from."""

def _built_bundles(ctx):
    out = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run_shell(
        inputs = ctx.files.srcs,
        tools = [ctx.executable._megaaot],
        outputs = [out],
        arguments = [ctx.executable._megaaot.path, out.path] +
                    [file.path for file in ctx.files.srcs if file.extension == "yaml"],
        env = {"MEGAAOT_TOOLKIT": ctx.attr.toolkit},
        command = """
            set -e
            megaaot=$1 out=$2; shift 2
            cache=$(mktemp -d)
            trap 'rm -rf "$cache"' EXIT
            for manifest; do
                "$megaaot" build "$manifest" --cache "$cache" --shared "$out/shared" \
                    --lock "$out/$(basename "$manifest" .yaml).lock" >/dev/null
            done
        """,
        mnemonic = "MegaaotBuild",
    )
    return [DefaultInfo(files = depset([out]), runfiles = ctx.runfiles([out]))]

built_bundles = rule(_built_bundles, attrs = {
    "srcs": attr.label_list(allow_files = True),
    "toolkit": attr.string(),
    "_megaaot": attr.label(default = "//tools/command:megaaot", executable = True, cfg = "target"),
})
