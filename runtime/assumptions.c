#include "runtime/assumptions.h"

#include <string.h>

#include "bundle/stops.h"

Status assumptions_prepare(const Device *device, const Plan *plan, Assumptions *assumptions) {
    size_t most = 0;
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        size_t bytes = 0;
        for (size_t i = 0; i < graph->stop_count; i++) bytes += graph->stops[i].expected.size;
        if (bytes > most) most = bytes;
    }
    void *pinned = NULL;
    if (most) TRY(CUDA(&device->driver, cuMemHostAlloc, &pinned, most, 0));
    assumptions->found = pinned;
    return STATUS_OK;
}

void assumptions_free(const Device *device, Assumptions *assumptions) {
    if (assumptions->found) device->driver.cuMemFreeHost(assumptions->found);
    assumptions->found = NULL;
}

// Names the first element that differs.
static Status miss(const Plan *plan, const Stop *stop, const uint8_t *found) {
    LOCAL_POOL(pool);
    const uint32_t type = assumption_tensor(plan, stop)->type;
    const size_t size = type_size(type);
    size_t at = 0;
    while (memcmp(found + at, stop->expected.data + at, size) == 0) at += size;
    Text text = {.pool = &pool};
    if (stop->expected.size > size) text_format(&text, "element %zu of ", at / size);
    text_format(&text, "'%s' is ", stop->output);
    element_write(&text, type, stop->expected.data + at);
    text_add(&text, ", and it is ");
    element_write(&text, type, found + at);
    return FAILURE(STATUS_MISS,
                   "at %s it assumes that %s. The state is as it was; launch a recording that was "
                   "made for this value",
                   stop->what, text_string(&text));
}

Status assumptions_compare(const Device *device, const Plan *plan, const Memory *memory,
                           const Assumptions *assumptions, const Stop *stops, size_t count,
                           CUstream stream, size_t *failed) {
    uint8_t *found = assumptions->found;
    for (size_t i = 0; i < count; found += stops[i++].expected.size)
        TRY(CUDA(&device->driver, cuMemcpyDtoHAsync, found,
                 memory->tensors[assumption_tensor(plan, &stops[i]) - plan->tensors],
                 stops[i].expected.size, stream));
    TRY(CUDA(&device->driver, cuStreamSynchronize, stream));
    found = assumptions->found;
    for (size_t i = 0; i < count; found += stops[i++].expected.size) {
        if (memcmp(found, stops[i].expected.data, stops[i].expected.size) == 0) continue;
        *failed = i;
        return miss(plan, &stops[i], found);
    }
    return STATUS_OK;
}

Status assumptions_undo(const Device *device, const Memory *memory, const Graph *graph,
                        CUstream stream) {
    for (size_t i = 0; i < graph->undo_count; i++) {
        const Undo *undo = &graph->undos[i];
        TRY(CUDA(&device->driver, cuMemcpyAsync, memory_address(memory, undo->state),
                 memory_address(memory, undo->copy), undo->bytes, stream));
    }
    return graph->undo_count ? CUDA(&device->driver, cuStreamSynchronize, stream) : STATUS_OK;
}
