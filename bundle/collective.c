#include "bundle/collective.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/round.h"

const char *const collective_names[COLLECTIVE_KIND_COUNT + 1] = {
    "all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all", "send_receive", NULL};

const char *const reduction_names[REDUCTION_COUNT + 1] = {
    "sum", "average", "min", "max", "product", "premultiplied_sum", NULL};

bool collective_reduces(uint32_t kind) {
    return kind == COLLECTIVE_ALL_REDUCE || kind == COLLECTIVE_REDUCE_SCATTER;
}

bool collective_has_pieces(uint32_t kind) {
    return kind == COLLECTIVE_REDUCE_SCATTER || kind == COLLECTIVE_ALL_GATHER;
}

bool collective_needs_ranks(uint32_t kind) {
    return kind != COLLECTIVE_ALL_REDUCE && kind != COLLECTIVE_BROADCAST;
}

bool collective_has_factor(const Collective *collective) {
    return collective_reduces(collective->kind) &&
           collective->reduction == REDUCE_PREMULTIPLIED_SUM;
}

static uint64_t side_bytes(const Collective *collective, bool is_read) {
    const uint32_t kind = collective->kind;
    const bool is_whole = kind == COLLECTIVE_ALL_TO_ALL ||
                          kind == (is_read ? COLLECTIVE_REDUCE_SCATTER : COLLECTIVE_ALL_GATHER);
    const uint64_t pieces = is_whole ? collective->ranks : 1;
    uint64_t bytes;
    bool overflows =
        __builtin_mul_overflow(collective->count, pieces * type_size(collective->type), &bytes);
    for (size_t i = 0; i < collective->message_count; i++)
        if (collective->messages[i].is_send == is_read)
            overflows |= __builtin_add_overflow(bytes, collective->messages[i].bytes, &bytes);
    return overflows ? UINT64_MAX : bytes;
}

uint64_t collective_from_bytes(const Collective *collective) {
    return side_bytes(collective, true);
}

uint64_t collective_to_bytes(const Collective *collective) { return side_bytes(collective, false); }

// Whether `address` is among the bytes that begin at `start`.
static bool lies_in(Address address, Address start, uint64_t bytes) {
    return address.kind == start.kind && address.index == start.index &&
           address.offset >= start.offset && address.offset - start.offset < bytes;
}

bool collective_is_in_place(const Collective *collective) {
    return collective->kind != COLLECTIVE_SEND_RECEIVE &&
           (lies_in(collective->from, collective->to, collective_to_bytes(collective)) ||
            lies_in(collective->to, collective->from, collective_from_bytes(collective)));
}

uint32_t message_peer(const Collective *collective, const Message *message, uint32_t place) {
    return message->is_shift ? (place + message->peer) % collective->ranks : message->peer;
}

Status collective_buffers(Pool *pool, Collective *collective, CollectiveBuffer **buffers,
                          size_t *count) {
    NEW(pool, *buffers, collective->message_count + 3);
    CollectiveBuffer *next = *buffers;
    if (collective->kind != COLLECTIVE_SEND_RECEIVE) {
        *next++ = (CollectiveBuffer){&collective->from, collective_from_bytes(collective), false};
        *next++ = (CollectiveBuffer){&collective->to, collective_to_bytes(collective), true};
    }
    for (size_t i = 0; i < collective->message_count; i++) {
        Message *message = &collective->messages[i];
        *next++ = (CollectiveBuffer){&message->address, message->bytes, !message->is_send};
    }
    if (collective->factor.is_on_device)
        *next++ =
            (CollectiveBuffer){&collective->factor.address, type_size(collective->type), false};
    *count = (size_t)(next - *buffers);
    return STATUS_OK;
}

static Status split_side(Pool *pool, Collective *collective, bool is_send, const uint64_t *counts,
                         uint64_t total) {
    const uint32_t size = type_size(collective->type);
    Address at = is_send ? collective->from : collective->to;
    uint64_t used = 0;
    uint32_t peer = 0;
    for (; peer < collective->ranks && within(used, counts[peer], total); peer++) {
        if (counts[peer])
            APPEND(pool, collective->messages, collective->message_count,
                   (Message){is_send, false, peer, at, counts[peer] * size});
        at.offset += counts[peer] * size;
        used += counts[peer];
    }
    if (peer == collective->ranks && used == total) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "the %s_counts of all_to_all must add up to the %" PRIu64 " elements that it %s",
                   is_send ? "send" : "receive", total, is_send ? "reads" : "writes");
}

