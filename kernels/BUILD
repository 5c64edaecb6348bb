genrule(
    name = "texts",
    srcs = glob(["*.cu"]),
    outs = ["embedded.c"],
    cmd = """(
        echo '#include "kernels/embedded.h"'
        for file in $(SRCS); do
            echo "const char embedded_$$(basename $$file .cu)[] ="
            od -An -v -to1 $$file | sed 's/ /\\\\/g; s/.*/"&"/'
            echo ';'
        done) >$@""",
)

cc_library(
    name = "kernels",
    srcs = ["embedded.c"],
    hdrs = ["embedded.h"],
    visibility = ["//aot:__subpackages__"],
)
