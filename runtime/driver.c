#include "runtime/driver.h"

#define SYMBOL(function) LIBRARY_SYMBOL(Driver, function)

static Status bind(Driver *driver, const LibrarySymbol *symbols, size_t count) {
    void *handle;
    if (library_open(DRIVER_LIBRARY, &handle))
        return FAILURE(STATUS_ENVIRONMENT,
                       "there is no NVIDIA driver here (%s); run this on a machine with a GPU, "
                       "and give a container access to it",
                       failure_message());
    const Status status = library_bind(handle, "the NVIDIA driver", symbols, count, driver);
    if (status) failure_append("; upgrade it to release 550 or later");
    return status;
}

Status driver_open(Driver *driver) {
    static const LibrarySymbol symbols[] = {DRIVER_FUNCTIONS(SYMBOL)};
    return bind(driver, symbols, LENGTH(symbols));
}

Status driver_open_recording(Driver *driver) {
    static const LibrarySymbol symbols[] = {DRIVER_RECORDING_FUNCTIONS(SYMBOL)};
    return bind(driver, symbols, LENGTH(symbols));
}

static const char *cure(CUresult result) {
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY: return "; free some GPU memory, or use a smaller shape";
    case CUDA_ERROR_NO_DEVICE:
        return "; run this on a machine with a GPU, and check CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
        return "; build for this GPU with --arch, and unset CUDA_FORCE_PTX_JIT";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
        return "; a kernel made a bad access, which compute-sanitizer can find";
    default: return "";
    }
}

void driver_explain(const Driver *driver, CUresult result, const char *function) {
    const char *name = NULL, *text = NULL;
    driver->cuGetErrorName(result, &name);
    driver->cuGetErrorString(result, &text);
    failure_set(0, "%s failed with %s (%s)%s", function, name ? name : "an unknown error",
                text ? text : "no description", cure(result));
}
