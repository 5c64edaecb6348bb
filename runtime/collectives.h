// Binds a plan's collectives to live communicators and memory, and queues them.
#pragma once

#include "runtime/membership.h"
#include "runtime/routes.h"

typedef struct {
    Collective collective; // with the addresses that NCCL is given
    uint32_t lane;
    Communicator *peers; // NULL if no other rank takes part
    Channel *channel;    // once the groups are joined
    Route route;         // with no peers, its copies are all that there is to do
} LiveCollective;

// A zeroed one can be freed.
typedef struct {
    LiveCollective ***at; // by graph and then by node. Either may be NULL where there is none
    CUdeviceptr staging;
} Collectives;

// Refuses a block that needs a communicator which isn't there, or one of another size. Bit i of
// `used` is set if the block uses the list's item i. One with a single rank counts too, so that a
// rank which is alone in its group confirms a launch as often as its peers do.
Status collectives_check(const Device *device, const Communicators *communicators,
                         const Graph *graph, const Block *block, bool *has_any, uint32_t *used);

// For a plan that has passed that check, and whose memory is in place. It involves no other rank.
Status collectives_prepare(Pool *pool, const Device *device, const Plan *plan, const Memory *memory,
                           const Communicators *communicators, Collectives *collectives);
// Gives each its channel. All ranks do this together.
Status collectives_join_groups(const Plan *plan, const Collectives *collectives);
void collectives_free(const Device *device, Collectives *collectives);

// NULL for a node that is no collective.
LiveCollective *collective_at(const Collectives *collectives, const Plan *plan, const Graph *graph,
                              size_t node);
// Whether NCCL has anything to do. A rank may have no message in a send_receive of its peers.
bool collective_calls_nccl(const LiveCollective *live);
// Queues all of it: its route's copies, and the call between them.
Status collective_queue(const Driver *driver, const LiveCollective *live, CUstream stream);
