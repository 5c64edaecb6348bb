#include "aot/manifest/collectives.h"

#include <inttypes.h>
#include <stdio.h>

static bool has_pieces(uint32_t kind) {
    return kind == COLLECTIVE_REDUCE_SCATTER || kind == COLLECTIVE_ALL_GATHER;
}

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

static Status read_sides(Pool *pool, const Manifest *manifest, const Item *item, Step *step) {
    const uint32_t kind = step->collective.kind;
    const char *name = collective_names[kind];
    const char *form = has_pieces(kind) ? "`in a, out b`" : "`inout a` or `in a, out b`";
    Status status = STATUS_OK;
    if (item_count(item) == 0) return MISTAKE(item->place, "%s is empty; give %s", name, form);
    for (size_t i = 0; i < item_count(item) && !status; i++) {
        Cursor cursor;
        TRY(manifest_cursor(pool, manifest, item_at(item, i), name, &cursor));
        status = manifest_arguments(&cursor, manifest, step);
        if (!status) status = cursor_expect_end(&cursor);
    }
    if (status == STATUS_INVALID) failure_append(" (%s takes %s)", name, form);
    TRY(status);
    const Argument *sides = step->arguments;
    const bool is_in_place = step->argument_count == 1 && sides[0].use == USE_INOUT,
               is_apart =
                   step->argument_count == 2 && sides[0].use == USE_IN && sides[1].use == USE_OUT;
    if (!is_apart && (!is_in_place || has_pieces(kind)))
        return MISTAKE(step->place, "%s takes %s", name, form);
    if (is_in_place) return STATUS_OK;
    const TensorSpec *from = &manifest->tensors[sides[0].tensor],
                     *to = &manifest->tensors[sides[1].tensor];
    if (from == to)
        return MISTAKE(sides[1].place, "'%s' is on both sides; %s takes %s", to->name, name, form);
    if (from->type != to->type)
        return MISTAKE(sides[1].place, "'%s' is %s and '%s' is %s; a collective converts nothing",
                       from->name, type_names[from->type], to->name, type_names[to->type]);
    return STATUS_OK;
}

Status collective_read(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph) {
    Step step = {.kind = STEP_COLLECTIVE};
    CollectiveSpec *spec = &step.collective;
    const Item *sides, *root = item_member(item, "root");
    while (!(sides = item_member(item, collective_names[spec->kind]))) spec->kind++;
    step.place = sides->place;
    TRY(read_sides(pool, manifest, sides, &step));
    TRY(communicator_read(manifest, item, &spec->communicator));
    TRY(manifest_choice(item, "reduction", reduction_names, &spec->reduction));
    if (root) TRY(manifest_expression(pool, manifest, root, "root", &spec->root));
    if (has_pieces(spec->kind) && !size_field(manifest, manifest->fields, spec->communicator))
        return MISTAKE(step.place,
                       "the shapes of %s depend on the number of ranks; add the dim "
                       "%s" SIZE_DIM_SUFFIX ", as in [2, 4, 8], and use it in them",
                       collective_names[spec->kind], spec->communicator);
    APPEND(pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

static uint64_t element_count(const Tensor *tensor) {
    return tensor_bytes(tensor) / type_size(tensor->type);
}

static Status count_elements(Pool *pool, const Step *step, const Plan *plan,
                             Collective *collective) {
    const Tensor *from = &plan->tensors[collective->from.index],
                 *to = &plan->tensors[collective->to.index];
    const bool is_gather = collective->kind == COLLECTIVE_ALL_GATHER;
    const Tensor *piece = is_gather ? from : to, *whole = is_gather ? to : from;
    const uint64_t pieces = has_pieces(collective->kind) ? collective->ranks : 1;
    collective->type = from->type;
    collective->count = element_count(piece);
    uint64_t total;
    if (!__builtin_mul_overflow(collective->count, pieces, &total) && total == element_count(whole))
        return STATUS_OK;
    const Status status = MISTAKE(step->place, "'%s' is %s and '%s' is %s; ", whole->name,
                                  tensor_show(pool, whole), piece->name, tensor_show(pool, piece));
    if (has_pieces(collective->kind))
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
    if (from.kind == ADDRESS_REGION) {
        collective.type = bucket->type;
        collective.count = bucket->length;
    } else {
        TRY(count_elements(pool, step, plan, &collective));
    }
    return at_place(step->place, collective_to_node(pool, &collective, node));
}
