// Binds a plan's collectives to live communicators, and captures them into graphs.
#ifndef RUNTIME_COLLECTIVES_H
#define RUNTIME_COLLECTIVES_H

#include "runtime/graph.h"

// Refuses a graph that needs a communicator which isn't there, or one of another size.
Status collectives_check(const Device *device, const Communicators *communicators,
                         const Graph *graph, bool *has_any);

// Adds the collectives that span several ranks to `built`, which must still be empty. NCCL makes
// several nodes of one, so edges lead to its `entries[i]`, and from its `exits[i]`. All ranks do
// this together.
Status collectives_add(Pool *pool, const Linkage *linkage, const Graph *graph, CUgraph built,
                       CUgraphNode *entries, CUgraphNode *exits);
// What a collective comes to for a rank that is by itself: a copy, or nothing.
Status collective_alone(Pool *pool, const Linkage *linkage, const Node *node, Node *alone);

#endif
