"""`bazel build --config=tidy //...`: clang-tidy on every C and C++ source, cached by file."""

def _tidy(target, ctx):
    if CcInfo not in target or target.label.workspace_name:
        return []
    context = target[CcInfo].compilation_context
    sources = getattr(ctx.rule.files, "srcs", [])
    stamps = []
    for source in sources:
        if source.extension not in ("c", "cc") or not source.is_source:
            continue
        stamp = ctx.actions.declare_file("%s.tidy/%s.ok" % (ctx.label.name, source.short_path))
        args = ctx.actions.args().add(stamp).add("--quiet").add(source).add("--")
        args.add("-std=c11" if source.extension == "c" else "-std=c++17").add("-D_GNU_SOURCE")
        args.add_all(depset(transitive = [context.defines, context.local_defines]), format_each = "-D%s")
        args.add_all(context.includes, format_each = "-I%s")
        args.add_all(context.quote_includes, before_each = "-iquote")
        args.add_all(context.system_includes, before_each = "-isystem")
        ctx.actions.run_shell(
            inputs = depset(sources + ctx.files._configs, transitive = [context.headers]),
            outputs = [stamp],
            arguments = [args],
            command = """
                stamp=$1; shift
                gcc=$(dirname "$(gcc -print-libgcc-file-name)")
                clang-tidy "$@" --sysroot="$(gcc -print-sysroot)" -isystem "$gcc/include/c++" \
                    -isystem "$gcc/include/c++/$(gcc -dumpmachine)" -idirafter "$gcc/include" \
                    >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }""",
            use_default_shell_env = True,
            mnemonic = "ClangTidy",
        )
        stamps.append(stamp)
    return [OutputGroupInfo(tidy = depset(stamps))]

tidy = aspect(_tidy, attrs = {"_configs": attr.label(default = "//:tidy_configs")})
