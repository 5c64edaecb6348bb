#include "aot/compile/host_headers.h"

#include <stdbool.h>
#include <string.h>

// Whether `name` is STEM.h or cSTEM.
static bool is_spelling_of(const char *name, const char *stem) {
    const size_t length = strlen(stem);
    if (strcmp(stem, "cub") == 0) return strcmp(name, "cub/cub.cuh") == 0;
    return (strncmp(name, stem, length) == 0 && strcmp(name + length, ".h") == 0) ||
           (name[0] == 'c' && strcmp(name + 1, stem) == 0);
}

const EmbeddedFile *host_header_stand_in(const char *name) {
    for (const EmbeddedFile *file = stand_in_files; file->name; file++)
        if (is_spelling_of(name, file->name)) return file;
    return NULL;
}

// NVRTC refuses even to declare a host function. cuda.h marks each of its own with CUDAAPI, so that
// can make them device functions which nothing defines.
Status host_header_adapt(Pool *pool, const char *name, const char **text) {
    const char *line = strcmp(name, "cuda.h") == 0 ? strstr(*text, "#define CUDAAPI\n") : NULL;
    if (!line) return STATUS_OK;
    const char *end = strchr(line, '\n');
    NEED(*text = pool_format(pool, "%.*s __device__%s", (int)(end - *text), *text, end));
    return STATUS_OK;
}
