#include "aot/record/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/round.h"
#include "base/suggest.h"
#include "loader/load.h"

// PyTorch's allocator aligns to this too, so libraries choose the same kernels as without megaaot.
enum { GROUP_ALIGNMENT = 512 };

Status find_word(const char *const *names, const char *what, const char *word, uint32_t *index) {
    const int found = word ? name_index(names, word) : -1;
    *index = (uint32_t)found;
    if (found >= 0) return STATUS_OK;
    failure_set(0, "there is no %s '%s'", what, word ? word : "");
    suggest_from(word ? word : "", names);
    return STATUS_INVALID;
}

static Status describe(Pool *pool, megaaot_tensor *given, Tensor *tensor) {
    const bool is_gradient = given->role && strcmp(given->role, GRADIENT_ROLE) == 0;
    tensor->role = ROLE_STATE;
    if (!is_gradient) TRY(find_word(role_names, "role", given->role, &tensor->role));
    if (is_gradient && given->data)
        return FAILURE(STATUS_INVALID, "a gradient starts as zeros, so leave its data NULL");
    TRY(find_word(type_names, "type", given->type, &tensor->type));
    if (given->rank > PLAN_RANK_MAX || (given->rank && !given->shape))
        return FAILURE(STATUS_INVALID, "it needs a shape of at most %d dimensions", PLAN_RANK_MAX);
    tensor->rank = given->rank;
    tensor->alignment = type_size(tensor->type);
    tensor->flags = tensor->role == ROLE_INPUT ? 0 : TENSOR_WRITTEN;
    if (is_gradient) tensor->flags |= TENSOR_GRADIENT;
    NEW(pool, tensor->axes, tensor->rank);
    uint64_t elements = 1;
    for (size_t a = tensor->rank; a-- > 0;) {
        if (given->shape[a] < 0 || (given->strides && given->strides[a] < 0))
            return FAILURE(STATUS_INVALID, "its sizes and strides can't be negative");
        tensor->axes[a] = (Axis){(uint64_t)given->shape[a],
                                 given->strides ? (uint64_t)given->strides[a] : elements};
        if (__builtin_mul_overflow(elements, given->shape[a], &elements)) elements = INT64_MAX;
    }
    if (tensor_bytes(tensor) > ARENA_AREA_BYTES)
        return FAILURE(STATUS_INVALID, "it is larger than 512 GiB");
    if ((uintptr_t)given->data % tensor->alignment)
        return FAILURE(STATUS_INVALID, "its address is not a multiple of its type's size");
    given->bytes = tensor_bytes(tensor);
    return STATUS_OK;
}

Status tensor_from_public(Pool *pool, megaaot_tensor *given, size_t tensor_size, Tensor *tensor) {
    if (tensor_size < sizeof *given)
        return FAILURE(STATUS_INVALID, "tensor_size must be sizeof(megaaot_tensor)");
    if (!given->name || !given->name[0]) return FAILURE(STATUS_INVALID, "a tensor has no name");
    *tensor = (Tensor){.name = pool_string(pool, given->name)};
    NEED(tensor->name);
    TRY_PREFIXED(describe(pool, given, tensor), "tensor '%s': ", given->name);
    return STATUS_OK;
}

Status tensors_sort(Tensor *tensors, size_t count) {
    if (count) qsort(tensors, count, sizeof *tensors, named_compare);
    for (size_t i = 1; i < count; i++)
        if (named_compare(&tensors[i - 1], &tensors[i]) == 0)
            return FAILURE(STATUS_INVALID, "two tensors are named '%s'", tensors[i].name);
    return STATUS_OK;
}

// Tensors that overlap are moved together.
typedef struct Group {
    uint64_t from, bytes, offset;
    bool is_placed;
} Group;

typedef struct {
    megaaot_tensor *given;
    Tensor *tensor;
    Group *group;
} Member;

static int by_address(const void *left, const void *right) {
    const uintptr_t a = (uintptr_t)((const Member *)left)->given->data,
                    b = (uintptr_t)((const Member *)right)->given->data;
    return (a > b) - (a < b);
}

static bool is_gradient(const Member *member) { return member->tensor->flags & TENSOR_GRADIENT; }

static int gradients_last(const void *a, const void *b) {
    const int order = is_gradient(a) - is_gradient(b);
    return order ? order : named_compare(((const Member *)a)->tensor, ((const Member *)b)->tensor);
}

