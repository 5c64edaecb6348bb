# The plumbing that every other folder uses: failures, memory, text, files, YAML and JSON, settings
# and events. It knows nothing of CUDA, bundles or caches.
#
# - A function that can fail returns a Status and leaves a message (status.h). Nothing here prints,
#   exits or aborts.
# - Memory comes from a Pool that is freed whole (pool.h), so a failure has nothing to undo.
# - Nothing depends on the process's locale, and nothing but glibc is needed at run time.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    linkopts = [
        "-ldl",
        "-lm",
        "-pthread",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        "@deps//:icu_headers",
        "@deps//:nvtx",
        "@deps//:xxhash",
        "@deps//:yaml",
    ],
)
