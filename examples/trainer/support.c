#include "examples/trainer/support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("train: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    exit(1);
}

void check_cuda(CUresult result, const char *call) {
    if (result != CUDA_SUCCESS) fail("%s failed with CUDA error %d", call, (int)result);
}

void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) fail("cannot allocate %zu bytes", bytes);
    return memory;
}

const megaaot_tensor *tensor_named(const megaaot_bundle *bundle, const char *name) {
    const megaaot_tensor *tensor;
    MEGAAOT(megaaot_find_tensor(bundle, name, &tensor));
    return tensor;
}

// CUDA has taken pageable memory's bytes by the time that an asynchronous copy returns.
void upload(megaaot_bundle *bundle, const char *name, const void *from, size_t bytes) {
    MEGAAOT(megaaot_write_tensor(bundle, name, from, bytes, NULL));
}

void download(const megaaot_bundle *bundle, const char *name, void *to, size_t bytes) {
    const megaaot_tensor *tensor = tensor_named(bundle, name);
    if (tensor->bytes != bytes) fail("'%s' has %zu bytes, not %zu", name, tensor->bytes, bytes);
    CUDA(cuMemcpyDtoH(to, (CUdeviceptr)tensor->data, bytes));
}
