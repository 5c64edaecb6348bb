// Makes the node of a collective step, or of a bucket's all-reduce.
#include <float.h>
#include <inttypes.h>

#include "aot/manifest/lower/nodes.h"

static Tensor tensor_of(const Plan *plan, const Argument *argument) {
    return view_as_tensor(argument->view, &plan->tensors[argument->tensor]);
}

static Status count_elements(Pool *pool, const Step *step, const Plan *plan,
                             Collective *collective) {
    const Tensor from = tensor_of(plan, &step->arguments[0]),
                 to = tensor_of(plan, &step->arguments[step->argument_count - 1]);
    const bool is_gather = collective->kind == COLLECTIVE_ALL_GATHER;
    const Tensor *piece = is_gather ? &from : &to, *whole = is_gather ? &to : &from;
    const uint64_t pieces = collective_has_pieces(collective->kind) ? collective->ranks : 1;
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

static Status lower_group(const Lowering *lowering, const Step *step, RankGroup *group) {
    const Manifest *manifest = lowering->manifest;
    const CollectiveSpec *spec = &step->collective;
    MeshAxis axes[MESH_AXES_MAX];
    int64_t ranks = 1;
    for (size_t i = manifest->mesh_axis_count; i-- > 0;) {
        int64_t size = 1;
        TRY(expression_integer(manifest->mesh[i].size, lowering->fields, manifest->mesh[i].name, 1,
                               RANKS_MAX / ranks, &size));
        axes[i] = (MeshAxis){(uint32_t)size, (uint32_t)ranks};
        ranks *= size;
    }
    *group = (RankGroup){spec->group, (uint32_t)ranks, .axis_count = (uint32_t)spec->along_count};
    for (size_t i = 0; i < spec->along_count; i++) group->axes[i] = axes[spec->along[i]];
    return STATUS_OK;
}

static Status lower_ranks(const Lowering *lowering, const Step *step, Collective *collective) {
    const Field *size =
        communicator_size_field(lowering->manifest, lowering->fields, collective->communicator);
    if (size && (size->value.integer < 1 || size->value.integer > RANKS_MAX))
        return MISTAKE(step->place, "%s is %" PRId64 "; a communicator has from 1 to %d ranks",
                       size->name, size->value.integer, RANKS_MAX);
    collective->ranks = size ? (uint32_t)size->value.integer : 0;
    if (!step->collective.group) return STATUS_OK;
    TRY(lower_group(lowering, step, &collective->group));
    if (size && collective->ranks != collective->group.mesh_ranks)
        return MISTAKE(step->place,
                       "the mesh has %u ranks, and %s is %u; its axes' sizes must multiply to that",
                       collective->group.mesh_ranks, size->name, collective->ranks);
    collective->ranks = group_size(&collective->group);
    return STATUS_OK;
}

static Status lower_messages(const Lowering *lowering, const Step *step, Collective *collective) {
    const CollectiveSpec *spec = &step->collective;
    const int64_t ranks = collective->ranks;
    for (size_t i = 0; i < step->argument_count; i++) {
        const Argument *argument = &step->arguments[i];
        const Tensor tensor = tensor_of(lowering->plan, argument);
        int64_t peer = 0;
        TRY(spec->has_shifts ? expression_integer(spec->peers[i], lowering->fields, "a shift",
                                                  -RANKS_MAX, RANKS_MAX, &peer)
                             : expression_integer(spec->peers[i], lowering->fields, "a peer", 0,
                                                  ranks - 1, &peer));
        APPEND(lowering->step_pool, collective->messages, collective->message_count,
               (Message){argument->use == USE_IN, spec->has_shifts,
                         (uint32_t)((peer % ranks + ranks) % ranks),
                         lowering_address(lowering, argument), tensor_bytes(&tensor)});
    }
    return STATUS_OK;
}

// An all-to-all whose pieces the manifest gives, one for each value of `peer`.
static Status split_by_counts(const Lowering *lowering, const Step *step, Collective *collective) {
    const CollectiveSpec *spec = &step->collective;
    Pool *pool = lowering->step_pool;
    uint64_t *sends, *receives;
    Field *fields;
    NEW(pool, sends, collective->ranks);
    NEW(pool, receives, collective->ranks);
    TRY(fields_extend(pool, lowering->fields, spec->peer_field, 1, &fields));
    for (uint32_t peer = 0; peer < collective->ranks; peer++) {
        int64_t send = 0, receive = 0;
        fields[spec->peer_field] = (Field){FIELD_DIM, PEER_NAME, value_int(peer)};
        TRY(expression_integer(spec->send_counts, fields, "send_counts", 0, INT64_MAX, &send));
        TRY(expression_integer(spec->receive_counts, fields, "receive_counts", 0, INT64_MAX,
                               &receive));
        sends[peer] = (uint64_t)send;
        receives[peer] = (uint64_t)receive;
    }
    return at_place(step->place,
                    collective_split(pool, collective, sends, view_count(step->arguments[0].view),
                                     receives, view_count(step->arguments[1].view)));
}

static Status lower_sides(const Lowering *lowering, const Step *step, Collective *collective) {
    collective->from = lowering_address(lowering, &step->arguments[0]);
    collective->to = lowering_address(lowering, &step->arguments[step->argument_count - 1]);
    if (lowering->bucket) {
        collective->count = lowering->bucket->length;
        return STATUS_OK;
    }
    if (step->collective.send_counts) return split_by_counts(lowering, step, collective);
    TRY(count_elements(lowering->pool, step, lowering->plan, collective));
    if (collective->kind != COLLECTIVE_ALL_TO_ALL) return STATUS_OK;
    if (collective->count % collective->ranks)
        return MISTAKE(step->place,
                       "%" PRIu64 " elements don't make %u equal pieces; pad them, or give "
                       "send_counts and receive_counts",
                       collective->count, collective->ranks);
    collective->count /= collective->ranks;
    return STATUS_OK;
}

Status collective_lower(const Lowering *lowering, const Step *step, Node *node) {
    const CollectiveSpec *spec = &step->collective;
    Collective collective = {.kind = spec->kind,
                             .communicator = spec->communicator,
                             .type = lowering_type(lowering, &step->arguments[0]),
                             .reduction = spec->reduction};
    int64_t root = 0;
    TRY(lower_ranks(lowering, step, &collective));
    TRY(expression_integer(spec->root, lowering->fields, "root", 0,
                           (collective.ranks ? collective.ranks : RANKS_MAX) - 1, &root));
    collective.root = (uint32_t)root;
    TRY(expression_real(spec->factor, lowering->fields, "factor", -FLT_MAX, FLT_MAX,
                        &collective.factor.value));
    TRY(spec->kind == COLLECTIVE_SEND_RECEIVE ? lower_messages(lowering, step, &collective)
                                              : lower_sides(lowering, step, &collective));
    return at_place(step->place, collective_to_node(lowering->pool, &collective, node));
}
