// Roll calls: ranks that load their bundles by themselves agree at each launch instead.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/phase.h"
#include "bundle/collective.h"
#include "bundle/stops.h"
#include "loader/agree_messages.h"
#include "loader/load.h"

// What a bundle tells the other ranks of itself.
typedef struct Enrollment {
    const char *terms; // all must have the same
    Digest terms_digest, balance;
    Balances balances;
    uint64_t build; // which of its communicator's builds made its graphs, or 0 for none
    bool can_mix;   // with graphs of another build, on other ranks
} Enrollment;

// A ballot's `content`.
typedef struct {
    uint64_t balance, build;
} Standing;
_Static_assert(sizeof(Standing) == sizeof(Digest), "it is sent as a digest");

// Lists the collectives, and the stops between them: ranks answer after an assumption, and confirm
// their launch at any stop. What may differ from one group to the next is left to the balances.
static Status write_graph(Text *terms, const Graph *graph) {
    const size_t end = assumptions_end(graph);
    for (size_t node = 0, stop = 0, count = 0; node < graph->node_count; node++) {
        if (!node_is_collective(&graph->nodes[node])) continue;
        bool follows_assumption = false, follows_pause = false;
        for (; stop < graph->stop_count && graph->stops[stop].position <= node; stop++) {
            follows_assumption |= graph->stops[stop].kind == STOP_ASSUMPTION;
            follows_pause |= graph->stops[stop].kind == STOP_PAUSE && count > 0;
        }
        Collective collective;
        TRY(collective_from_node(terms->pool, &graph->nodes[node], &collective));
        if (collective.group.name) collective.count = collective.root = 0;
        text_format(terms, "collective %zu of %s, %s%s", count++, graph->name,
                    follows_assumption ? "after an assumption, "
                    : follows_pause    ? "after a pause, "
                                       : "",
                    stop < end ? "before an assumption, " : "");
        collective_write(terms, &collective);
        text_add(terms, "\n");
    }
    text_format(terms, "%s has %s assumption\n", graph->name, end ? "an" : "no");
    return STATUS_OK;
}

static Status describe(megaaot_bundle *bundle, Enrollment *made) {
    const Program *program = &bundle->program;
    const Plan *plan = program->plan;
    Text terms = {.pool = &bundle->pool};
    text_format(&terms, "name %s\n" MODE_TERM "%s\n", bundle->found.bundle.identity.name,
                graph_mode_names[program->options.mode]);
    for (size_t i = 0; i < plan->graph_count; i++) TRY(write_graph(&terms, &plan->graphs[i]));
    for (size_t i = 0; i < plan->note_count; i++)
        if (strcmp(plan->notes[i].name, COLLECTIVES_NOTE) == 0)
            text_add(&terms, plan->notes[i].text);
    TRY(text_to_string(&terms, &made->terms));
    TRY(balances_list(&bundle->pool, plan, &program->communicators, true, &made->balances));
    made->terms_digest = digest_of(bytes_of_string(made->terms));
    made->balance = balances_total(&made->balances, &program->communicators.items[0]);
    const char *registers = getenv("NCCL_GRAPH_REGISTER");
    made->can_mix = registers && strcmp(registers, "0") == 0;
    return STATUS_OK;
}

static Standing standing_of(Ballot ballot) {
    Standing standing;
    memcpy(&standing, &ballot.content, sizeof standing);
    return standing;
}

// All ranks build, even those that have graphs, since capturing a collective may wait for peers.
static Status build_together(megaaot_bundle *bundle, Vote *vote) {
    const uint64_t build = ++vote->communicators->items[0].communicator->builds;
    bundle->enrollment->build = 0;
    vote_note(vote, PHASE("build", program_build(&bundle->program)));
    vote_round(vote, ROUND_LOADED);
    TRY(vote_result(vote));
    bundle->enrollment->build = bundle->enrollment->can_mix ? UINT64_MAX : build;
    return STATUS_OK;
}