Status collective_split(Pool *pool, Collective *collective, const uint64_t *send_counts,
                        uint64_t from_count, const uint64_t *receive_counts, uint64_t to_count) {
    TRY(split_side(pool, collective, true, send_counts, from_count));
    TRY(split_side(pool, collective, false, receive_counts, to_count));
    collective->kind = COLLECTIVE_SEND_RECEIVE;
    collective->from = collective->to = (Address){0};
    collective->count = 0;
    return STATUS_OK;
}

static bool is_name(const char *name) {
    const size_t length =
        strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    return length && !name[length] && length <= NAME_LENGTH_MAX - strlen(SIZE_DIM_SUFFIX) &&
           (name[0] < '0' || name[0] > '9');
}

Status communicator_name_check(const char *name) {
    if (is_name(name)) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "'%s' can't name a communicator; use letters, digits and '_', as in '" WORLD "'",
                   name);
}

static Status check_group(const Collective *collective) {
    const RankGroup *group = &collective->group;
    if (!is_name(group->name))
        return FAILURE(STATUS_INVALID,
                       "'%s' can't name a group; use letters, digits and '_', as in 'tensor'",
                       group->name);
    TRY(group_check_axes(group));
    if (collective->ranks == group_size(group)) return STATUS_OK;
    return FAILURE(STATUS_INVALID, "%s is for %u ranks, and its group '%s' has %u",
                   collective_names[collective->kind], collective->ranks, group->name,
                   group_size(group));
}

static Status check_reduction(const Collective *collective) {
    const uint32_t type = collective->type;
    const char *name = collective_names[collective->kind];
    if (type == TYPE_I16 || type == TYPE_U16 || type == TYPE_C64 || type == TYPE_C128)
        return FAILURE(STATUS_INVALID,
                       "%s can't reduce %s; use a float, bool, or an integer of 8, 32 or 64 bits",
                       name, type_names[type]);
    if (type == TYPE_BOOL && collective->reduction == REDUCE_AVERAGE)
        return FAILURE(STATUS_INVALID, "%s can't average bool; use min or max", name);
    if (!collective_has_factor(collective)) return STATUS_OK;
    if (type < TYPE_F16 || type > TYPE_F64)
        return FAILURE(STATUS_INVALID,
                       "a premultiplied_sum can't be of %s; use f16, bf16, f32 or f64",
                       type_names[type]);
    if (!isfinite(collective->factor.value))
        return FAILURE(STATUS_INVALID, "the factor of a premultiplied_sum must be finite");
    return STATUS_OK;
}

static Status overlaps(const Collective *collective) {
    return FAILURE(STATUS_INVALID, "%s writes over part of what it reads; give each its own memory",
                   collective_names[collective->kind]);
}

static Status check_sides(const Collective *collective) {
    const Address from = collective->from, to = collective->to;
    const uint64_t from_bytes = collective_from_bytes(collective),
                   to_bytes = collective_to_bytes(collective);
    const char *name = collective_names[collective->kind];
    if (collective->message_count)
        return FAILURE(STATUS_INVALID, "%s takes no messages; use send_receive", name);
    if (collective->count == 0 || from_bytes > PLAN_BYTES_MAX || to_bytes > PLAN_BYTES_MAX)
        return FAILURE(STATUS_INVALID, "%s can't take %" PRIu64 " elements", name,
                       collective->count);
    if (from.offset % type_size(collective->type) || to.offset % type_size(collective->type))
        return FAILURE(STATUS_INVALID, "%s starts inside an element", name);
    if (!collective_is_in_place(collective)) return STATUS_OK;
    const bool is_gather = collective->kind == COLLECTIVE_ALL_GATHER;
    const Address piece = is_gather ? from : to, whole = is_gather ? to : from;
    if (collective->kind == COLLECTIVE_ALL_TO_ALL || piece.offset < whole.offset ||
        (piece.offset - whole.offset) % (is_gather ? from_bytes : to_bytes))
        return overlaps(collective);
    return STATUS_OK;
}

static int by_address(const void *left, const void *right) {
    const Address a = ((const Message *)left)->address, b = ((const Message *)right)->address;
    if (a.kind != b.kind) return a.kind < b.kind ? -1 : 1;
    if (a.index != b.index) return a.index < b.index ? -1 : 1;
    return (a.offset > b.offset) - (a.offset < b.offset);
}

