#include "loader/agree.h"

#include <inttypes.h>
#include <string.h>

#include "bundle/collective.h"
#include "loader/agree_messages.h"
#include "loader/agree_reads.h"
#include "loader/entry_wire.h"
#include "runtime/exchange.h"

static bool starts_with(const char *line, const char *start) {
    return strncmp(line, start, strlen(start)) == 0;
}

static bool may_differ(const char *line, bool may_be_sharded) {
    static const char *const starts[] = {"dim ", "target ", "config " READS_LIST_FIELD " ",
                                         "config " READS_VALUES_FIELD " "};
    for (size_t i = 0; i < LENGTH(starts); i++)
        if (starts_with(line, starts[i])) return true;
    return may_be_sharded && starts_with(line, "config " LAYOUT_FIELD " ");
}

// Whether ranks may hold different parts of the model: the bundle has a group of ranks, or is one
// rank's own. Their states and parameters are then not compared.
static Status find_sharding(const Bundle *bundle, const Communicators *communicators,
                            bool *is_sharded) {
    const Plan *plan = &bundle->plan;
    *is_sharded = false;
    for (size_t i = 0; i < communicators->count; i++)
        *is_sharded |= identity_rank_dim(&bundle->identity, &communicators->items[i]) != NULL;
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        for (size_t i = 0; i < graph->node_count && !*is_sharded; i++) {
            if (!node_is_collective(&graph->nodes[i])) continue;
            LOCAL_POOL(pool);
            Collective collective;
            TRY(collective_from_node(&pool, &graph->nodes[i], &collective));
            *is_sharded = collective.group.name != NULL;
        }
    }
    return STATUS_OK;
}

// Writes what all ranks must have in common: the communicators, the graph mode (NCCL needs a
// collective to be captured on all or on none), and the key without its dims and target.
static Status write_program(Text *terms, const Communicators *communicators, GraphMode mode,
                            const Identity *identity, bool may_be_sharded) {
    for (size_t i = 0; i < communicators->count; i++)
        text_format(terms, "communicator %s\n", communicators->items[i].name);
    text_format(terms, MODE_TERM "%s\n", graph_mode_names[mode]);
    if (!identity->name) return STATUS_OK;
    Key key;
    TRY(key_make(terms->pool,
                 &(Identity){identity->name, identity->revision, (Target){90, TARGET_PLAIN},
                             identity->fields, identity->field_count},
                 &key));
    for (const char *line = key.text; *line; line += strcspn(line, "\n") + 1)
        if (!may_differ(line, may_be_sharded)) text_write(terms, line, strcspn(line, "\n") + 1);
    return STATUS_OK;
}

// Names the tensors that a manifest's collective is on. A recording has them in a note instead.
static void write_contents(Text *terms, const Plan *plan, Address address, bool is_sharded) {
    if (address.kind == ADDRESS_TENSOR)
        text_format(terms, " %s", plan->tensors[address.index].name);
    if (address.kind == ADDRESS_TENSOR && !is_sharded)
        text_format(terms, "+%" PRIu64, address.offset);
    if (address.kind != ADDRESS_REGION || plan->regions[address.index].kind != REGION_MOVABLE)
        return;
    for (const Tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count;
         tensor++)
        if (tensor->region == address.index)
            text_format(terms, " %s@%" PRIu64, tensor->name, tensor->offset);
}

// Collectives of the same sizes could still hold different things, in an order that dims decide.
static Status write_schedule(Text *terms, const Plan *plan, bool is_sharded) {
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        size_t count = 0;
        for (size_t i = 0; i < graph->node_count; i++) {
            if (!node_is_collective(&graph->nodes[i])) continue;
            Collective collective;
            TRY(collective_from_node(terms->pool, &graph->nodes[i], &collective));
            text_format(terms, "collective %zu of %s: ", count, graph->name);
            collective_write(terms, &collective);
            text_format(terms, "\ncollective %zu of %s is on", count++, graph->name);
            write_contents(terms, plan, collective.from, is_sharded);
            write_contents(terms, plan, collective.to, is_sharded);
            text_add(terms, "\n");
        }
    }
    for (size_t i = 0; i < plan->tensor_count && !is_sharded; i++) {
        const Tensor *tensor = &plan->tensors[i];
        if (tensor->role != ROLE_PARAMETER) continue;
        text_format(terms, "parameter %s: %s", tensor->name, type_names[tensor->type]);
        for (size_t a = 0; a < tensor->rank; a++)
            text_format(terms, "[%" PRIu64 "]", tensor->axes[a].size);
        text_add(terms, "\n");
    }
    for (size_t i = 0; i < plan->note_count; i++)
        if (strcmp(plan->notes[i].name, COLLECTIVES_NOTE) == 0)
            text_add(terms, plan->notes[i].text);
    return STATUS_OK;
}

