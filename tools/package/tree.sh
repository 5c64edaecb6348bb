# shellcheck shell=bash
# Lays out the installed tree. No file in it knows where it is, or where it was built.

# With this cache, a clone that borrows the toolchain compiles only what differs.
# shellcheck disable=SC2034
tree_build=(--noshow_progress --show_result=0 --disk_cache="$MEGAAOT_PREFIX/package-cache"
    //:megaaot //loader:libmegaaot.{so,a} //aot/record:libmegaaot_aot.so
    //python:megaaot/libexec/megaaot_{copy.fatbin,dicts.so})

# conda's linker gives everything the toolchain as its run path. Shortening it first wipes the text.
install_binary() {
    install -D "$1" "$2"
    patchelf --set-rpath '' "$2"
    patchelf --remove-rpath "$2"
}

install_library() {
    local soname
    soname=$(patchelf --print-soname "$1")
    install_binary "$1" "$2/$soname"
    ln -s "$soname" "$2/$(basename "$1")"
}

# install_template FILE VERSION DIRECTORY
install_template() {
    mkdir -p "$3"
    sed "s/@VERSION@/$2/" "tools/package/$1" >"$3/$1"
}

# install_completion TREE SHELL PATH
install_completion() {
    mkdir -p "$(dirname "$1/share/$3")"
    "$1/bin/megaaot" completion "$2" >"$1/share/$3"
}

# make_tree BAZEL_BIN NEW_DIRECTORY
make_tree() (
    umask 022
    local built=$1 tree=$2 rules=$2/share/megaaot/bazel version
    install_binary "$built/tools/command/megaaot" "$tree/bin/megaaot"
    install_library "$built/loader/libmegaaot.so" "$tree/lib"
    install_library "$built/aot/record/libmegaaot_aot.so" "$tree/lib"
    install_binary "$built/python/megaaot/libexec/megaaot_dicts.so" "$tree/libexec/megaaot_dicts.so"
    install -m 644 -t "$tree/libexec" "$built/python/megaaot/libexec/megaaot_copy.fatbin"
    install -m 644 -t "$tree/lib" "$built/loader/libmegaaot.a"
    install -D -m 644 -t "$tree/include" loader/include/megaaot.h aot/record/include/megaaot_aot.h

    install -D -m 644 -t "$tree/share/licenses/megaaot" third_party/notices/*.txt

    version=$("$tree/bin/megaaot" --version)
    version=${version#megaaot }
    install_template megaaot.pc "$version" "$tree/lib/pkgconfig"
    install_template megaaot_aot.pc "$version" "$tree/lib/pkgconfig"
    install_template megaaot-config.cmake "$version" "$tree/lib/cmake/megaaot"
    install_template megaaot-config-version.cmake "$version" "$tree/lib/cmake/megaaot"

    install_completion "$tree" bash bash-completion/completions/megaaot
    install_completion "$tree" zsh zsh/site-functions/_megaaot
    install_completion "$tree" fish fish/vendor_completions.d/megaaot.fish

    # It has a copy of the command, so that it can be archived alone.
    install -D -t "$rules" "$tree/bin/megaaot" tools/package/bazel/*.sh
    install -m 644 -t "$rules" tools/package/bazel/*.bzl
    install -D -m 644 -t "$rules/licenses" third_party/notices/*.txt
    install -m 644 tools/package/bazel/installed.BUILD "$rules/BUILD"
    echo 'workspace(name = "megaaot")' >"$rules/WORKSPACE"
    echo "module(name = \"megaaot\", version = \"$version\")" >"$rules/MODULE.bazel"
)

# install_tree TREE DIRECTORY. Files are replaced and not written to, since trainers may have them
# mapped.
install_tree() (
    umask 022
    mkdir -p "$2"
    cp -R --remove-destination "$1/." "$2"
)
