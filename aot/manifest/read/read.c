#include "aot/manifest/read/read.h"

#include "aot/manifest/read/sections.h"
#include "aot/manifest/read/values.h"

static Status read_derived(const Scope *scope, const Item *root) {
    const Item *mapping;
    TRY(optional_mapping(root, "derived", &mapping));
    NEW(scope->pool, scope->manifest->derived, 1);
    DerivedValues *values = scope->manifest->derived;
    for (size_t i = 0; i < mapping->count; i++) {
        const Member member = mapping->members[i];
        TRY(scope_check_value(scope, member.name->place, member.name->text));
        APPEND(scope->pool, values->items, values->count,
               (Derived){.name = member.name->text, .item = member.value});
    }
    for (size_t i = 0; i < values->count; i++) {
        Cursor cursor;
        TRY(scope_cursor(scope, values->items[i].item, "a derived value", &cursor));
        TRY(derived_read(&cursor, &values->items[i]));
    }
    return STATUS_OK;
}

Status manifest_read(Pool *pool, const char *path, Manifest *manifest) {
    static const char *const keys[] = {
        "name",    "dims",      "config",  "arch",        "include", "kernels",
        "buffers", "gradients", "graphs",  "schedule",    "derived", "layers",
        "parts",   "routines",  "globals", "tensor_maps", "mesh",    NULL};
    *manifest = (Manifest){.path = path};
    const Item *root, *name;
    TRY(document_read(pool, path, &root));
    TRY(item_expect_members(root, "a manifest", keys));
    TRY(item_require_as(root, "a manifest", "name", ITEM_SCALAR, &name));
    TRY(at_place(name->place, program_name_check(name->text)));
    manifest->name = name->text;
    // Each section can name what the sections before it declare.
    TRY(values_read(pool, root, manifest));
    const Scope scope = scope_of(pool, manifest);
    TRY(read_derived(&scope, root));
    TRY(mesh_read(&scope, root));
    TRY(kernels_read(&scope, root));
    TRY(tensor_maps_read(&scope, root));
    TRY(layers_read(&scope, root));
    TRY(gradients_read(&scope, root));
    TRY(graphs_read(&scope, root));
    TRY(gradients_check_synced(manifest));
    return schedule_read(&scope, root);
}
