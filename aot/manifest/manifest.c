#include "aot/manifest/manifest.h"

#include <string.h>

#include "aot/manifest/options.h"
#include "aot/manifest/scope.h"
#include "aot/manifest/tensor_maps.h"
#include "aot/passes/choice.h"

Status manifest_cursor(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                       Cursor *cursor) {
    TRY(item_expect(item, ITEM_SCALAR, what));
    *cursor = (Cursor){.pool = pool,
                       .scalar = item,
                       .at = item->text,
                       .fields = manifest->fields,
                       .field_count = manifest->field_count,
                       .derived = manifest->derived};
    return STATUS_OK;
}

Status manifest_expression(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                           const Expression **expression) {
    Cursor cursor;
    TRY(manifest_cursor(pool, manifest, item, what, &cursor));
    TRY(condition_parse(&cursor, expression));
    return cursor_expect_end(&cursor);
}

int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

Status manifest_check_name(const Item *name, const char *what) {
    if (is_identifier(name->text) && strlen(name->text) <= NAME_LENGTH_MAX) return STATUS_OK;
    return MISTAKE(
        name->place,
        "'%.120s' can't name %s; use up to %d letters, digits and '_', not starting with a digit",
        name->text, what, NAME_LENGTH_MAX);
}

Status manifest_choice(const Item *mapping, const char *key, const char *const *names,
                       uint32_t *index) {
    const Item *item = item_member(mapping, key);
    if (!item) return STATUS_OK;
    TRY(item_expect(item, ITEM_SCALAR, key));
    return choice_find(item->place, key, item->text, names, index);
}

static Status read_derived(Pool *pool, const Item *mapping, Manifest *manifest) {
    if (item_is_null(mapping)) return STATUS_OK;
    TRY(item_expect(mapping, ITEM_MAPPING, "derived"));
    Scope scope = scope_of(pool, manifest);
    NEW(pool, manifest->derived, 1);
    DerivedValues *values = manifest->derived;
    for (size_t i = 0; i < mapping->count; i++) {
        const Member member = mapping->members[i];
        TRY(scope_check_value(&scope, member.name->place, member.name->text));
        APPEND(pool, values->items, values->count,
               (Derived){.name = member.name->text, .item = member.value});
    }
    for (size_t i = 0; i < values->count; i++) {
        Cursor cursor;
        TRY(manifest_cursor(pool, manifest, values->items[i].item, "a derived value", &cursor));
        TRY(derived_read(&cursor, &values->items[i]));
    }
    return STATUS_OK;
}

Status manifest_read(Pool *pool, const char *path, Manifest *manifest) {
    static const char *const keys[] = {
        "name",    "dims",      "config",  "arch",        "include", "kernels",
        "buffers", "gradients", "graphs",  "schedule",    "derived", "layers",
        "parts",   "routines",  "globals", "tensor_maps", NULL};
    *manifest = (Manifest){.path = path};
    const Item *root, *name;
    TRY(document_read(pool, path, &root));
    TRY(item_expect_members(root, "a manifest", keys));
    TRY(item_require(root, "a manifest", "name", &name));
    TRY(item_expect(name, ITEM_SCALAR, "name"));
    TRY(at_place(name->place, program_name_check(name->text)));
    manifest->name = name->text;
    TRY(manifest_read_values(pool, root, manifest));
    TRY(read_derived(pool, item_member(root, "derived"), manifest));
    TRY(manifest_read_kernels(pool, root, manifest));
    TRY(tensor_maps_read(pool, item_member(root, "tensor_maps"), manifest));
    TRY(manifest_read_layers(pool, root, manifest));
    TRY(manifest_read_gradients(pool, root, manifest));
    TRY(manifest_read_graphs(pool, root, manifest));
    return options_read(pool, item_member(root, "schedule"), manifest);
}
