"""A static library that shows only the public API.

Everything is merged into one object whose other symbols are made local, so a trainer can link its
own zstd, LMDB or libyaml beside it.
"""

def _sealed_archive(ctx):
    archives = [
        library.pic_static_library or library.static_library
        for linker_input in ctx.attr.library[CcInfo].linking_context.linker_inputs.to_list()
        for library in linker_input.libraries
    ]
    ctx.actions.run_shell(
        inputs = archives,
        outputs = [ctx.outputs.out],
        arguments = [ctx.outputs.out.path] + [archive.path for archive in archives],
        command = """
            set -e
            out=$1; shift
            roots=$(gcc-nm -g --defined-only "$@" 2>/dev/null | awk '$3 ~ /^megaaot_/ {print "-u", $3}')
            $(gcc -print-prog-name=ld) -r -d $roots --start-group "$@" --end-group -o "$out.o"
            $(gcc -dumpmachine)-objcopy --wildcard --keep-global-symbol='megaaot_*' "$out.o"
            gcc-ar rcsD "$out" "$out.o"
            rm "$out.o"
        """,
        use_default_shell_env = True,
        mnemonic = "SealArchive",
    )

sealed_archive = rule(_sealed_archive, attrs = {
    "library": attr.label(providers = [CcInfo]),
    "out": attr.output(),
})
