#include "aot/record/verify/transfer.h"

#include <stdlib.h>
#include <string.h>

#include "base/thread.h"

enum { THREADS_MAX = 8 };

void transfers_pin(Transfers *transfers) {
    void *pinned = NULL;
    if (transfers->device->driver.cuMemHostAlloc(&pinned, (size_t)THREADS_MAX * TRANSFER_BYTES,
                                                 0) == CUDA_SUCCESS)
        transfers->pinned = pinned;
}

void transfers_unpin(Transfers *transfers) {
    if (transfers->pinned) transfers->device->driver.cuMemFreeHost(transfers->pinned);
    transfers->pinned = NULL;
}

typedef struct {
    const Device *device;
    uint8_t *pinned;
    TransferWork *work;
    void *context;
    size_t count;
    _Atomic size_t threads, next, failures;
    SavedFailure failure; // the first
} Queue;

static void *serve(void *argument) {
    Queue *queue = argument;
    bool pushed = false;
    uint8_t *unpinned = queue->pinned ? NULL : malloc(TRANSFER_BYTES);
    uint8_t *buffer = queue->pinned ? queue->pinned + queue->threads++ * TRANSFER_BYTES : unpinned;
    Status status = buffer ? device_enter(queue->device, &pushed) : NO_MEMORY();
    while (!status && !queue->failures) {
        const size_t index = queue->next++;
        if (index >= queue->count) break;
        status = queue->work(queue->context, index, buffer);
    }
    if (status && queue->failures++ == 0) failure_save(&queue->failure, status);
    device_leave(queue->device, pushed);
    free(unpinned);
    return NULL;
}

Status transfer_each(const Transfers *transfers, size_t count, TransferWork *work, void *context) {
    const Device *device = transfers->device;
    TRY(device_synchronise(device));
    Queue queue = {.device = device,
                   .pinned = transfers->pinned,
                   .work = work,
                   .context = context,
                   .count = count};
    pthread_t helpers[THREADS_MAX - 1];
    size_t started = 0;
    while (started + 1 < count && started < LENGTH(helpers) &&
           thread_start(&helpers[started], serve, &queue) == STATUS_OK)
        started++;
    serve(&queue);
    while (started) pthread_join(helpers[--started], NULL);
    TRY(failure_restore(&queue.failure));
    return device_synchronise(device);
}

typedef struct {
    const Driver *driver;
    uint8_t *to_host; // or else
    const uint8_t *from_host;
    CUdeviceptr address;
    uint64_t bytes;
} Copying;

// The driver copies for one thread at a time, so the host's pages are touched outside it.
static Status copy_piece(void *context, size_t index, uint8_t *buffer) {
    const Copying *copy = context;
    const uint64_t at = (uint64_t)index * TRANSFER_BYTES;
    const size_t size = copy->bytes - at < TRANSFER_BYTES ? copy->bytes - at : TRANSFER_BYTES;
    if (copy->to_host) {
        TRY(CUDA(copy->driver, cuMemcpyDtoH, buffer, copy->address + at, size));
        memcpy(copy->to_host + at, buffer, size);
        return STATUS_OK;
    }
    memcpy(buffer, copy->from_host + at, size);
    return CUDA(copy->driver, cuMemcpyHtoD, copy->address + at, buffer, size);
}

static Status copy_all(const Transfers *transfers, Copying copy) {
    return transfer_each(transfers, (copy.bytes + TRANSFER_BYTES - 1) / TRANSFER_BYTES, copy_piece,
                         &copy);
}

Status transfer_to_host(const Transfers *transfers, uint8_t *to, CUdeviceptr from, uint64_t bytes) {
    return copy_all(transfers, (Copying){&transfers->device->driver, to, NULL, from, bytes});
}

Status transfer_to_device(const Transfers *transfers, CUdeviceptr to, const uint8_t *from,
                          uint64_t bytes) {
    return copy_all(transfers, (Copying){&transfers->device->driver, NULL, from, to, bytes});
}
