#include "aot/record/allocator.h"

#include "base/clock.h"
#include "base/round.h"
#include "base/thread.h"
#include "megaaot_aot.h"

// PyTorch carves tensors of up to 10 MiB out of segments of up to this size.
enum { CONSTANT_ALLOCATION_MAX = 20 << 20, SCRATCH_ALIGNMENT = 512 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Arena *recording_arena;
static SavedArea *saved_area;
static Driver driver; // outlives the recording, as memory for constants does
static uint64_t scratch_used, saved_used, next_constant;

const megaaot_address_map *megaaot_addresses(void) {
    static const megaaot_address_map map = {
        ARENA_FIRST,         ARENA_AREA_BYTES,        ARENA_CONSTANTS,
        ARENA_CONSTANTS_END, CONSTANT_ALLOCATION_MAX, ARENA_SLOTS,
        ARENA_SAVED_AREAS};
    return &map;
}

Status allocator_begin(Arena *arena) {
    HOLD_MUTEX(&mutex);
    if (recording_arena)
        return FAILURE(STATUS_INVALID,
                       "this process is already making a recording; finish that one first");
    recording_arena = arena;
    // Only once: megaaot_alloc_free reads it on any thread, without the lock.
    if (!driver.cuMemFree) driver = arena->device.driver;
    scratch_used = saved_used = 0;
    // Bundles from many processes can be loaded into one, so each process starts at a page of its
    // own choosing, among a million.
    if (!next_constant)
        next_constant =
            ARENA_CONSTANTS + random_bits() %
                                  ((ARENA_CONSTANTS_END - ARENA_CONSTANTS) / ARENA_PAGE_BYTES / 2) *
                                  ARENA_PAGE_BYTES;
    return STATUS_OK;
}

Status allocator_use_saved(uint64_t address) {
    HOLD_MUTEX(&mutex);
    TRY(saved_join(&recording_arena->device, address, &saved_area));
    saved_area->writer = saved_area->user = NULL;
    return STATUS_OK;
}

void allocator_end(void) {
    HOLD_MUTEX(&mutex);
    saved_leave(saved_area);
    saved_area = NULL;
    recording_arena = NULL;
}

uint64_t allocator_scratch_used(void) {
    HOLD_MUTEX(&mutex);
    return scratch_used;
}

Region allocator_saved_region(void) {
    HOLD_MUTEX(&mutex);
    return (Region){REGION_SAVED, 0, "", saved_area ? saved_area->span.address : 0,
                    whole_pages(saved_used)};
}

// Rounds a size up. One that is too large for any area stays too large, and doesn't overflow.
static uint64_t aligned(uint64_t bytes) {
    if (bytes > ARENA_AREA_BYTES) return 2 * ARENA_AREA_BYTES;
    return round_up(bytes, SCRATCH_ALIGNMENT);
}

static Status take_scratch(uint64_t bytes, CUdeviceptr *address) {
    const uint64_t rounded = aligned(bytes);
    TRY(arena_need(recording_arena, &recording_arena->scratch, scratch_used + rounded));
    *address = ARENA_SCRATCH(recording_arena->slot) + scratch_used;
    scratch_used += rounded;
    return STATUS_OK;
}

static Status take_saved(uint64_t bytes, CUdeviceptr *address) {
    if (!saved_area)
        return FAILURE(STATUS_INVALID, "the recording has no saved area; give its request one with "
                                       "megaaot_request_saved_area");
    TRY(saved_need(saved_area, saved_used + aligned(bytes)));
    *address = saved_area->span.address + saved_used;
    saved_used += aligned(bytes);
    return STATUS_OK;
}

static Status take_constant(uint64_t bytes, CUdeviceptr *address) {
    if (bytes > CONSTANT_ALLOCATION_MAX) return CUDA(&driver, cuMemAlloc, address, bytes);
    bytes = whole_pages(bytes);
    if (next_constant + bytes > ARENA_CONSTANTS_END)
        return FAILURE(STATUS_ENVIRONMENT,
                       "this process has used up the addresses for constants; start another");
    TRY(arena_join_pages(&recording_arena->device, next_constant, bytes));
    *address = next_constant;
    next_constant += bytes;
    return STATUS_OK;
}

static void *allocate(Status (*take)(uint64_t, CUdeviceptr *), size_t bytes) {
    HOLD_MUTEX(&mutex);
    if (!recording_arena) {
        failure_set(0, "there is no recording in progress; call megaaot_record_begin first");
        return NULL;
    }
    CUdeviceptr address = 0;
    bool pushed;
    // The thread of a backward pass may have no context yet.
    Status status = device_enter(&recording_arena->device, &pushed);
    if (!status) status = take(bytes, &address);
    device_leave(&recording_arena->device, pushed);
    return status ? NULL : (void *)address;
}

void *megaaot_scratch_alloc(size_t bytes, int device, struct CUstream_st *stream) {
    (void)device, (void)stream;
    return allocate(take_scratch, bytes);
}

void *megaaot_saved_alloc(size_t bytes, int device, struct CUstream_st *stream) {
    (void)device, (void)stream;
    return allocate(take_saved, bytes);
}

void *megaaot_constant_alloc(size_t bytes, int device, struct CUstream_st *stream) {
    (void)device, (void)stream;
    return allocate(take_constant, bytes);
}

void megaaot_alloc_free(void *pointer, size_t bytes, int device, struct CUstream_st *stream) {
    (void)device, (void)stream;
    const CUdeviceptr address = (CUdeviceptr)pointer;
    if (!address || !driver.cuMemFree) return;
    if (address < ARENA_FIRST || address >= ARENA_END) driver.cuMemFree(address);
    if (address < ARENA_CONSTANTS || address >= ARENA_CONSTANTS_END) return;
    // Unlike cuMemFree, unmapping doesn't wait for the kernels that use the memory.
    driver.cuCtxSynchronize();
    arena_leave_pages(address, whole_pages(bytes));
}