static void form_groups(Member *members, size_t count, Group *groups) {
    qsort(members, count, sizeof *members, by_address);
    Group *last = NULL;
    for (size_t i = 0; i < count; i++) {
        const uint64_t from = (uintptr_t)members[i].given->data, bytes = members[i].given->bytes;
        if (!from || !bytes || !last || from >= last->from + last->bytes) {
            groups[i] = (Group){.from = bytes ? from : 0, .bytes = bytes};
            members[i].group = &groups[i];
            if (groups[i].from) last = &groups[i];
            continue;
        }
        members[i].group = last;
        if (from + bytes > last->from + last->bytes) last->bytes = from + bytes - last->from;
    }
}

// The gradients start at a page of their own, so that they can be left without memory.
static Status lay_out(Pool *pool, Member *members, megaaot_arena *arena, StateShape *shape) {
    const size_t count = arena->tensor_count;
    qsort(members, count, sizeof *members, gradients_last);
    Text text = {.pool = pool};
    uint64_t used = 0;
    for (const Member *member = members; member < members + count; member++) {
        Group *group = member->group;
        Tensor *tensor = member->tensor;
        if (!group->is_placed) {
            group->is_placed = true;
            group->offset = is_gradient(member) && used < arena->bytes ? arena->bytes : used;
            used = group->offset + round_up(group->bytes, GROUP_ALIGNMENT);
            if (!is_gradient(member)) arena->groups[arena->group_count++] = *group;
        }
        if (!is_gradient(member)) {
            arena->bytes = whole_pages(used);
            shape->tensor_count++;
        }
        tensor->offset =
            group->offset + (group->from ? (uintptr_t)member->given->data - group->from : 0);
        if (tensor->offset % tensor->alignment)
            return FAILURE(STATUS_INVALID,
                           "tensor '%s' overlaps one of another type at an odd offset; give it "
                           "memory of its own",
                           tensor->name);
        value_write(&text, value_string(tensor->name));
        text_format(&text, " %s %s at %" PRIu64, tensor_role_name(tensor), type_names[tensor->type],
                    tensor->offset);
        for (size_t a = 0; a < tensor->rank; a++)
            text_format(&text, " %" PRIu64 ":%" PRIu64, tensor->axes[a].size,
                        tensor->axes[a].stride);
        text_add(&text, "\n");
    }
    Bytes bytes;
    TRY(text_to_bytes(&text, &bytes));
    shape->layout = digest_of(bytes);
    arena->bytes_with_gradients = whole_pages(used);
    return used > ARENA_AREA_BYTES ? FAILURE(STATUS_INVALID, "a state can hold at most 512 GiB")
                                   : STATUS_OK;
}

static Status move(megaaot_arena *arena, uint64_t bytes, const void **end) {
    Arena *live = arena->live;
    const Group *first = &arena->groups[arena->groups_moved], *last = first,
                *none = &arena->groups[arena->group_count];
    for (uint64_t copied = 0; last < none; last++) {
        if (last->from && copied && copied + last->bytes > bytes) break;
        if (last->from) copied += last->bytes;
    }
    const uint64_t base = ARENA_STATE(live->slot), upto = last < none ? last->offset : arena->bytes;
    TRY(arena_need(live, &live->state, upto));
    TRY(device_synchronise(&live->device));
    for (const Group *group = first; group < last; group++)
        if (group->from)
            TRY(CUDA(&live->device.driver, cuMemcpyAsync, base + group->offset, group->from,
                     group->bytes, NULL));
    TRY(device_synchronise(&live->device));
    arena->groups_moved = (size_t)(last - arena->groups);
    *end = last < none ? (const void *)(base + upto) : NULL;
    if (last < none) return STATUS_OK;
    memset(live->given, true, live->tensor_count);
    live->given_count = live->tensor_count;
    return STATUS_OK;
}

