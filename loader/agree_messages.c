#include "loader/agree_messages.h"

#include <string.h>

#include "bundle/collective.h"
#include "runtime/exchange.h"

typedef struct Balance {
    const char *communicator;
    const char *what; // for a message
    uint64_t sum;
    bool is_of_size;
} Balance;

static uint64_t first_word(const void *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

// `serial` tells the plan's collectives apart, and the communicator's ranks tell its groups apart.
static Status add_up(const Collective *collective, uint32_t rank, size_t serial, uint64_t *sum) {
    LOCAL_POOL(pool);
    uint32_t *counts; // so far, of the sends to each peer and of the receives from it
    NEW(&pool, counts, 2 * (size_t)collective->ranks);
    for (size_t i = 0; i < collective->message_count; i++) {
        const Message *message = &collective->messages[i];
        const bool is_send = message->is_send;
        const uint32_t place =
                           message_peer(collective, message, group_rank(&collective->group, rank)),
                       peer = group_peer(&collective->group, rank, place);
        const uint64_t facts[] = {serial, is_send ? rank : peer, is_send ? peer : rank,
                                  counts[2 * place + is_send]++, message->bytes};
        const Digest hash = digest_of((Bytes){(const uint8_t *)facts, sizeof facts});
        *sum += is_send ? first_word(&hash) : -first_word(&hash);
    }
    return STATUS_OK;
}

static uint64_t size_balance(const Collective *collective, uint32_t rank, size_t serial) {
    const RankGroup *group = &collective->group;
    const uint32_t next =
        group_peer(group, rank, (group_rank(group, rank) + 1) % group_size(group));
    const uint64_t own[] = {serial, rank, collective->count, collective->root},
                   expected[] = {serial, next, collective->count, collective->root};
    const Digest added = digest_of((Bytes){(const uint8_t *)own, sizeof own}),
                 taken = digest_of((Bytes){(const uint8_t *)expected, sizeof expected});
    return first_word(&added) - first_word(&taken);
}

static Status add_balance(Pool *pool, const Communicators *communicators, const Graph *graph,
                          const Node *node, size_t number, bool by_group, Balances *balances) {
    Collective collective;
    TRY(collective_from_node(pool, node, &collective));
    const Communicator *ranks = communicators_find(communicators, collective.communicator);
    const uint32_t size = collective.group.name ? collective.group.mesh_ranks : collective.ranks;
    // A communicator that is missing, or of another size, is refused later in clearer words.
    if (!ranks || size != (uint32_t)ranks->size) return STATUS_OK;
    Balance balance = {.communicator = collective.communicator,
                       .is_of_size = collective.kind != COLLECTIVE_SEND_RECEIVE};
    if (balance.is_of_size && !(by_group && collective.group.name)) return STATUS_OK;
    if (balance.is_of_size)
        balance.sum = size_balance(&collective, (uint32_t)ranks->rank, balances->count);
    NEED(balance.what = pool_format(pool, "collective %zu of %s, a %s", number, graph->name,
                                    collective_show(pool, &collective)));
    TRY(add_up(&collective, (uint32_t)ranks->rank, balances->count, &balance.sum));
    APPEND(pool, balances->items, balances->count, balance);
    return STATUS_OK;
}

Status balances_list(Pool *pool, const Plan *plan, const Communicators *communicators,
                     bool by_group, Balances *balances) {
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++)
        for (size_t i = 0, number = 0; i < graph->node_count; i++)
            if (node_is_collective(&graph->nodes[i]))
                TRY(add_balance(pool, communicators, graph, &graph->nodes[i], number++, by_group,
                                balances));
    return STATUS_OK;
}

Digest balances_total(const Balances *balances, const Membership *member) {
    uint64_t sum = 0;
    Digest total = {0};
    for (size_t i = 0; i < balances->count; i++)
        if (strcmp(balances->items[i].communicator, member->name) == 0)
            sum += balances->items[i].sum;
    memcpy(&total, &sum, sizeof sum);
    return total;
}

// The ranks go through their collectives together, up to the first that is out of balance.
static Status find_unpaired(const Membership *member, const Balances *balances) {
    Communicator *ranks = member->communicator;
    const char *what = "a send_receive";
    uint64_t sum = 0;
    for (size_t i = 0; i < balances->count && !sum; i++) {
        if (strcmp(balances->items[i].communicator, member->name) != 0) continue;
        uint8_t note[EXCHANGE_NOTE_BYTES] = {0};
        memcpy(note, &balances->items[i].sum, sizeof sum);
        TRY(exchange_gather(ranks, note, 0));
        for (int rank = 0; rank < ranks->size; rank++)
            sum += first_word(exchange_note(ranks, rank));
        if (sum) what = balances->items[i].what;
        if (sum && balances->items[i].is_of_size)
            return FAILURE(STATUS_INVALID,
                           "the ranks of one group differ in the size or the root of %s; give them "
                           "batches of one shape",
                           what);
    }
    return FAILURE(STATUS_INVALID,
                   "the ranks' messages don't pair up in %s. What one rank sends to another must "
                   "be what that one receives from it, in size and in order; `megaaot inspect "
                   "--json` lists a bundle's",
                   what);
}

void balances_compare(Vote *vote, const Membership *member, const Balances *balances) {
    uint64_t sum = 0;
    for (int rank = 0; rank < member->communicator->size; rank++) {
        const Ballot ballot = vote_ballot(member->communicator, rank);
        sum += first_word(&ballot.content);
    }
    if (sum) vote_note(vote, find_unpaired(member, balances));
}