// Writes which collectives share a block, or a part between pauses. Dims can change that, and NCCL
// needs all ranks alike.
static Status write_blocks(Text *terms, const Plan *plan, const Graph *graph) {
    Block *blocks;
    size_t block_count, count = 0, total = 0;
    for (size_t i = 0; i < graph->node_count; i++) total += node_is_collective(&graph->nodes[i]);
    TRY(blocks_cover(terms->pool, plan, graph, GRAPHS_BLOCK, &blocks, &block_count));
    for (const Block *block = blocks; block < blocks + block_count; block++) {
        const size_t first = count;
        for (size_t i = block->first; i < block->first + block->count; i++)
            count += node_is_collective(&graph->nodes[i]);
        // Stops that leave all the collectives together are as good as none.
        if (count > first && (count - first < total || !graph->stop_count))
            text_format(terms, "collectives %zu to %zu of %s in one block\n", first, count - 1,
                        graph->name);
    }
    return STATUS_OK;
}

// One rank's side of the search.
typedef struct {
    Vote *vote;
    Cache *cache;
    Pool *pool;
    Found *found;
    GraphMode mode;
    Digest keys[TARGET_CHOICES_MAX]; // any will do; the first is the wish
    size_t key_count;
    ListReader *reader; // if set, those are coarse keys
    bool holds, is_first_to_want;
    SavedFailure miss;
    Text terms;
    Balances balances;
} Search;

static Status search_caches(Search *search, const Wanted *wanted, const char **terms) {
    // Only the bundle can say whether it is sharded.
    TRY(write_program(&search->terms, search->vote->communicators, search->mode, &wanted->identity,
                      true));
    TRY(text_to_string(&search->terms, terms));
    TRY(wanted_keys(search->pool, wanted, search->keys, &search->key_count));
    const Status status = lookup(search->cache, search->pool, wanted, search->found);
    if (status == STATUS_INVALID && wanted->reader) return status;
    search->reader = wanted->reader;
    search->found->lock = wanted->lock;
    search->holds = status == STATUS_OK;
    // A copy that is damaged or out of reach is as good as none: another rank's will do.
    failure_save(&search->miss, status ? STATUS_MISS : STATUS_OK);
    return STATUS_OK;
}

// The lowest rank that has this wish, and that holds the bundle if `must_hold`; or -1.
static int first_with(const Communicator *ranks, Digest wish, bool must_hold) {
    for (int rank = 0; rank < ranks->size; rank++) {
        const Ballot ballot = vote_ballot(ranks, rank);
        if (digest_equal(ballot.wish, wish) && (ballot.holds || !must_hold)) return rank;
    }
    return -1;
}

// Whether a rank wants the sender's key and lacks that very copy: recordings of one key differ.
static bool needs(Ballot ballot, Ballot sender) {
    return digest_equal(ballot.wish, sender.wish) &&
           !(ballot.holds && digest_equal(ballot.content, sender.content));
}

static bool is_sender(const Communicator *ranks, int rank) {
    const Ballot sender = vote_ballot(ranks, rank);
    if (!sender.holds || first_with(ranks, sender.wish, true) != rank) return false;
    for (int other = 0; other < ranks->size; other++)
        if (needs(vote_ballot(ranks, other), sender)) return true;
    return false;
}

static Status send_bundle(Search *search, Communicator *ranks) {
    LOCAL_POOL(pool);
    Bytes wire = bytes_of_string("");
    vote_note(search->vote, entry_wire_write(&pool, &search->found->hit.entry, &wire));
    return exchange_share(ranks, ranks->rank, NULL, &wire);
}

