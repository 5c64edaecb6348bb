#include "bundle/plan.h"

#include <inttypes.h>
#include <string.h>

#include "base/suggest.h"

const char *const type_names[TYPE_COUNT + 1] = {"bool", "i8",     "i16",    "i32", "i64",  "u8",
                                                "u16",  "u32",    "u64",    "f16", "bf16", "f32",
                                                "f64",  "f8e4m3", "f8e5m2", "c64", "c128", NULL};

const char *const role_names[ROLE_COUNT + 1] = {"input",  "parameter", "state",
                                                "output", "scratch",   NULL};

int name_index(const char *const *names, const char *name) {
    for (int i = 0; names[i]; i++)
        if (strcmp(names[i], name) == 0) return i;
    return -1;
}

uint32_t type_size(uint32_t type) {
    static const uint8_t sizes[TYPE_COUNT] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1, 8, 16};
    return sizes[type];
}

uint64_t tensor_bytes(const Tensor *tensor) {
    uint64_t elements = 1, extent;
    bool overflow = false;
    for (size_t i = 0; i < tensor->rank; i++) {
        const Axis axis = tensor->axes[i];
        if (axis.size == 0) return 0;
        overflow |= __builtin_mul_overflow(axis.size - 1, axis.stride, &extent);
        overflow |= __builtin_add_overflow(elements, extent, &elements);
    }
    overflow |= __builtin_mul_overflow(elements, type_size(tensor->type), &extent);
    return overflow ? UINT64_MAX : extent;
}

const char *tensor_role_name(const Tensor *tensor) {
    return tensor->flags & TENSOR_GRADIENT ? GRADIENT_ROLE : role_names[tensor->role];
}

const char *tensor_show(Pool *pool, const Tensor *tensor) {
    Text text = {.pool = pool};
    text_format(&text, "%s[", type_names[tensor->type]);
    for (size_t i = 0; i < tensor->rank; i++)
        text_format(&text, "%s%" PRIu64, i ? ", " : "", tensor->axes[i].size);
    text_add(&text, "]");
    return text_string(&text);
}

uint64_t plan_memory(const Plan *plan) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->region_count; i++)
        if (plan->regions[i].kind != REGION_GLOBAL) total += plan->regions[i].size;
    return total;
}

const Region *plan_region(const Plan *plan, RegionKind kind) {
    for (size_t i = 0; i < plan->region_count; i++)
        if (plan->regions[i].kind == kind) return &plan->regions[i];
    return NULL;
}

uint32_t arena_slot_of(uint64_t address) {
    return (uint32_t)((address - ARENA_FIRST) / (2 * ARENA_AREA_BYTES));
}

Status plan_find_tensor(const Plan *plan, const char *name, size_t *index) {
    return named_find(NAMED(plan->tensors, plan->tensor_count), "tensor", name, index);
}

Status plan_find_graph(const Plan *plan, const char *name, size_t *index) {
    return named_find(NAMED(plan->graphs, plan->graph_count), "graph", name, index);
}
