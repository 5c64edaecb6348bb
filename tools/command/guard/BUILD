# A library that `megaaot record --ranks` preloads into its trainer, to keep it from harming the
# real job's files. It goes into every program that the trainer starts, so it needs only libc.

cc_library(
    name = "folder",
    hdrs = ["folder.h"],
)

cc_binary(
    name = "guard.so",
    srcs = [
        "calls.c",
        "judge.c",
        "judge.h",
        "paths.c",
        "paths.h",
    ],
    # Fortified headers define the very functions that it replaces.
    copts = [
        "-U_FORTIFY_SOURCE",
        "-fno-sanitize=all",
    ],
    # This leaves out a sanitizer's library too.
    linkopts = [
        "-nodefaultlibs",
        "-ldl",
        "-lc",
        "-s",
    ],
    linkshared = True,
    deps = [":folder"],
)

# The compiler adds the build's own directory to the library's search path.
genrule(
    name = "portable_guard",
    srcs = ["guard.so"],
    outs = ["portable.so"],
    cmd = "install $< $@ && patchelf --set-rpath '' $@ && patchelf --remove-rpath $@",
)

genrule(
    name = "guard_image",
    srcs = ["portable.so"],
    outs = ["image.c"],
    cmd = """(
        echo '#include "tools/command/guard/image.h"'
        echo "const uint8_t guard_image[] = {$$(od -An -v -tu1 $< | sed 's/[0-9][0-9]*/&,/g')};"
        echo 'const size_t guard_image_bytes = sizeof guard_image;'
    ) >$@""",
)

cc_library(
    name = "guard",
    srcs = ["image.c"],
    hdrs = ["image.h"],
    visibility = ["//tools/command:__pkg__"],
    deps = [":folder"],
)
