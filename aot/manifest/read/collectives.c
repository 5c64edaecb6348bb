// Reads the steps `all_reduce`, `reduce_scatter`, `all_gather` and `broadcast`.
#include "aot/manifest/read/step_kinds.h"

Status communicator_read(const Manifest *manifest, const Item *mapping, const char **name) {
    const Item *item = item_member(mapping, "communicator");
    *name = WORLD;
    if (item) {
        TRY(item_expect(item, ITEM_SCALAR, "communicator"));
        TRY(at_place(item->place, communicator_name_check(item->text)));
        *name = item->text;
    }
    const Field *size = communicator_size_field(manifest, manifest->fields, *name);
    if (size && size->kind != FIELD_DIM)
        return MISTAKE((item ? item : mapping)->place,
                       "'%s' is the size of communicator '%s'; move it from config to dims",
                       size->name, *name);
    return STATUS_OK;
}

Status collective_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    Manifest *manifest = scope->manifest;
    manifest->has_collectives = true;
    Step step = {.kind = STEP_COLLECTIVE};
    CollectiveSpec *spec = &step.collective;
    const Item *sides;
    while (!(sides = item_member(item, collective_names[spec->kind]))) spec->kind++;
    step.place = sides->place;
    TRY(scope_read_sides(scope, sides, collective_names[spec->kind], collective_form(spec->kind),
                         !collective_has_pieces(spec->kind), &step));
    TRY(communicator_read(manifest, item, &spec->communicator));
    TRY(manifest_choice(item, "reduction", reduction_names, &spec->reduction));
    TRY(scope_optional(scope, item, "root", &spec->root));
    if (collective_has_pieces(spec->kind) &&
        !communicator_size_field(manifest, manifest->fields, spec->communicator))
        return MISTAKE(step.place,
                       "the shapes of %s depend on the number of ranks; add the dim "
                       "%s" SIZE_DIM_SUFFIX ", as in [2, 4, 8], and use it in them",
                       collective_names[spec->kind], spec->communicator);
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}
