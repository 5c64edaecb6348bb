// Reads the `mesh`, and the steps that are collectives.
#include <string.h>

#include "aot/manifest/read/sections.h"
#include "aot/manifest/read/step_kinds.h"

Status mesh_read(const Scope *scope, const Item *root) {
    Manifest *manifest = scope->manifest;
    const Item *axes = item_member(root, "mesh");
    if (!axes) return STATUS_OK;
    if (axes->kind != ITEM_LIST || axes->count < 1 || axes->count > MESH_AXES_MAX)
        return MISTAKE(
            axes->place,
            "mesh lists from 1 to %d axes, the slowest first, as in [data: 4, tensor: 2]",
            MESH_AXES_MAX);
    for (size_t i = 0; i < axes->count; i++) {
        const Item *item = axes->items[i];
        if (item->kind != ITEM_MAPPING || item->count != 1)
            return MISTAKE(item->place,
                           "an axis of the mesh is a name and a size, as in `data: 4`");
        const Member member = item->members[0];
        MeshAxisSpec axis = {.name = member.name->text};
        TRY(manifest_check_name(member.name, "an axis of the mesh"));
        for (size_t k = 0; k < i; k++)
            if (strcmp(manifest->mesh[k].name, axis.name) == 0)
                return MISTAKE(item->place, "the mesh has two axes named '%s'", axis.name);
        TRY(scope_expression(scope, member.value, "an axis's size", &axis.size));
        APPEND(scope->pool, manifest->mesh, manifest->mesh_axis_count, axis);
    }
    return STATUS_OK;
}

static Status read_axis(const Scope *scope, Cursor *cursor, void *context) {
    CollectiveSpec *spec = context;
    const Manifest *manifest = scope->manifest;
    const Place place = cursor_place(cursor);
    const char *name, *names[MESH_AXES_MAX + 1] = {NULL};
    uint32_t axis;
    for (size_t i = 0; i < manifest->mesh_axis_count; i++) names[i] = manifest->mesh[i].name;
    TRY(cursor_name(cursor, "an axis of the mesh", &name));
    TRY(choice_find(place, "axis of the mesh", name, names, &axis));
    for (size_t i = 0; i < spec->along_count; i++)
        if (spec->along[i] == axis) return MISTAKE(place, "along names '%s' twice", name);
    APPEND(scope->pool, spec->along, spec->along_count, axis);
    NEED(spec->group = spec->group ? pool_format(scope->pool, "%s_%s", spec->group, name) : name);
    return STATUS_OK;
}

Status ranks_read(const Scope *scope, const Item *mapping, CollectiveSpec *spec) {
    const Manifest *manifest = scope->manifest;
    const Item *item = item_member(mapping, "communicator"), *along = item_member(mapping, "along");
    spec->communicator = WORLD;
    if (item) {
        TRY(item_expect(item, ITEM_SCALAR, "communicator"));
        TRY(at_place(item->place, communicator_name_check(item->text)));
        spec->communicator = item->text;
    }
    const Field *size = communicator_size_field(manifest, manifest->fields, spec->communicator);
    if (size && size->kind != FIELD_DIM)
        return MISTAKE((item ? item : mapping)->place,
                       "'%s' is the size of communicator '%s'; move it from config to dims",
                       size->name, spec->communicator);
    if (!along) return STATUS_OK;
    if (manifest->mesh_axis_count == 0)
        return MISTAKE(along->place, "along names axes of the mesh, and there is none; add one, as "
                                     "in `mesh: [data: 4, tensor: 2]`");
    return scope_read_list(scope, along, "along", "name an axis of the mesh", read_axis, spec);
}

static Status read_peer(const Scope *scope, Cursor *cursor, void *context) {
    CollectiveSpec *spec = context;
    const Expression *peer;
    TRY(expression_parse(cursor, &peer));
    APPEND(scope->pool, spec->peers, spec->peer_count, peer);
    return STATUS_OK;
}

static Status read_messages(const Scope *scope, const Item *item, const Item *sides, Step *step) {
    CollectiveSpec *spec = &step->collective;
    const Item *peers = item_member(item, "peers"), *shifts = item_member(item, "shifts");
    TRY(scope_read_list(scope, sides, "send_receive", "give `in a` to send, or `out b` to receive",
                        scope_read_argument, step));
    for (size_t i = 0; i < step->argument_count; i++)
        if (step->arguments[i].use > USE_OUT)
            return MISTAKE(step->arguments[i].place,
                           "send_receive takes only `in a` to send, and `out b` to receive");
    if (!peers == !shifts)
        return MISTAKE(step->place, "send_receive needs either `peers` or `shifts`");
    spec->has_shifts = shifts != NULL;
    const char *key = shifts ? "shifts" : "peers";
    const Item *list = shifts ? shifts : peers;
    TRY(scope_read_list(scope, list, key, "give one for each tensor", read_peer, spec));
    if (spec->peer_count == step->argument_count) return STATUS_OK;
    return MISTAKE(list->place, "%s has %zu, for %zu tensors; give one for each", key,
                   spec->peer_count, step->argument_count);
}

static Status read_counts(const Scope *scope, const Item *item, Step *step) {
    CollectiveSpec *spec = &step->collective;
    const Item *sends = item_member(item, "send_counts");
    if (!sends != !item_member(item, "receive_counts"))
        return MISTAKE(step->place, "give both send_counts and receive_counts, or neither");
    if (!sends) return STATUS_OK;
    Scope inner = *scope;
    spec->peer_field = scope->field_count;
    TRY(scope_add_value(&inner, sends->place, PEER_NAME));
    TRY(scope_optional(&inner, item, "send_counts", &spec->send_counts));
    return scope_optional(&inner, item, "receive_counts", &spec->receive_counts);
}

static Status read_reduction(const Scope *scope, const Item *item, Step *step) {
    CollectiveSpec *spec = &step->collective;
    TRY(manifest_choice(item, "reduction", reduction_names, &spec->reduction));
    TRY(scope_optional(scope, item, "factor", &spec->factor));
    if (!spec->factor == (spec->reduction != REDUCE_PREMULTIPLIED_SUM)) return STATUS_OK;
    return MISTAKE(step->place,
                   "`factor` and `reduction: premultiplied_sum` go together; give both");
}

Status collective_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    Manifest *manifest = scope->manifest;
    manifest->has_collectives = true;
    Step step = {.kind = STEP_COLLECTIVE};
    CollectiveSpec *spec = &step.collective;
    const Item *sides;
    while (!(sides = item_member(item, collective_names[spec->kind]))) spec->kind++;
    step.place = sides->place;
    if (spec->kind == COLLECTIVE_SEND_RECEIVE)
        TRY(read_messages(scope, item, sides, &step));
    else
        TRY(scope_read_sides(scope, sides, collective_names[spec->kind],
                             collective_form(spec->kind), !collective_needs_ranks(spec->kind),
                             &step));
    TRY(ranks_read(scope, item, spec));
    TRY(read_reduction(scope, item, &step));
    TRY(read_counts(scope, item, &step));
    TRY(scope_optional(scope, item, "root", &spec->root));
    if (collective_needs_ranks(spec->kind) && !spec->group &&
        !communicator_size_field(manifest, manifest->fields, spec->communicator))
        return MISTAKE(step.place,
                       "the shapes of %s depend on the number of ranks; add the dim "
                       "%s" SIZE_DIM_SUFFIX ", as in [2, 4, 8], and use it in them",
                       collective_names[spec->kind], spec->communicator);
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}
