#include "loader/agree_reads.h"

#include "bundle/read_values.h"
#include "loader/by_reads.h"
#include "runtime/exchange.h"

// The value as a line of a key, or "" on the side that lacks it.
static const char *line_of(Pool *pool, Bytes name, Bytes value) {
    if (!value.data) return "";
    Text text = {.pool = pool};
    text_format(&text, "config %.*s %.*s", (int)name.size, name.data, (int)value.size, value.data);
    return text_string(&text);
}

static void note_difference(Vote *vote, const Membership *member, int other,
                            ReadDifference difference) {
    LOCAL_POOL(pool);
    vote_note_unlike(vote, member, line_of(&pool, difference.name, difference.left), other,
                     line_of(&pool, difference.name, difference.right));
}

static Status evaluate(ListReader *reader, int sender, const Digest *keys, size_t key_count,
                       const Bundle *bundle, Reads *now) {
    bool belongs = false;
    for (size_t i = 0; i < key_count && !belongs; i++)
        TRY(has_coarse_key(reader->pool, &bundle->identity, keys[i], &belongs));
    if (!belongs)
        return FAILURE(STATUS_INVALID,
                       "rank %d sent a bundle with no read list for this request; give every "
                       "rank's request a reader, or none",
                       sender);
    return list_reader_evaluate(reader, reads_of(&bundle->identity, &bundle->plan).list, now);
}

bool reads_accept(Vote *vote, const Membership *member, int sender, ListReader *reader,
                  const Digest *keys, size_t key_count, const Bundle *bundle) {
    Reads now;
    const Status status = evaluate(reader, sender, keys, key_count, bundle, &now);
    vote_note(vote, status);
    if (status) return false;
    const Reads sent = reads_of(&bundle->identity, &bundle->plan);
    if (digest_equal(now.digests.values, sent.digests.values)) return true;
    ReadDifference difference = {0};
    if (!read_values_conflict(now.values, sent.values, &difference))
        read_values_next(&now.values, &(const char *){sent.values}, &difference);
    note_difference(vote, member, sender, difference);
    return false;
}

Ballot reads_ballot(Reads own) {
    return (Ballot){.holds = own.list != NULL, .wish = own.digests.values};
}

static bool are_unlike(Ballot a, Ballot b) {
    return a.holds && b.holds && !digest_equal(a.wish, b.wish);
}

// Whether it is the lowest rank with its values, and a higher one has others.
static bool must_send(const Communicator *ranks, int rank) {
    const Ballot own = vote_ballot(ranks, rank);
    if (!own.holds) return false;
    for (int lower = 0; lower < rank; lower++) {
        const Ballot ballot = vote_ballot(ranks, lower);
        if (ballot.holds && !are_unlike(ballot, own)) return false;
    }
    for (int higher = rank + 1; higher < ranks->size; higher++)
        if (are_unlike(vote_ballot(ranks, higher), own)) return true;
    return false;
}

// Every rank sees the same ballots, so all work out the same transfers. Usually there are none.
void reads_compare(Vote *vote, const Membership *member, Reads own) {
    Communicator *ranks = member->communicator;
    for (int rank = 0; rank < ranks->size; rank++) {
        if (!must_send(ranks, rank)) continue;
        const bool compares =
            rank < ranks->rank && are_unlike(vote_ballot(ranks, rank), reads_ballot(own));
        LOCAL_POOL(pool);
        Bytes theirs = bytes_of_string(rank == ranks->rank ? own.values : "");
        const Status status = exchange_share(ranks, rank, compares ? &pool : NULL, &theirs);
        vote_note(vote, status);
        ReadDifference difference;
        if (compares && !status &&
            read_values_conflict(own.values, (const char *)theirs.data, &difference))
            note_difference(vote, member, rank, difference);
    }
}
