// Rounds in which ranks tell each other what they hold and what has failed. A rank that has failed
// still votes in every round, so that no other is left waiting and all end in the same way.
#pragma once

#include "runtime/communicator.h"
#include "runtime/membership.h"

typedef enum {
    ROUND_OFFER,
    ROUND_COMPARE,
    ROUND_PREPARED,
    ROUND_LOADED,
    ROUND_MEETING,
    ROUND_ROLL_CALL
} Round;

// Starts the line of the terms that gives the graph mode.
#define MODE_TERM "graphs "

typedef struct {
    uint32_t status; // filled in by vote_cast, as is the next
    uint16_t round;
    uint16_t holds; // whether it has the bundle that it wants; at a roll call, its Answer
    Digest terms;   // of a text that must be the same on all ranks
    Digest wish;    // the key that it would like best
    Digest content; // of the bundle that it holds; in ROUND_COMPARE, its messages' balance
} Ballot;

// Fill in the first two members, and zero the rest.
typedef struct {
    const Communicators *communicators;
    double patience; // for the other ranks to come, in seconds, or 0 for each communicator's own

    SavedFailure failure;
    bool is_told; // the failure says whose it is
    // Its ranks were found to be in different calls, so their later rounds would not pair up.
    bool is_out_of_step[COMMUNICATORS_MAX];
} Vote;

// Keeps this rank's own failure. The first stands, except that any other outweighs a miss.
void vote_note(Vote *vote, Status status);
// Keeps the failure that this rank has the line `own` where rank `other` has `theirs`.
void vote_note_unlike(Vote *vote, const Membership *member, const char *own, int other,
                      const char *theirs);
// The failure so far. After a round it is a failure on all ranks or on none, and likewise a miss.
Status vote_result(const Vote *vote);

// One round in one communicator. `terms` may be NULL. Returns whether it has several ranks, none
// has failed and all have the same terms; only then can their ballots be read.
bool vote_cast(Vote *vote, size_t index, Round round, Ballot ballot, const char *terms);
Ballot vote_ballot(const Communicator *communicator, int rank);

// One round in each communicator, in order of name. A failure thus crosses a grid of them.
void vote_round(Vote *vote, Round round);
