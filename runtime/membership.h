// The communicators that a bundle is loaded with, by the names that its collectives use.
#pragma once

#include "bundle/key.h"

enum { COMMUNICATORS_MAX = 16 };

// communicator_state.h defines these. The public handle is the same thing as the first.
typedef struct megaaot_communicator Communicator;
typedef struct Channel Channel;

typedef struct {
    char name[NAME_LENGTH_MAX];
    Communicator *communicator;
} Membership;

// What becomes of collectives on a communicator that the list lacks.
typedef enum {
    MISSING_IS_REFUSED,
    MISSING_IS_ONE_RANK, // this rank by itself
    MISSING_STANDS_IN,   // each runs as its stand-in, for however many ranks it is
} MissingCommunicator;

// A zeroed one has none. It takes no memory, so a rank that has run out can still tell the others.
typedef struct {
    Membership items[COMMUNICATORS_MAX]; // in order of name
    size_t count;
    MissingCommunicator missing;
} Communicators;

// Adds one, or replaces the one of that name, and becomes a user of it.
Status communicators_put(Communicators *list, const char *name, Communicator *communicator);
// NULL if there is none of that name.
Communicator *communicators_find(const Communicators *list, const char *name);
// Fails, with its first cause, if any of them is broken.
Status communicators_check(const Communicators *list);
void communicators_copy(Communicators *copy, const Communicators *list);
void communicators_release(Communicators *list);
