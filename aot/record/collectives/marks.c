#include "aot/record/collectives/marks.h"

Status marks_open(const Device *device, Marks *marks) {
    *marks = (Marks){.device = device, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return CUDA(&device->driver, cuMemAlloc, &marks->word, sizeof(uint32_t));
}

void marks_free(Marks *marks) {
    if (marks->word) marks->device->driver.cuMemFree(marks->word);
    pool_free(&marks->pool);
}

// The thread of a backward pass may have no context yet.
Status marks_capturing(const Marks *marks, CUstream stream, bool *is_capturing) {
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    bool pushed;
    Status status = device_enter(marks->device, &pushed);
    if (!status) status = CUDA(&marks->device->driver, cuStreamIsCapturing, stream, &state);
    device_leave(marks->device, pushed);
    *is_capturing = state != CU_STREAM_CAPTURE_STATUS_NONE;
    return status;
}

// Numbers start at 1, because a driver may turn a memset of four equal bytes into one of bytes.
static Status add(Marks *marks, Mark mark, CUstream stream) {
    APPEND(&marks->pool, marks->items, marks->count, mark);
    return CUDA(&marks->device->driver, cuMemsetD32Async, marks->word, (uint32_t)marks->count, 1,
                stream);
}

Status marks_add(Marks *marks, Pool *pool, Mark mark, CUstream stream) {
    bool pushed;
    HOLD_MUTEX(&marks->mutex);
    pool_absorb(&marks->pool, pool);
    Status status = device_enter(marks->device, &pushed);
    if (!status) status = add(marks, mark, stream);
    device_leave(marks->device, pushed);
    return status;
}