static Status create(Pool *pool, int slot, megaaot_tensor *given, size_t tensor_size, bool moves,
                     megaaot_arena *arena) {
    const size_t count = arena->tensor_count;
    Device device;
    Member *members;
    Group *groups;
    TRY(device_open(&device));
    NEW(&arena->pool, arena->tensors, count);
    NEW(pool, members, count);
    NEW(pool, groups, count);
    NEW(&arena->pool, arena->groups, count);
    for (size_t i = 0; i < count; i++) {
        members[i] =
            (Member){(megaaot_tensor *)((char *)given + i * tensor_size), &arena->tensors[i], NULL};
        TRY(tensor_from_public(&arena->pool, members[i].given, tensor_size, members[i].tensor));
        if (arena->tensors[i].role != ROLE_PARAMETER && arena->tensors[i].role != ROLE_STATE)
            return FAILURE(
                STATUS_INVALID,
                "tensor '%s' is in the state, so its role must be parameter, state or gradient",
                arena->tensors[i].name);
    }
    StateShape shape = {.slot = slot, .must_be_new = true};
    form_groups(members, count, groups);
    TRY(lay_out(pool, members, arena, &shape));
    uint64_t *offsets, new_bytes = 0;
    NEW(pool, offsets, count);
    for (size_t i = 0; i < count; i++) offsets[i] = members[i].tensor->offset;
    TRY(tensors_sort(arena->tensors, count));
    for (size_t i = 0; i < arena->group_count; i++)
        if (moves || !arena->groups[i].from) new_bytes += arena->groups[i].bytes;
    TRY_PREFIXED(device_check_room(&device, new_bytes), "cannot make the state: ");
    TRY(arena_join(&device, shape, &arena->live));
    if (moves) TRY(move(arena, UINT64_MAX, &(const void *){NULL}));
    for (size_t i = 0; i < count; i++)
        members[i].given->data = (void *)(ARENA_STATE(arena->live->slot) + offsets[i]);
    return STATUS_OK;
}

megaaot_status megaaot_arena_move(megaaot_arena *arena, size_t bytes, const void **end) {
    return arena && end ? (megaaot_status)move(arena, bytes, end) : NULL_ARGUMENT();
}

static megaaot_status new_arena(int slot, megaaot_tensor *tensors, size_t count, size_t tensor_size,
                                bool moves, megaaot_arena **arena) {
    *arena = calloc(1, sizeof **arena);
    if (!*arena) return (megaaot_status)NO_MEMORY();
    (*arena)->tensor_count = count;
    LOCAL_POOL(pool);
    SavedFailure saved;
    failure_save(&saved, create(&pool, slot, tensors, tensor_size, moves, *arena));
    if (saved.status) {
        megaaot_arena_free(*arena);
        *arena = NULL;
    }
    return (megaaot_status)failure_restore(&saved);
}

megaaot_status megaaot_arena_create(int slot, megaaot_tensor *tensors, size_t count,
                                    size_t tensor_size, megaaot_arena **arena) {
    if (!arena || (count && !tensors)) return NULL_ARGUMENT();
    return new_arena(slot, tensors, count, tensor_size, true, arena);
}

megaaot_status megaaot_arena_reserve(int slot, megaaot_tensor *tensors, size_t count,
                                     size_t tensor_size, megaaot_arena **arena) {
    if (!arena || (count && !tensors)) return NULL_ARGUMENT();
    return new_arena(slot, tensors, count, tensor_size, false, arena);
}

megaaot_status megaaot_arena_release_scratch(megaaot_arena *arena) {
    if (!arena) return NULL_ARGUMENT();
    bool pushed;
    Status status = device_enter(&arena->live->device, &pushed);
    if (!status) status = arena_release(arena->live, &arena->live->scratch);
    device_leave(&arena->live->device, pushed);
    return (megaaot_status)status;
}

uint64_t megaaot_arena_bytes(void) { return addresses_mapped_bytes(); }

void megaaot_arena_free(megaaot_arena *arena) {
    if (!arena) return;
    arena_leave(arena->live);
    pool_free(&arena->pool);
    free(arena);
}

megaaot_status megaaot_request_saved_area(megaaot_request *request, int area) {
    return megaaot_request_int(request, SAVED_FIELD, area);
}

megaaot_status megaaot_request_from_arena(const char *name, const void *source, size_t source_bytes,
                                          const megaaot_arena *arena, megaaot_request **request) {
    if (request) *request = NULL;
    if (!source || !arena || !request) return NULL_ARGUMENT();
    const Arena *live = arena->live;
    if (!target_shared_limit((Target){live->device.sm, TARGET_PLAIN}))
        return (megaaot_status)FAILURE(
            STATUS_ENVIRONMENT,
            "this GPU is sm_%u, on which this megaaot can't record; upgrade megaaot, or run the "
            "step plainly, in Python with MEGAAOT_DISABLE=1",
            live->device.sm);
    const megaaot_status status = megaaot_request_from_revision(
        name, digest_hex(digest_of((Bytes){source, source_bytes})).text, request);
    if (status) return status;
    (*request)->identity.target = (Target){live->device.sm, TARGET_PLAIN};
    megaaot_request_int(*request, "gpu.multiprocessors", live->device.sm_count);
    megaaot_request_int(*request, "arena.slot", live->slot);
    return megaaot_request_string(*request, LAYOUT_FIELD, digest_hex(live->layout).text);
}
