#include "aot/manifest/collectives.h"

#include <inttypes.h>
#include <stdio.h>

// The field NAME_size, or NULL.
static const Field *size_field(const Manifest *manifest, const Field *fields, const char *name) {
    char dim[NAME_LENGTH_MAX + 1];
    snprintf(dim, sizeof dim, "%s" SIZE_DIM_SUFFIX, name);
    return field_find(fields, manifest->field_count, dim);
}

Status communicator_read(const Manifest *manifest, const Item *mapping, const char **name) {
    const Item *item = item_member(mapping, "communicator");
    *name = WORLD;
    if (item) {
        TRY(item_expect(item, ITEM_SCALAR, "communicator"));
        TRY(at_place(item->place, communicator_name_check(item->text)));
        *name = item->text;
    }
    const Field *size = size_field(manifest, manifest->fields, *name);
    if (size && size->kind != FIELD_DIM)
        return MISTAKE((item ? item : mapping)->place,
                       "'%s' is the size of communicator '%s'; move it from config to dims",
                       size->name, *name);
    return STATUS_OK;
}

static const char *form_of(uint32_t kind) {
    return collective_has_pieces(kind) ? "`in a, out b`" : "`inout a` or `in a, out b`";
}

Status collective_check_sides(const Tensor *tensors, const Step *step) {
    const char *name = collective_names[step->collective.kind];
    const Argument *sides = step->arguments;
    for (size_t i = 0; i < step->argument_count; i++)
        if (!view_is_dense(sides[i].view))
            return MISTAKE(sides[i].place, "this slice has gaps, and %s takes none; copy it first",
                           name);
    if (step->argument_count == 1) return STATUS_OK;
    const Tensor *from = &tensors[sides[0].tensor], *to = &tensors[sides[1].tensor];
    if (from == to && views_overlap(sides[0].view, sides[1].view))
        return MISTAKE(sides[1].place, "'%s' is on both sides; %s takes %s", to->name, name,
                       form_of(step->collective.kind));
    if (from->type != to->type)
        return MISTAKE(sides[1].place, "'%s' is %s and '%s' is %s; a collective converts nothing",
                       from->name, type_names[from->type], to->name, type_names[to->type]);
    return STATUS_OK;
}

Status collective_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    const Manifest *manifest = scope->manifest;
    Step step = {.kind = STEP_COLLECTIVE};
    CollectiveSpec *spec = &step.collective;
    const Item *sides, *root = item_member(item, "root");
    while (!(sides = item_member(item, collective_names[spec->kind]))) spec->kind++;
    step.place = sides->place;
    TRY(scope_read_sides(scope, sides, collective_names[spec->kind], form_of(spec->kind),
                         !collective_has_pieces(spec->kind), &step));
    TRY(communicator_read(manifest, item, &spec->communicator));
    TRY(manifest_choice(item, "reduction", reduction_names, &spec->reduction));
    if (root) TRY(scope_expression(scope, root, "root", &spec->root));
    if (collective_has_pieces(spec->kind) &&
        !size_field(manifest, manifest->fields, spec->communicator))
        return MISTAKE(step.place,
                       "the shapes of %s depend on the number of ranks; add the dim "
                       "%s" SIZE_DIM_SUFFIX ", as in [2, 4, 8], and use it in them",
                       collective_names[spec->kind], spec->communicator);
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

static Status count_elements(Pool *pool, const Step *step, const Plan *plan,
                             Collective *collective) {
    const Tensor from = view_as_tensor(step->arguments[0].view,
                                       &plan->tensors[collective->from.index]),
                 to = view_as_tensor(step->arguments[step->argument_count - 1].view,
                                     &plan->tensors[collective->to.index]);
    const bool is_gather = collective->kind == COLLECTIVE_ALL_GATHER;
    const Tensor *piece = is_gather ? &from : &to, *whole = is_gather ? &to : &from;
    const uint64_t pieces = collective_has_pieces(collective->kind) ? collective->ranks : 1;
    collective->type = from.type;
    collective->count = tensor_bytes(piece) / type_size(from.type);
    uint64_t total;
    if (!__builtin_mul_overflow(collective->count, pieces, &total) &&
        total == tensor_bytes(whole) / type_size(from.type))
        return STATUS_OK;
    const Status status = MISTAKE(step->place, "'%s' is %s and '%s' is %s; ", whole->name,
                                  tensor_show(pool, whole), piece->name, tensor_show(pool, piece));
    if (collective_has_pieces(collective->kind))
        failure_append("with %u ranks, the first must have exactly %u times the elements of the "
                       "second, so pad it if need be",
                       collective->ranks, collective->ranks);
    else
        failure_append("%s needs as many elements in each", collective_names[collective->kind]);
    return status;
}

Status collective_lower(Pool *pool, const Manifest *manifest, const Field *fields, const Step *step,
                        const Plan *plan, Address from, Address to, const PlacedBucket *bucket,
                        Node *node) {
    const CollectiveSpec *spec = &step->collective;
    const Field *size = size_field(manifest, fields, spec->communicator);
    if (size && (size->value.integer < 1 || size->value.integer > RANKS_MAX))
        return MISTAKE(step->place, "%s is %" PRId64 "; a communicator has from 1 to %d ranks",
                       size->name, size->value.integer, RANKS_MAX);
    const int64_t ranks = size ? size->value.integer : 0;
    int64_t root = 0;
    if (spec->root)
        TRY(expression_integer(spec->root, fields, "root", 0, (size ? ranks : RANKS_MAX) - 1,
                               &root));
    Collective collective = {.kind = spec->kind,
                             .communicator = spec->communicator,
                             .from = from,
                             .to = to,
                             .reduction = spec->reduction,
                             .root = (uint32_t)root,
                             .ranks = (uint32_t)ranks};
    if (bucket) {
        collective.type =
            from.kind == ADDRESS_REGION ? bucket->type : plan->tensors[from.index].type;
        collective.count = bucket->length;
    } else {
        TRY(count_elements(pool, step, plan, &collective));
    }
    return at_place(step->place, collective_to_node(pool, &collective, node));
}
