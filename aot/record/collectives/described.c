#include "aot/record/collectives/described.h"

#include <string.h>

#include "aot/record/state.h"

static Status read_operation(const megaaot_collective *given, Collective *collective) {
    // The kinds, and then two short names for an all-reduce in the order of Reduction.
    const char *operations[COLLECTIVE_KIND_COUNT + 3] = {[COLLECTIVE_KIND_COUNT] = "sum",
                                                         "average"};
    uint32_t index;
    for (size_t i = 0; i < COLLECTIVE_KIND_COUNT; i++) operations[i] = collective_names[i];
    TRY(find_word(operations, "operation", given->operation, &index));
    if (index < COLLECTIVE_KIND_COUNT)
        collective->kind = index;
    else
        collective->reduction = index - COLLECTIVE_KIND_COUNT;
    if (!given->reduction) return STATUS_OK;
    if (!collective_reduces(index))
        return FAILURE(STATUS_INVALID,
                       "'%s' takes no reduction; that is for all_reduce and reduce_scatter",
                       given->operation);
    return find_word(reduction_names, "reduction", given->reduction, &collective->reduction);
}

// A member that doesn't apply would otherwise be dropped in silence.
static Status check_unused(const megaaot_collective *given, const Collective *collective) {
    const uint32_t kind = collective->kind;
    const bool has_sides = given->data || given->bytes || given->source || given->source_bytes;
    const char *unused = NULL;
    if (given->root && kind != COLLECTIVE_BROADCAST) unused = "root";
    if ((given->factor != 0 || given->factor_data) && !collective_has_factor(collective))
        unused = "factor";
    if ((given->send_counts || given->receive_counts) && kind != COLLECTIVE_ALL_TO_ALL)
        unused = "counts";
    if (given->message_count && kind != COLLECTIVE_SEND_RECEIVE) unused = "messages";
    if (has_sides && kind == COLLECTIVE_SEND_RECEIVE) unused = "data or source";
    if (!unused) return STATUS_OK;
    return FAILURE(STATUS_INVALID, "this %s takes no %s; leave that zero", collective_names[kind],
                   unused);
}

// A negative number becomes one that is too large, which the checks refuse.
static Status read_group(Pool *pool, const megaaot_group *given, RankGroup *group) {
    if (!given->name || !given->sizes || !given->strides)
        return FAILURE(STATUS_INVALID, "a group needs a name, sizes and strides");
    NEED(group->name = pool_string(pool, given->name));
    group->mesh_ranks = (uint32_t)given->mesh_ranks;
    group->axis_count = (uint32_t)given->axis_count;
    for (uint32_t i = 0; i < group->axis_count && i < MESH_AXES_MAX; i++)
        group->axes[i] = (MeshAxis){(uint32_t)given->sizes[i], (uint32_t)given->strides[i]};
    return group_check_axes(group);
}

static Status read_ranks(Pool *pool, const megaaot_collective *given, Collective *collective) {
    const char *name = collective_names[collective->kind];
    collective->ranks = (uint32_t)given->ranks;
    if (given->group) TRY(read_group(pool, given->group, &collective->group));
    if (given->group && !given->ranks) collective->ranks = group_size(&collective->group);
    if (collective->ranks > RANKS_MAX)
        return FAILURE(STATUS_INVALID, "%s can't span %d ranks", name, given->ranks);
    if (!collective->ranks && collective_needs_ranks(collective->kind))
        return FAILURE(STATUS_INVALID, "%s depends on the number of ranks; give `group` or `ranks`",
                       name);
    return STATUS_OK;
}

