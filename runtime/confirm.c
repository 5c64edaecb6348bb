#include "runtime/confirm.h"

#include <string.h>

#include "base/digest.h"
#include "runtime/capture.h"
#include "runtime/confirm_code.h"
#include "runtime/watchdog.h"

// The words on the GPU. The stamp comes first.
enum { SHARE_AT = 8, SUM_AT = 16, WORDS_BYTES = 24 };

// A driver takes no cubin from a toolkit of a later major release. It compiles the PTX instead.
static const void *choose_code(const Device *device) {
    if (device->driver_version / 1000 < CUDA_VERSION / 1000) return confirm_ptx;
    for (const ConfirmCubin *cubin = confirm_cubins; cubin->image; cubin++)
        if (cubin->major == device->sm / 10) return cubin->image;
    return confirm_ptx;
}

Status confirm_allocate(Communicator *communicator) {
    const Driver *driver = &communicator->device.driver;
    Confirmation *self = &communicator->confirmation;
    void *pinned;
    CUmodule module;
    TRY(CUDA(driver, cuMemHostAlloc, &pinned, sizeof *self->flags, CU_MEMHOSTALLOC_DEVICEMAP));
    self->flags = memset(pinned, 0, sizeof *self->flags);
    TRY(CUDA(driver, cuMemAlloc, &self->words, WORDS_BYTES));
    TRY(CUDA(driver, cuMemsetD8Async, self->words, 0, WORDS_BYTES, communicator->stream));
    TRY(CUDA(driver, cuModuleLoadData, &module, choose_code(&communicator->device)));
    self->module = module;
    return STATUS_OK;
}

// Ranks have unrelated weights, so that no rank's offer can stand in for another's.
static uint64_t weight_of(int rank) {
    const Digest digest = digest_of((Bytes){(const uint8_t *)&rank, sizeof rank});
    uint64_t weight;
    memcpy(&weight, &digest, sizeof weight);
    return weight | 1;
}

static Status queue_kernel(const Communicator *communicator, const char *name, uint64_t weight,
                           CUstream stream) {
    const Driver *driver = &communicator->device.driver;
    const Confirmation *self = &communicator->confirmation;
    uint64_t arguments[] = {self->words, (uintptr_t)self->flags, weight};
    size_t size = sizeof arguments;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    const CUlaunchConfig one_thread = {1, 1, 1, 1, 1, 1, .hStream = stream};
    CUfunction function;
    TRY(CUDA(driver, cuModuleGetFunction, &function, self->module, name));
    return CUDA(driver, cuLaunchKernelEx, &one_thread, function, NULL, extra);
}

static Status capture_nodes(Communicator *communicator, CaptureStream *capture) {
    const CUdeviceptr words = communicator->confirmation.words;
    uint64_t total_weight = 0;
    for (int rank = 0; rank < communicator->size; rank++) total_weight += weight_of(rank);
    TRY(capture_stream_begin(capture));
    TRY(queue_kernel(communicator, "megaaot_confirm_offer", weight_of(communicator->rank),
                     capture->stream));
    TRY(communicator_begin_call(communicator));
    const int result = communicator->nccl.ncclAllReduce(
        (void *)(words + SHARE_AT), (void *)(words + SUM_AT), 1, NCCL_U64, NCCL_SUM,
        communicator->data.comm, capture->stream);
    TRY(communicator_end_call(communicator, &communicator->data, result, "ncclAllReduce"));
    return queue_kernel(communicator, "megaaot_confirm_check", total_weight, capture->stream);
}

Status confirm_capture(Communicator *communicator) {
    const Driver *driver = &communicator->device.driver;
    CaptureStream capture = {.driver = driver};
    CUgraphExec graph;
    TRY(CUDA(driver, cuGraphCreate, &capture.built, 0));
    Status status = capture_stream_end(&capture, capture_nodes(communicator, &capture));
    if (!status) status = CUDA(driver, cuGraphInstantiateWithFlags, &graph, capture.built, 0);
    if (!status) communicator->confirmation.graph = graph;
    driver->cuGraphDestroy(capture.built);
    return status;
}

void confirm_destroy_graph(Communicator *communicator) {
    const Confirmation *self = &communicator->confirmation;
    if (self->graph) communicator->device.driver.cuGraphExecDestroy(self->graph);
}

void confirm_free(Communicator *communicator) {
    const Driver *driver = &communicator->device.driver;
    const Confirmation *self = &communicator->confirmation;
    if (self->module) driver->cuModuleUnload(self->module);
    if (self->words) driver->cuMemFree(self->words);
    if (self->flags) driver->cuMemFreeHost(self->flags);
}

// CUDA runs the launches of one graph in order, so those on different streams can share the words.
Status confirm_launch(Communicator *communicator, CUstream stream) {
    if (communicator->size == 1) return STATUS_OK;
    const Status status =
        CUDA(&communicator->device.driver, cuGraphLaunch, communicator->confirmation.graph, stream);
    return status ? communicator_lose_launch(communicator) : STATUS_OK;
}
