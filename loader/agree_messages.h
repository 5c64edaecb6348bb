// Checks that the ranks' sends and receives pair up. Ranks may differ in those, so they can't be
// compared as text, and NCCL would hang on a pair that doesn't match, or mix up its bytes.
//
// A rank's *balance* is the sum of a hash of each send, less that of each receive. A send and its
// receive have the same hash, so the balances of all ranks add up to 0 if every message pairs up.
#pragma once

#include "bundle/plan.h"
#include "loader/vote.h"

// This rank's balance in each send_receive of a plan. A zeroed one has none.
typedef struct {
    struct Balance *items;
    size_t count;
} Balances;

// With `by_group`, every other collective has one too: the hash of its size and its root, less the
// same for the next rank in its group. So ranks may differ in those, unless they share a group.
Status balances_list(Pool *pool, const Plan *plan, const Communicators *communicators,
                     bool by_group, Balances *balances);
// What goes in the `content` of this rank's ballot in that communicator.
Digest balances_total(const Balances *balances, const Membership *member);
// After those ballots have been cast, with the same terms: notes a failure on every rank, which
// names the collective, unless they add up.
void balances_compare(Vote *vote, const Membership *member, const Balances *balances);
