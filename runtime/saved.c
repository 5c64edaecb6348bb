#include "runtime/saved.h"

#include <string.h>

#include "base/thread.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static SavedArea areas[ARENA_SAVED_AREAS];

static SavedArea *area_at(uint64_t address) {
    return &areas[(address - ARENA_SAVED(0)) / ARENA_SAVED_BYTES];
}

Status saved_join(const Device *device, uint64_t address, SavedArea **joined) {
    HOLD_MUTEX(&mutex);
    SavedArea *area = area_at(address);
    if (!area->users) {
        TRY(addresses_reserve(&device->driver, address, ARENA_SAVED_BYTES));
        *area = (SavedArea){.device = *device, .span.address = address};
    }
    if (area->device.context != device->context)
        return FAILURE(STATUS_ENVIRONMENT,
                       "saved area %td is in use on another GPU; use a process for each GPU",
                       area - areas);
    area->users++;
    *joined = area;
    return STATUS_OK;
}

Status saved_need(SavedArea *area, uint64_t bytes) {
    if (bytes > ARENA_SAVED_BYTES)
        return FAILURE(STATUS_ENVIRONMENT,
                       "a forward graph can save at most 16 GiB; record smaller parts");
    HOLD_MUTEX(&mutex);
    return span_grow(&area->device, &area->span, bytes, false);
}

void saved_leave(SavedArea *area) {
    if (!area) return;
    HOLD_MUTEX(&mutex);
    if (--area->users) return;
    const Driver *driver = &area->device.driver;
    bool pushed;
    device_enter(&area->device, &pushed);
    driver->cuCtxSynchronize();
    span_empty(driver, &area->span);
    driver->cuMemAddressFree(area->span.address, ARENA_SAVED_BYTES);
    device_leave(&area->device, pushed);
    *area = (SavedArea){0};
}

bool saved_straddles(const SavedArea *area, uint64_t address, uint64_t bytes) {
    HOLD_MUTEX(&mutex);
    return span_straddles(&area->span, address, bytes);
}

uint64_t saved_lacks(const Region *region) {
    HOLD_MUTEX(&mutex);
    const uint64_t held = area_at(region->address)->span.bytes;
    return region->size > held ? region->size - held : 0;
}

Status saved_take_turn(SavedArea *area, const void *user, const Graph *graph) {
    const bool is_forward = strcmp(graph->name, FORWARD_GRAPH) == 0;
    if (!is_forward && area->writer != user)
        return FAILURE(STATUS_INVALID,
                       "it reads what '" FORWARD_GRAPH "' saves, and that has not run since the "
                       "saved area was last used; launch it first");
    area->writer = is_forward ? user : NULL;
    return STATUS_OK;
}
