#include "runtime/arena.h"

#include <stdlib.h>

#include "base/thread.h"

typedef struct {
    uint64_t address;
    int users;
} Page;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Arena *slots[ARENA_SLOTS];
static struct {
    Device device;
    Pool pool;
    Page *pages; // their addresses are all reserved while there are any
    size_t count;
} constants;

static Status grow(Arena *arena, Span *area, uint64_t bytes) {
    if (bytes > ARENA_AREA_BYTES)
        return FAILURE(STATUS_ENVIRONMENT, "a state and its scratch can each hold at most 512 GiB");
    return span_grow(&arena->device, area, bytes, area == &arena->state);
}

static void destroy(Arena *arena) {
    const Driver *driver = &arena->device.driver;
    bool pushed;
    device_enter(&arena->device, &pushed);
    driver->cuCtxSynchronize();
    span_empty(driver, &arena->state);
    span_empty(driver, &arena->scratch);
    driver->cuMemAddressFree(ARENA_STATE(arena->slot), 2 * ARENA_AREA_BYTES);
    device_leave(&arena->device, pushed);
    slots[arena->slot] = NULL;
    free(arena);
}

static Status other_slot(int slot, Status status) {
    failure_prefix("arena slot %d can't be used: ", slot);
    failure_append("; record the step with another slot, from 0 to %d", ARENA_SLOTS - 1);
    return status;
}

static Status create(const Device *device, StateShape shape, Arena **out) {
    if (addresses_reserve(&device->driver, ARENA_STATE(shape.slot), 2 * ARENA_AREA_BYTES))
        return other_slot(shape.slot, STATUS_ENVIRONMENT);
    // The flags in `given` follow the struct.
    Arena *arena = calloc(1, sizeof *arena + shape.tensor_count * sizeof(bool));
    if (!arena) {
        device->driver.cuMemAddressFree(ARENA_STATE(shape.slot), 2 * ARENA_AREA_BYTES);
        return NO_MEMORY();
    }
    *arena = (Arena){.device = *device,
                     .slot = (uint32_t)shape.slot,
                     .layout = shape.layout,
                     .state.address = ARENA_STATE(shape.slot),
                     .scratch.address = ARENA_SCRATCH(shape.slot),
                     .given = (bool *)(arena + 1),
                     .tensor_count = shape.tensor_count,
                     .users = 1};
    SavedFailure saved;
    failure_save(&saved, grow(arena, &arena->state, shape.bytes));
    if (saved.status)
        destroy(arena);
    else
        *out = slots[shape.slot] = arena;
    return failure_restore(&saved);
}

Status arena_join(const Device *device, StateShape shape, Arena **arena) {
    HOLD_MUTEX(&mutex);
    if (shape.slot == ARENA_ANY_SLOT) {
        do shape.slot++;
        while (shape.slot < ARENA_SLOTS && slots[shape.slot]);
        if (shape.slot == ARENA_SLOTS)
            return FAILURE(STATUS_ENVIRONMENT,
                           "all %d arena slots hold a state; free one that is no longer trained",
                           ARENA_SLOTS);
    }
    if (shape.slot < 0 || shape.slot >= ARENA_SLOTS)
        return FAILURE(STATUS_INVALID, "there is no arena slot %d; they go from 0 to %d",
                       shape.slot, ARENA_SLOTS - 1);
    Arena *held = slots[shape.slot];
    if (!held) return create(device, shape, arena);
    if (shape.must_be_new || held->device.context != device->context ||
        !digest_equal(held->layout, shape.layout) || held->tensor_count != shape.tensor_count)
        return other_slot(shape.slot, FAILURE(STATUS_ENVIRONMENT, "it holds another state"));
    TRY(grow(held, &held->state, shape.bytes));
    held->users++;
    *arena = held;
    return STATUS_OK;
}

void arena_leave(Arena *arena) {
    HOLD_MUTEX(&mutex);
    if (arena && --arena->users == 0) destroy(arena);
}

Status arena_need(Arena *arena, Span *area, uint64_t bytes) {
    HOLD_MUTEX(&mutex);
    return grow(arena, area, bytes);
}

Status arena_release(Arena *arena, Span *area) {
    if (arena->pins) return STATUS_OK;
    TRY(device_synchronise(&arena->device));
    HOLD_MUTEX(&mutex);
    span_empty(&arena->device.driver, area);
    arena->scratch_user = NULL;
    return STATUS_OK;
}

bool arena_straddles(const Arena *arena, uint64_t address, uint64_t bytes) {
    HOLD_MUTEX(&mutex);
    return span_straddles(&arena->state, address, bytes) ||
           span_straddles(&arena->scratch, address, bytes);
}

uint64_t arena_lacks(const Region *region) {
    HOLD_MUTEX(&mutex);
    const Arena *arena = slots[arena_slot_of(region->address)];
    uint64_t held = 0;
    if (arena) held = region->kind == REGION_STATE ? arena->state.bytes : arena->scratch.bytes;
    return region->size > held ? region->size - held : 0;
}

static Page *find_page(uint64_t address) {
    for (size_t i = 0; i < constants.count; i++)
        if (constants.pages[i].address == address) return &constants.pages[i];
    return NULL;
}

static void release_addresses_if_empty(void) {
    if (constants.count) return;
    constants.device.driver.cuMemAddressFree(ARENA_CONSTANTS,
                                             ARENA_CONSTANTS_END - ARENA_CONSTANTS);
    pool_free(&constants.pool);
    constants.pages = NULL;
}

static Status add_page(uint64_t address) {
    APPEND(&constants.pool, constants.pages, constants.count, (Page){address, 1});
    const Status status = addresses_map(&constants.device, address, ARENA_PAGE_BYTES, true);
    if (status) constants.count--;
    return status;
}

static Status join_page(const Device *device, uint64_t address) {
    if (constants.count == 0) {
        TRY(addresses_reserve(&device->driver, ARENA_CONSTANTS,
                              ARENA_CONSTANTS_END - ARENA_CONSTANTS));
        constants.device = *device;
    }
    if (constants.device.context != device->context)
        return FAILURE(
            STATUS_ENVIRONMENT,
            "recordings with constants can be on one GPU in a process; use a process for each GPU");
    Page *page = find_page(address);
    if (page) page->users++;
    const Status status = page ? STATUS_OK : add_page(address);
    release_addresses_if_empty();
    return status;
}

static void leave_pages(uint64_t address, uint64_t bytes) {
    for (uint64_t at = address; at < address + bytes; at += ARENA_PAGE_BYTES) {
        Page *page = find_page(at);
        if (!page || --page->users) continue;
        addresses_unmap(&constants.device.driver, at, ARENA_PAGE_BYTES);
        *page = constants.pages[--constants.count];
        release_addresses_if_empty();
    }
}

Status arena_join_pages(const Device *device, uint64_t address, uint64_t bytes) {
    HOLD_MUTEX(&mutex);
    Status status = STATUS_OK;
    for (uint64_t done = 0; done < bytes && !status; done += ARENA_PAGE_BYTES) {
        status = join_page(device, address + done);
        if (status) leave_pages(address, done);
    }
    return status;
}

void arena_leave_pages(uint64_t address, uint64_t bytes) {
    HOLD_MUTEX(&mutex);
    leave_pages(address, bytes);
}
