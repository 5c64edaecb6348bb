#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

Status library_open(const char *name, void **handle) {
    *handle = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    return *handle ? STATUS_OK : FAILURE(STATUS_ENVIRONMENT, "%s", dlerror());
}

Status library_bind(void *handle, const char *name, const LibrarySymbol *symbols, size_t count,
                    void *table) {
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(handle, symbols[i].name);
        if (!function)
            return FAILURE(STATUS_ENVIRONMENT, "%s is too old: it lacks %s", name, symbols[i].name);
        memcpy((char *)table + symbols[i].offset, (const void *)&function, sizeof function);
    }
    return STATUS_OK;
}
