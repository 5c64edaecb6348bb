// Reads a manifest's `tensor_maps`, which say how TMA cuts a tensor into boxes.
#include "aot/manifest/read/sections.h"

static Status read_size(const Scope *scope, Cursor *cursor, void *context) {
    TensorMapSpec *map = context;
    const Expression *size;
    if (map->rank == TENSOR_MAP_RANK_MAX)
        return MISTAKE(cursor_place(cursor), "a box has at most %d sizes", TENSOR_MAP_RANK_MAX);
    TRY(expression_parse(cursor, &size));
    APPEND(scope->pool, map->box, map->rank, size);
    return STATUS_OK;
}

Status tensor_maps_read(const Scope *scope, const Item *root) {
    static const char *const keys[] = {"box", "swizzle", "promotion", "fill", NULL};
    static const char *const fills[] = {"zero", "nan", NULL};
    const Item *mapping;
    TRY(optional_mapping(root, "tensor_maps", &mapping));
    for (size_t i = 0; i < mapping->count; i++) {
        const Item *item = mapping->members[i].value, *box;
        TensorMapSpec map = {.name = mapping->members[i].name->text};
        TRY(manifest_check_name(mapping->members[i].name, "a tensor map"));
        TRY(item_expect_members(item, "a tensor map", keys));
        TRY(item_require(item, "a tensor map", "box", &box));
        TRY(scope_read_list(scope, box, "box", "give a size for each axis", read_size, &map));
        TRY(scope_optional(scope, item, "swizzle", &map.swizzle));
        TRY(scope_optional(scope, item, "promotion", &map.promotion));
        TRY(manifest_choice(item, "fill", fills, &map.fill));
        APPEND(scope->pool, scope->manifest->tensor_maps, scope->manifest->tensor_map_count, map);
    }
    return STATUS_OK;
}
