#include "aot/compile/source_kind.h"

#include <string.h>

const char *const source_suffixes[SOURCE_KIND_COUNT] = {".cu", ".cubin", ".fatbin", ".ptx", ".py"};

SourceKind source_kind(const char *path) {
    const char *suffix = strrchr(path, '.');
    for (SourceKind kind = 0; suffix && kind < SOURCE_KIND_COUNT; kind++)
        if (strcmp(suffix, source_suffixes[kind]) == 0) return kind;
    return SOURCE_CUDA;
}
