#include "loader/vote.h"

#include <string.h>

#include "base/phase.h"
#include "runtime/exchange.h"
#include "runtime/watchdog.h"

_Static_assert(sizeof(Ballot) == EXCHANGE_NOTE_BYTES, "a ballot is sent as it is");

static int severity(uint32_t status) {
    return status == STATUS_OK ? 0 : status == STATUS_MISS ? 1 : 2;
}

static void keep(Vote *vote, Status status, bool is_told) {
    if (severity(status) <= severity(vote->failure.status)) return;
    failure_save(&vote->failure, status);
    vote->is_told = is_told;
}

void vote_note(Vote *vote, Status status) { keep(vote, status, false); }

Status vote_result(const Vote *vote) { return failure_restore(&vote->failure); }

Ballot vote_ballot(const Communicator *communicator, int rank) {
    Ballot ballot;
    memcpy(&ballot, exchange_note(communicator, rank), sizeof ballot);
    return ballot;
}

typedef bool Likeness(Ballot a, Ballot b);

static bool same_round(Ballot a, Ballot b) { return a.round == b.round; }

static bool same_terms(Ballot a, Ballot b) { return digest_equal(a.terms, b.terms); }

typedef struct {
    int usual, odd; // the lowest rank that is like most (or else rank 0), and the lowest that isn't
    int odd_count;
} Division;

static Division divide_by(const Communicator *ranks, Likeness *alike, int model) {
    Division division = {0};
    for (int rank = ranks->size - 1; rank >= 0; rank--) {
        const bool is_usual = alike(vote_ballot(ranks, rank), vote_ballot(ranks, model));
        *(is_usual ? &division.usual : &division.odd) = rank;
        division.odd_count += !is_usual;
    }
    return division;
}

static Division divide(const Communicator *ranks, Likeness *alike) {
    // Pairing off unlike ballots leaves one of the majority, if there is a majority.
    int survivor = 0;
    for (int rank = 0, lead = 0; rank < ranks->size; rank++) {
        if (lead == 0) survivor = rank;
        lead += alike(vote_ballot(ranks, rank), vote_ballot(ranks, survivor)) ? 1 : -1;
    }
    const Division division = divide_by(ranks, alike, survivor);
    return 2 * division.odd_count < ranks->size ? division : divide_by(ranks, alike, 0);
}

// A meeting has no name for its communicator.
static void name_rank(const Membership *member, int rank) {
    failure_set(0, "rank %d", rank);
    if (member->name[0]) failure_append(" of '%s'", member->name);
}

static void name_odd(const Membership *member, Division division) {
    name_rank(member, division.odd);
    if (division.odd_count > 1) failure_append(" (one of %d)", division.odd_count);
}

static const char *activity(const Communicator *ranks, int rank) {
    const Round round = vote_ballot(ranks, rank).round;
    return round == ROUND_MEETING     ? "waiting to meet the others"
           : round == ROUND_ROLL_CALL ? "launching a step"
           : round == ROUND_OFFER     ? "starting a load"
                                      : "in the middle of a load";
}

static Status check_in_step(const Membership *member) {
    const Communicator *ranks = member->communicator;
    const Division division = divide(ranks, same_round);
    if (division.odd_count == 0) return STATUS_OK;
    name_odd(member, division);
    failure_append(
        " is %s, and rank %d is %s; all ranks must load, launch and meet together, in one order",
        activity(ranks, division.odd), division.usual, activity(ranks, division.usual));
    return STATUS_INVALID;
}

static Status share_text(Communicator *ranks, int root, Pool *pool, const char **text) {
    Bytes bytes = bytes_of_string(*text);
    TRY(exchange_share(ranks, root, pool, &bytes));
    *text = (const char *)bytes.data;
    return STATUS_OK;
}

// Fails with the most severe of the ranks' failures. Among equals, the lowest rank's is taken.
static Status hear_failure(const Vote *vote, Pool *pool, Communicator *ranks) {
    int teller = 0;
    for (int rank = 1; rank < ranks->size; rank++)
        if (severity(vote_ballot(ranks, rank).status) > severity(vote_ballot(ranks, teller).status))
            teller = rank;
    const Status status = (Status)vote_ballot(ranks, teller).status;
    const char *message = vote->failure.message;
    if (status == STATUS_OK) return STATUS_OK;
    TRY(share_text(ranks, teller, pool, &message));
    return FAILURE(status, "%s", message);
}

static void append_line(const char *line) {
    if (line[0])
        failure_append("`%.*s`", (int)strcspn(line, "\n"), line);
    else
        failure_append("nothing more");
}

// Continues a message that has named the odd rank.
static void append_unlike(const char *odd, int usual_rank, const char *usual) {
    failure_append(" has ");
    append_line(odd);
    failure_append(" where rank %d has ", usual_rank);
    append_line(usual);
    failure_append("; all ranks must load one program, with one config and the same collectives");
}

void vote_note_unlike(Vote *vote, const Membership *member, const char *own, int other,
                      const char *theirs) {
    name_rank(member, member->communicator->rank);
    append_unlike(own, other, theirs);
    keep(vote, STATUS_INVALID, true);
}

static Status compare_terms(Pool *pool, const Membership *member, const char *terms) {
    Communicator *ranks = member->communicator;
    const Division division = divide(ranks, same_terms);
    if (division.odd_count == 0) return STATUS_OK;
    const char *odd = terms, *usual = terms;
    const Status first = share_text(ranks, division.odd, pool, &odd);
    TRY(share_text(ranks, division.usual, pool, &usual));
    TRY(first);
    size_t line = 0;
    for (size_t at = 0; odd[at] && odd[at] == usual[at]; at++)
        if (odd[at] == '\n') line = at + 1;
    name_odd(member, division);
    append_unlike(odd + line, division.usual, usual + line);
    if (strncmp(odd + line, MODE_TERM, strlen(MODE_TERM)) == 0)
        failure_append(", and with one value of MEGAAOT_GRAPHS");
    return STATUS_INVALID;
}

static Status count_ballots(Vote *vote, size_t index, Ballot ballot, const char *terms) {
    LOCAL_POOL(pool);
    const Membership *member = &vote->communicators->items[index];
    Communicator *ranks = member->communicator;
    // Kernels of two communicators that run at once can each wait for the other's place on the GPU.
    TRY(communicator_drain(ranks));
    TRY(exchange_gather(ranks, &ballot, vote->patience));
    const Status status = check_in_step(member);
    vote->is_out_of_step[index] = status != STATUS_OK;
    TRY(status);
    TRY(hear_failure(vote, &pool, ranks));
    return compare_terms(&pool, member, terms);
}

bool vote_cast(Vote *vote, size_t index, Round round, Ballot ballot, const char *terms) {
    const Membership *member = &vote->communicators->items[index];
    if (member->communicator->size == 1 || vote->is_out_of_step[index]) return false;
    if (vote->failure.status && !vote->is_told) {
        name_rank(member, member->communicator->rank);
        failure_append(": %s", vote->failure.message);
        failure_save(&vote->failure, vote->failure.status);
        vote->is_told = true;
    }
    if (!terms) terms = "";
    ballot.status = vote->failure.status;
    ballot.round = (uint16_t)round;
    ballot.terms = digest_of(bytes_of_string(terms));
    const Status status = PHASE("ranks", count_ballots(vote, index, ballot, terms));
    keep(vote, status, true);
    return status == STATUS_OK;
}

void vote_round(Vote *vote, Round round) {
    for (size_t i = 0; i < vote->communicators->count; i++)
        vote_cast(vote, i, round, (Ballot){0}, NULL);
}
