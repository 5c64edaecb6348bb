"""The usual target of a source folder."""

def folder_library(srcs = [], **attributes):
    """A cc_library of all the folder's C files and of `srcs`, which is named after the folder."""
    native.cc_library(
        name = native.package_name().split("/")[-1],
        srcs = native.glob(["*.c"]) + srcs,
        hdrs = native.glob(["*.h"]),
        **attributes
    )