static Status read_messages(Pool *pool, const megaaot_collective *given, Collective *collective) {
    const int ranks = (int)collective->ranks;
    if (given->message_count && !given->messages)
        return FAILURE(STATUS_INVALID, "the messages of send_receive are NULL");
    for (size_t i = 0; i < given->message_count; i++) {
        const megaaot_message *one = &given->messages[i];
        const int peer = one->is_shift ? (one->peer % ranks + ranks) % ranks : one->peer;
        if (one->bytes && !one->data)
            return FAILURE(STATUS_INVALID, "the data of message %zu is NULL", i);
        if (one->bytes)
            APPEND(pool, collective->messages, collective->message_count,
                   (Message){one->is_send != 0, one->is_shift != 0, (uint32_t)peer,
                             LIVE_ADDRESS(one->data), one->bytes});
    }
    return STATUS_OK;
}

static Status count_elements(size_t bytes, uint32_t type, uint64_t *count) {
    *count = bytes / type_size(type);
    if (bytes % type_size(type) == 0) return STATUS_OK;
    return FAILURE(STATUS_INVALID, "%zu bytes are not a whole number of %s", bytes,
                   type_names[type]);
}

static Status read_sides(Pool *pool, const megaaot_collective *given, Collective *collective) {
    const char *name = collective_names[collective->kind];
    const bool has_source = given->source || given->source_bytes;
    const size_t source_bytes = has_source ? given->source_bytes : given->bytes;
    uint64_t from_count, to_count;
    collective->from = LIVE_ADDRESS(has_source ? given->source : given->data);
    collective->to = LIVE_ADDRESS(given->data);
    if ((given->bytes && !given->data) || (given->source_bytes && !given->source))
        return FAILURE(STATUS_INVALID, "the data or the source of %s is NULL", name);
    TRY(count_elements(source_bytes, collective->type, &from_count));
    TRY(count_elements(given->bytes, collective->type, &to_count));
    if (!given->send_counts != !given->receive_counts)
        return FAILURE(STATUS_INVALID,
                       "give all_to_all both send_counts and receive_counts, or neither");
    if (given->send_counts)
        return collective_split(pool, collective, given->send_counts, from_count,
                                given->receive_counts, to_count);
    collective->count = collective->kind == COLLECTIVE_ALL_GATHER   ? from_count
                        : collective->kind == COLLECTIVE_ALL_TO_ALL ? to_count / collective->ranks
                                                                    : to_count;
    if (collective_from_bytes(collective) == source_bytes &&
        collective_to_bytes(collective) == given->bytes)
        return STATUS_OK;
    failure_set(0, "%s can't read %zu bytes and write %zu; ", name, source_bytes, given->bytes);
    if (collective_has_pieces(collective->kind))
        failure_append("the whole must be %u times the piece", collective->ranks);
    else if (collective->kind == COLLECTIVE_ALL_TO_ALL)
        failure_append("both must be the same %u equal pieces, or else give counts",
                       collective->ranks);
    else
        failure_append("give both one size");
    return STATUS_INVALID;
}

Status collective_from_public(Pool *pool, const megaaot_collective *given, size_t given_size,
                              Collective *collective) {
    megaaot_collective whole = {0};
    if (given_size < sizeof whole && given_size != offsetof(megaaot_collective, source))
        return FAILURE(STATUS_INVALID, "collective_size must be sizeof(megaaot_collective)");
    memcpy(&whole, given, given_size < sizeof whole ? given_size : sizeof whole);
    *collective = (Collective){
        .communicator = pool_string(pool, whole.communicator ? whole.communicator : WORLD),
        .root = (uint32_t)whole.root,
        .factor = {whole.factor_data != NULL, LIVE_ADDRESS(whole.factor_data), whole.factor}};
    NEED(collective->communicator);
    TRY(read_operation(&whole, collective));
    TRY(find_word(type_names, "type", whole.type, &collective->type));
    TRY(check_unused(&whole, collective));
    TRY(read_ranks(pool, &whole, collective));
    TRY(collective->kind == COLLECTIVE_SEND_RECEIVE ? read_messages(pool, &whole, collective)
                                                    : read_sides(pool, &whole, collective));
    return collective_check(collective);
}