// Only now are the terms themselves compared, to name the line in which they differ.
static Status explain(const megaaot_bundle *bundle, Vote *vote, const char *call) {
    LOCAL_POOL(pool);
    const char *terms = pool_format(&pool, "%s%s\n", bundle->enrollment->terms, call);
    if (!terms) vote_note(vote, NO_MEMORY());
    vote_cast(vote, 0, ROUND_COMPARE, (Ballot){0}, terms);
    return vote_result(vote);
}

static Status call_roll(void *user, const LiveGraph *graph, Status own_status, Answer *answer) {
    megaaot_bundle *bundle = user;
    const Enrollment *own = bundle->enrollment;
    Vote vote = {.communicators = &bundle->program.communicators};
    const Membership *member = &vote.communicators->items[0];
    const Communicator *ranks = member->communicator;
    const Progress *progress = &bundle->program.progress;
    vote_note(&vote, own_status);
    // The call is a line of the terms too, but only these few bytes are hashed for each.
    struct {
        Digest terms;
        char call[NAME_LENGTH_MAX + 40];
    } wish = {.terms = own->terms_digest};
    snprintf(wish.call, sizeof wish.call, "a %s of %s, %s", progress->is_check ? "check" : "launch",
             graph->planned->name, progress->next_stop ? "after an assumption" : "as it begins");
    Ballot ballot = {.holds = (uint16_t)*answer,
                     .wish = digest_of((Bytes){(const uint8_t *)&wish, sizeof wish}),
                     .content = own->balance};
    const Standing standing = {standing_of(ballot).balance, own->build};
    memcpy(&ballot.content, &standing, sizeof standing);

    const bool has_peers = vote_cast(&vote, 0, ROUND_ROLL_CALL, ballot, NULL);
    TRY(vote_result(&vote));
    bool are_alike = true, are_built = own->build != 0;
    for (int rank = 0; has_peers && rank < ranks->size; rank++) {
        const Ballot theirs = vote_ballot(ranks, rank);
        if (theirs.holds > *answer) *answer = (Answer)theirs.holds;
        are_alike &= digest_equal(theirs.wish, ballot.wish);
        are_built &= standing_of(theirs).build == own->build;
    }
    if (*answer == ANSWER_DECLINED) return STATUS_OK;
    if (!are_alike) return explain(bundle, &vote, wish.call);
    if (*answer == ANSWER_AGAIN) return STATUS_OK;
    if (has_peers) balances_compare(&vote, member, &own->balances);
    TRY(vote_result(&vote));
    return are_built ? STATUS_OK : build_together(bundle, &vote);
}

static Status enroll(megaaot_bundle *bundle, Communicator *communicator) {
    if (!program_needs_roll_call(&bundle->program) || bundle->program.roll_call.call)
        return FAILURE(STATUS_INVALID, "only a bundle that has collectives, and was loaded after "
                                       "megaaot_request_roll_call, is enrolled, and only once");
    Communicators one = {.items = {{WORLD, communicator}}, .count = 1};
    TRY(identity_check_ranks(&bundle->found.bundle.identity, &one));
    TRY(program_enroll(&bundle->pool, &bundle->program, communicator));
    NEW(&bundle->pool, bundle->enrollment, 1);
    TRY(describe(bundle, bundle->enrollment));
    bundle->program.roll_call = (RollCall){call_roll, bundle};
    return STATUS_OK;
}

megaaot_status megaaot_enroll(megaaot_bundle *bundle, megaaot_communicator *communicator) {
    if (!bundle || !communicator) return NULL_ARGUMENT();
    const Status status = PHASE("enroll", enroll(bundle, communicator));
    if (status) failure_prefix("cannot enroll '%s': ", bundle->found.bundle.identity.name);
    return (megaaot_status)status;
}

megaaot_status megaaot_decline(megaaot_communicator *communicator, const char *failure) {
    if (!communicator) return NULL_ARGUMENT();
    const Communicators one = {.items = {{.communicator = communicator}}, .count = 1};
    Vote vote = {.communicators = &one};
    if (failure) vote_note(&vote, FAILURE(STATUS_ENVIRONMENT, "%s", failure));
    vote_cast(&vote, 0, ROUND_ROLL_CALL, (Ballot){.holds = ANSWER_DECLINED}, NULL);
    return (megaaot_status)vote_result(&vote);
}