static Status receive_bundle(Search *search, const Membership *member, int sender) {
    Communicator *ranks = member->communicator;
    Cache *cache = search->cache;
    Found *found = search->found;
    Bytes wire = {0};
    TRY(exchange_share(ranks, sender, search->pool, &wire));
    // The sender could not pack it, and says why in the next round.
    if (wire.size == 0) return STATUS_OK;
    NEED(found->hit.path = pool_format(search->pool, "what rank %d sent", sender));
    TRY(entry_wire_read(search->pool, wire, search->reader ? NULL : search->keys, search->key_count,
                        &cache->trust, lookup_judge(found), &found->hit));
    if (search->reader && !reads_accept(search->vote, member, sender, search->reader, search->keys,
                                        search->key_count, &found->bundle))
        return STATUS_OK;
    events_scope(cache->events, found->bundle.identity.name, found->bundle.key.digest);
    EVENT(cache->events, "aot_bundle_received", ATTRIBUTE("sender", value_int(sender)),
          ATTRIBUTE("bytes", value_int((int64_t)wire.size)));
    if (!search->holds && cache_store_local(cache, &found->hit.entry))
        events_fault(cache->events, cache->local.path);
    search->holds = true;
    return STATUS_OK;
}

// Every rank sees the same ballots, so all work out the same transfers.
static void pass_bundles(Search *search, const Membership *member) {
    Communicator *ranks = member->communicator;
    const Ballot own = vote_ballot(ranks, ranks->rank);
    if (first_with(ranks, own.wish, false) != ranks->rank) search->is_first_to_want = false;
    for (int rank = 0; rank < ranks->size; rank++) {
        if (!is_sender(ranks, rank)) continue;
        if (rank == ranks->rank)
            vote_note(search->vote, send_bundle(search, ranks));
        else if (needs(own, vote_ballot(ranks, rank)))
            vote_note(search->vote, receive_bundle(search, member, rank));
        else
            vote_note(search->vote, exchange_share(ranks, rank, NULL, &(Bytes){0}));
    }
}

static Status describe_bundle(Search *search, const char **terms) {
    if (!search->holds) TRY(failure_restore(&search->miss));
    Text text = {.pool = search->terms.pool};
    const Communicators *communicators = search->vote->communicators;
    const Bundle *bundle = &search->found->bundle;
    const Plan *plan = &bundle->plan;
    bool is_sharded;
    TRY(find_sharding(bundle, communicators, &is_sharded));
    TRY(write_program(&text, communicators, search->mode, &bundle->identity, is_sharded));
    TRY(write_schedule(&text, plan, is_sharded));
    TRY(balances_list(text.pool, plan, communicators, false, &search->balances));
    for (size_t i = 0; i < plan->graph_count; i++)
        if (search->mode == GRAPHS_BLOCK || plan->graphs[i].stop_count)
            TRY(write_blocks(&text, plan, &plan->graphs[i]));
    return text_to_string(&text, terms);
}

void agree_on_bundle(Vote *vote, Cache *cache, Pool *pool, const Wanted *wanted, GraphMode mode,
                     Found *found) {
    const Communicators *communicators = vote->communicators;
    LOCAL_POOL(scratch);
    Search search = {
        vote, cache, pool, found, mode, .is_first_to_want = true, .terms.pool = &scratch};
    const char *terms = NULL;
    if (!vote->failure.status) vote_note(vote, search_caches(&search, wanted, &terms));
    for (size_t i = 0; i < communicators->count; i++) {
        Ballot ballot = {.holds = search.holds, .wish = search.keys[0]};
        if (search.holds) ballot.content = found->bundle.content;
        if (vote_cast(vote, i, ROUND_OFFER, ballot, terms))
            pass_bundles(&search, &communicators->items[i]);
    }
    if (!vote->failure.status) vote_note(vote, describe_bundle(&search, &terms));
    const Reads reads =
        vote->failure.status ? (Reads){0} : reads_of(&found->bundle.identity, &found->bundle.plan);
    for (size_t i = 0; i < communicators->count; i++) {
        const Membership *member = &communicators->items[i];
        Ballot ballot = reads_ballot(reads);
        ballot.content = balances_total(&search.balances, member);
        if (!vote_cast(vote, i, ROUND_COMPARE, ballot, terms)) continue;
        reads_compare(vote, member, reads);
        balances_compare(vote, member, &search.balances);
    }
    for (size_t i = 0; i < communicators->count; i++)
        communicators->items[i].communicator->should_record =
            !search.holds && search.is_first_to_want;
}
