// Checks a tensor that is passed through a tensor map against TMA's rules. The loader encodes the
// map.
#include "aot/manifest/lower/launch_parts.h"
#include <inttypes.h>

// cuTensorMapEncodeTiled's rules.
enum { BOX_MAX = 256, TMA_ALIGNMENT = 16 };

// CUtensorMapDataType's number. A type that it lacks moves as an unsigned one of its size.
static uint32_t driver_type(uint32_t type) {
    switch (type) {
    case TYPE_I32: return 3;
    case TYPE_I64: return 5;
    case TYPE_F16: return 6;
    case TYPE_F32: return 7;
    case TYPE_F64: return 8;
    case TYPE_BF16: return 9;
    default: return type_size(type) / 2;
    }
}

// Turns a size in bytes into the driver's enum: 0 for none, 1 for `least`, and 2 and 3 for its
// doubles.
static Status encode_size(const Expression *expression, const Field *fields, const char *what,
                          int64_t least, uint32_t *number) {
    int64_t bytes = 0;
    TRY(expression_integer(expression, fields, what, 0, 4 * least, &bytes));
    for (*number = 0; *number < 4; ++*number)
        if (bytes == (*number ? least << (*number - 1) : 0)) return STATUS_OK;
    return MISTAKE(expression_place(expression),
                   "%s is %" PRId64 " bytes; it must be 0, %" PRId64 ", %" PRId64 " or %" PRId64,
                   what, bytes, least, 2 * least, 4 * least);
}

static Status check_map(const TensorMap *map, const Tensor *tensor) {
    const uint32_t size = type_size(tensor->type);
    const uint64_t row = (uint64_t)map->axes[0].box * size;
    if (size > 8) return FAILURE(STATUS_INVALID, "TMA has no type of %u bytes", size);
    if (map->fill && (tensor->type < TYPE_F16 || tensor->type > TYPE_F64))
        return FAILURE(STATUS_INVALID, "%s has no NaN to fill with", type_names[tensor->type]);
    if (map->axes[0].stride != size)
        return FAILURE(STATUS_INVALID, "the elements of its last axis must be side by side");
    if (map->address.offset % TMA_ALIGNMENT || tensor->alignment < TMA_ALIGNMENT)
        return FAILURE(STATUS_INVALID, "it must start at a multiple of %d bytes, and have as many",
                       TMA_ALIGNMENT);
    for (size_t a = 0; a < map->rank; a++) {
        const TensorMapAxis axis = map->axes[a];
        if (axis.size > UINT64_C(1) << 32 || axis.stride >= UINT64_C(1) << 40)
            return FAILURE(STATUS_INVALID,
                           "an axis can have 2^32 elements, under 2^40 bytes apart");
        if (a && axis.stride % TMA_ALIGNMENT)
            return FAILURE(STATUS_INVALID,
                           "its rows are %" PRIu64 " bytes apart; pad them to a multiple of %d",
                           axis.stride, TMA_ALIGNMENT);
    }
    if (row % TMA_ALIGNMENT)
        return FAILURE(STATUS_INVALID,
                       "a row of the box has %" PRIu64 " bytes; it needs a multiple of %d", row,
                       TMA_ALIGNMENT);
    if (map->swizzle && row > 16U << map->swizzle)
        return FAILURE(STATUS_INVALID,
                       "a row of the box has %" PRIu64
                       " bytes, which is more than the swizzle's %u",
                       row, 16U << map->swizzle);
    return STATUS_OK;
}

Status tensor_map_lower(const Lowering *lowering, const Argument *argument, Address address) {
    Pool *pool = lowering->pool;
    Plan *plan = lowering->plan;
    const Field *fields = lowering->fields;
    const TensorMapSpec *spec = argument->map;
    const Tensor tensor = view_as_tensor(argument->view, &plan->tensors[argument->tensor]);
    TensorMap map = {address, driver_type(tensor.type), .fill = spec->fill, .rank = spec->rank};
    if (tensor.rank != spec->rank)
        return MISTAKE(argument->place,
                       "this is %s, and the box of '%s' has %zu size%s; give one for each axis",
                       tensor_show(pool, &tensor), spec->name, spec->rank,
                       spec->rank == 1 ? "" : "s");
    TRY(encode_size(spec->swizzle, fields, "swizzle", 32, &map.swizzle));
    TRY(encode_size(spec->promotion, fields, "promotion", 64, &map.promotion));
    NEW(pool, map.axes, map.rank);
    // The driver lists the innermost axis first.
    for (size_t a = 0; a < map.rank; a++) {
        int64_t box;
        TRY(expression_integer(spec->box[a], fields, "a box's size", 1, BOX_MAX, &box));
        map.axes[map.rank - 1 - a] = (TensorMapAxis){
            tensor.axes[a].size, tensor.axes[a].stride * type_size(tensor.type), (uint32_t)box, 1};
    }
    if (check_map(&map, &tensor))
        return MISTAKE(argument->place, "'%s' can't go through the tensor map '%s': %s",
                       tensor.name, spec->name, failure_message());
    APPEND(pool, plan->tensor_maps, plan->tensor_map_count, map);
    return STATUS_OK;
}
