#include "aot/manifest/tensor_maps.h"

#include <inttypes.h>

#include "aot/manifest/scope.h"

// cuTensorMapEncodeTiled's rules.
enum { BOX_MAX = 256, TMA_ALIGNMENT = 16 };

static Status read_size(const Scope *scope, Cursor *cursor, void *context) {
    TensorMapSpec *map = context;
    const Expression *size;
    if (map->rank == TENSOR_MAP_RANK_MAX)
        return MISTAKE(cursor_place(cursor), "a box has at most %d sizes", TENSOR_MAP_RANK_MAX);
    TRY(expression_parse(cursor, &size));
    APPEND(scope->pool, map->box, map->rank, size);
    return STATUS_OK;
}

Status tensor_maps_read(Pool *pool, const Item *mapping, Manifest *manifest) {
    static const char *const keys[] = {"box", "swizzle", "promotion", "fill", NULL};
    static const char *const fills[] = {"zero", "nan", NULL};
    const Scope scope = scope_of(pool, manifest);
    if (item_is_null(mapping)) return STATUS_OK;
    TRY(item_expect(mapping, ITEM_MAPPING, "tensor_maps"));
    for (size_t i = 0; i < mapping->count; i++) {
        const Item *item = mapping->members[i].value, *box;
        TensorMapSpec map = {.name = mapping->members[i].name->text};
        TRY(manifest_check_name(mapping->members[i].name, "a tensor map"));
        TRY(item_expect_members(item, "a tensor map", keys));
        TRY(item_require(item, "a tensor map", "box", &box));
        TRY(scope_read_list(&scope, box, "box", "give a size for each axis", read_size, &map));
        TRY(scope_optional(&scope, item, "swizzle", &map.swizzle));
        TRY(scope_optional(&scope, item, "promotion", &map.promotion));
        TRY(manifest_choice(item, "fill", fills, &map.fill));
        APPEND(pool, manifest->tensor_maps, manifest->tensor_map_count, map);
    }
    return STATUS_OK;
}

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

// The driver numbers none as 0, and then `least` bytes, twice that and four times.
static Status read_step(const Expression *expression, const Field *fields, const char *what,
                        int64_t least, uint32_t *number) {
    int64_t bytes = 0;
    if (expression) TRY(expression_integer(expression, fields, what, 0, 4 * least, &bytes));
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

Status tensor_map_lower(Pool *pool, const Argument *argument, Address address, const Field *fields,
                        Plan *plan) {
    const TensorMapSpec *spec = argument->map;
    const Tensor tensor = view_as_tensor(argument->view, &plan->tensors[argument->tensor]);
    TensorMap map = {address, driver_type(tensor.type), .fill = spec->fill, .rank = spec->rank};
    if (tensor.rank != spec->rank)
        return MISTAKE(argument->place,
                       "this is %s, and the box of '%s' has %zu size%s; give one for each axis",
                       tensor_show(pool, &tensor), spec->name, spec->rank,
                       spec->rank == 1 ? "" : "s");
    TRY(read_step(spec->swizzle, fields, "swizzle", 32, &map.swizzle));
    TRY(read_step(spec->promotion, fields, "promotion", 64, &map.promotion));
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
