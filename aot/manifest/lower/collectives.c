// Makes the node of a collective step, or of a bucket's all-reduce.
#include "aot/manifest/lower/nodes.h"
#include <inttypes.h>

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

Status collective_lower(const Lowering *lowering, const Step *step, Node *node) {
    const PlacedBucket *bucket = lowering->bucket;
    const CollectiveSpec *spec = &step->collective;
    const Field *size =
        communicator_size_field(lowering->manifest, lowering->fields, spec->communicator);
    if (size && (size->value.integer < 1 || size->value.integer > RANKS_MAX))
        return MISTAKE(step->place, "%s is %" PRId64 "; a communicator has from 1 to %d ranks",
                       size->name, size->value.integer, RANKS_MAX);
    const int64_t ranks = size ? size->value.integer : 0;
    int64_t root = 0;
    TRY(expression_integer(spec->root, lowering->fields, "root", 0, (size ? ranks : RANKS_MAX) - 1,
                           &root));
    Collective collective = {
        .kind = spec->kind,
        .communicator = spec->communicator,
        .from = lowering_address(lowering, &step->arguments[0]),
        .to = lowering_address(lowering, &step->arguments[step->argument_count - 1]),
        .reduction = spec->reduction,
        .root = (uint32_t)root,
        .ranks = (uint32_t)ranks};
    if (bucket) {
        collective.type = lowering_type(lowering, &step->arguments[0]);
        collective.count = bucket->length;
    } else {
        TRY(count_elements(lowering->pool, step, lowering->plan, &collective));
    }
    return at_place(step->place, collective_to_node(lowering->pool, &collective, node));
}
