#include "aot/record/verify/cuts.h"

#include "aot/record/allocator.h"
#include "aot/record/capture/places.h"
#include "aot/record/state.h"
#include "aot/record/verify/noise.h"
#include "base/round.h"

typedef struct CapturedCut {
    Cut cut;
    Place place;
} CapturedCut;

static Status describe(Pool *pool, megaaot_tensor given, size_t tensor_size, CutTensor *described) {
    Tensor tensor;
    given.role = "state";
    TRY(tensor_from_public(pool, &given, tensor_size, &tensor));
    uint64_t packed = type_size(tensor.type);
    for (size_t i = 0; i < tensor.rank; i++) packed *= tensor.axes[i].size;
    if (!noise_has_type(tensor.type) || packed != given.bytes)
        return FAILURE(STATUS_INVALID,
                       "'%s' can't be replaced with noise; cut only at floating-point tensors of "
                       "16 bits or more that have no gaps",
                       tensor.name);
    *described = (CutTensor){tensor.name, tensor.type, (uintptr_t)given.data, given.bytes};
    return STATUS_OK;
}

static Status describe_all(Pool *pool, const megaaot_tensor *tensors, size_t count,
                           size_t tensor_size, Cut *cut) {
    if (tensor_size < sizeof *tensors)
        return FAILURE(STATUS_INVALID, "tensor_size must be sizeof(megaaot_tensor)");
    *cut = (Cut){.tensor_count = count};
    NEW(pool, cut->tensors, count);
    for (size_t i = 0; i < count; i++)
        TRY(describe(pool, *(const megaaot_tensor *)((const char *)tensors + i * tensor_size),
                     tensor_size, &cut->tensors[i]));
    return STATUS_OK;
}

// Noise in any other memory, such as a constant's, would outlast the trial.
static void keep_to_arena(Cut *cut, const megaaot_arena *arena) {
    const Arena *live = arena->live;
    for (CutTensor *tensor = cut->tensors; tensor < cut->tensors + cut->tensor_count; tensor++)
        if (!within(tensor->address - ARENA_STATE(live->slot), tensor->bytes, live->state.bytes) &&
            !within(tensor->address - ARENA_SCRATCH(live->slot), tensor->bytes,
                    allocator_scratch_used()))
            tensor->address = 0;
}

static Status note(Cuts *cuts, Marks *marks, Cut cut, CUstream stream) {
    CapturedCut captured = {.cut = cut};
    TRY(place_note(&marks->pool, &marks->device->driver, stream, &captured.place));
    APPEND(&marks->pool, cuts->captured, cuts->captured_count, captured);
    return STATUS_OK;
}

Status cuts_mark(Cuts *cuts, Marks *marks, const megaaot_arena *arena,
                 const megaaot_tensor *tensors, size_t count, size_t tensor_size, CUstream stream) {
    bool is_capturing, pushed;
    LOCAL_POOL(brief);
    Cut cut;
    TRY(marks_capturing(marks, stream, &is_capturing));
    HOLD_MUTEX(&marks->mutex);
    Status status = device_enter(marks->device, &pushed);
    if (!status)
        status =
            describe_all(is_capturing ? &marks->pool : &brief, tensors, count, tensor_size, &cut);
    if (!status && is_capturing) {
        keep_to_arena(&cut, arena);
        status = note(cuts, marks, cut, stream);
    } else if (!status && cuts->visit) {
        status = cuts->visit(cuts->context, &cut);
    }
    device_leave(marks->device, pushed);
    return status;
}

Status cuts_place(Cuts *cuts, Marks *marks, const char *name, CUgraph live) {
    HOLD_MUTEX(&marks->mutex);
    if (cuts->captured_count == 0) return STATUS_OK;
    LOCAL_POOL(brief);
    DigestMap index_of = {.pool = &brief};
    TRY(places_number_nodes(&marks->device->driver, live, &index_of));
    for (size_t i = 0; i < cuts->captured_count; i++) {
        CapturedCut *captured = &cuts->captured[i];
        // A later graph may get the handle of one that has been given and destroyed.
        if (captured->place.live != live || captured->cut.graph) continue;
        captured->cut.graph = name;
        TRY(place_position(&index_of, &captured->place, &captured->cut.position));
        APPEND(&marks->pool, cuts->items, cuts->count, captured->cut);
    }
    return STATUS_OK;
}