// All the messages travel at once, so only sends can share memory.
static Status check_messages_apart(const Collective *collective) {
    LOCAL_POOL(pool);
    const size_t count = collective->message_count;
    if (count == 0) return STATUS_OK;
    Message *sorted = pool_copy(&pool, collective->messages, count * sizeof *sorted);
    NEED(sorted);
    qsort(sorted, count, sizeof *sorted, by_address);
    const Message *furthest = sorted; // of those so far, the one that ends last
    for (const Message *one = sorted + 1; one < sorted + count; one++) {
        const bool is_inside = lies_in(one->address, furthest->address, furthest->bytes);
        if (is_inside && !(one->is_send && furthest->is_send)) return overlaps(collective);
        if (!is_inside ||
            one->address.offset - furthest->address.offset + one->bytes > furthest->bytes)
            furthest = one;
    }
    return STATUS_OK;
}

// A rank by itself has nobody to compare its messages with, so they must pair up here.
static bool pairs_with_itself(const Collective *collective) {
    const Message *messages = collective->messages;
    const size_t count = collective->message_count;
    for (size_t send = 0, receive = 0;; send++, receive++) {
        while (send < count && !messages[send].is_send) send++;
        while (receive < count && messages[receive].is_send) receive++;
        if (send == count || receive == count) return send == receive;
        if (messages[send].bytes != messages[receive].bytes) return false;
    }
}

static Status check_messages(const Collective *collective) {
    if (collective->count)
        return FAILURE(STATUS_INVALID, "send_receive has only messages, and no count");
    for (size_t i = 0; i < collective->message_count; i++) {
        const Message *message = &collective->messages[i];
        if (message->peer >= collective->ranks)
            return FAILURE(STATUS_INVALID,
                           "message %zu of send_receive names rank %u, and there are only %u", i,
                           message->peer, collective->ranks);
        if (message->bytes == 0 || message->bytes > PLAN_BYTES_MAX)
            return FAILURE(STATUS_INVALID, "message %zu of send_receive can't be %" PRIu64 " bytes",
                           i, message->bytes);
    }
    if (collective->ranks == 1 && !pairs_with_itself(collective))
        return FAILURE(STATUS_INVALID,
                       "on one rank, each send of send_receive needs a receive of its size");
    return check_messages_apart(collective);
}

Status collective_check(const Collective *collective) {
    if (collective->kind >= COLLECTIVE_KIND_COUNT || collective->type >= TYPE_COUNT ||
        collective->reduction >= REDUCTION_COUNT)
        return FAILURE(STATUS_INVALID, "a collective has an unknown kind, type or reduction");
    const char *name = collective_names[collective->kind];
    TRY(communicator_name_check(collective->communicator));
    if (collective->group.name) TRY(check_group(collective));
    if (collective->ranks > RANKS_MAX)
        return FAILURE(STATUS_INVALID, "%s can't span %u ranks", name, collective->ranks);
    if (collective_needs_ranks(collective->kind) && !collective->ranks)
        return FAILURE(STATUS_INVALID,
                       "the shapes of %s depend on the number of ranks; add the dim "
                       "%s" SIZE_DIM_SUFFIX,
                       name, collective->communicator);
    if (collective->root >= (collective->ranks ? collective->ranks : RANKS_MAX))
        return FAILURE(STATUS_INVALID, "the root of %s is %u, and there is no such rank", name,
                       collective->root);
    if (collective_reduces(collective->kind)) TRY(check_reduction(collective));
    return collective->kind == COLLECTIVE_SEND_RECEIVE ? check_messages(collective)
                                                       : check_sides(collective);
}

// Ranks may differ in their messages, so those are left out.
void collective_write(Text *text, const Collective *collective) {
    text_add(text, collective_names[collective->kind]);
    if (collective_reduces(collective->kind)) {
        text_format(text, " (%s", reduction_names[collective->reduction]);
        if (collective_has_factor(collective) && !collective->factor.is_on_device) {
            text_add(text, " by ");
            value_write(text, value_float(collective->factor.value));
        }
        text_add(text, ")");
    }
    if (collective->kind == COLLECTIVE_BROADCAST)
        text_format(text, " (from rank %u)", collective->root);
    text_format(text, " of %s", type_names[collective->type]);
    if (collective->count) text_format(text, "[%" PRIu64 "]", collective->count);
    text_add(text, " on ");
    if (collective->group.name) {
        group_write(text, &collective->group);
        text_add(text, " in ");
    }
    text_format(text, "'%s'", collective->communicator);
}

const char *collective_show(Pool *pool, const Collective *collective) {
    Text text = {.pool = pool};
    collective_write(&text, collective);
    return text_string(&text);
}
