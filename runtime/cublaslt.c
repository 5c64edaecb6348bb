#include "runtime/cublaslt.h"

#include <dlfcn.h>

#define SYMBOL(function) LIBRARY_SYMBOL(CublasLt, function)

static Status find_library(uint32_t driver_version, void **handle) {
    static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12"};
    const size_t first = driver_version < 13000;
    for (size_t i = first; i < LENGTH(names); i++)
        if ((*handle = dlopen(names[i], RTLD_LAZY | RTLD_NOLOAD))) return STATUS_OK;
    for (size_t i = first; i < LENGTH(names); i++)
        if (library_open(names[i], handle) == STATUS_OK) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "its matmuls need %s%s, which isn't here (%s); install cuBLAS, or add its "
                   "directory to LD_LIBRARY_PATH",
                   names[first], first ? "" : " or .12", failure_message());
}

Status cublaslt_open(CublasLt *lt, uint32_t driver_version) {
    static const LibrarySymbol symbols[] = {CUBLASLT_FUNCTIONS(SYMBOL)};
    void *handle;
    TRY(find_library(driver_version, &handle));
    return library_bind(handle, "cuBLASLt", symbols, LENGTH(symbols), lt);
}

Status cublaslt_status(const CublasLt *lt, int result, const char *function) {
    if (result == LT_SUCCESS) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT, "%s failed with %s; CUBLASLT_LOG_LEVEL=1 makes it say why",
                   function, lt->cublasLtGetStatusName(result));
}
