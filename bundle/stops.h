// The rules for a graph's stops, and how they are shown to people.
#pragma once

#include "bundle/plan.h"

// It ends with NULL.
extern const char *const stop_kind_names[STOP_KIND_COUNT + 1];

// One more than the index of the graph's last assumption among its stops, or 0 if it has none.
size_t assumptions_end(const Graph *graph);

// How much of the state a miss copies back.
uint64_t undo_bytes(const Graph *graph);

// Refuses an assumption after a pause in the midst of the graph, whose work a miss couldn't take
// back. The positions must be valid. A fault is STATUS_INVALID, in words for a user, and so are
// those of the next three functions.
Status stops_check_order(const Graph *graph);
// Refuses an assumption after a collective, for ranks that don't hear of each other's misses.
Status stops_check_alone(const Graph *graph);
// Refuses a collective before an assumption that writes to an input, or to state whose undo isn't
// copied before it.
// Verification can't find one, since its stand-in may change nothing. Addresses must be valid.
Status stops_check_collectives(const Plan *plan, const Graph *graph);
// Checks that an assumption is about a small output with no gaps, and has as many bytes.
Status assumption_check(const Plan *plan, const Stop *stop);
// The output of an assumption that has passed that check.
const Tensor *assumption_tensor(const Plan *plan, const Stop *stop);

// Writes one element, such as "true", "-3" or "0.5". A type that C lacks is shown by its bits.
void element_write(Text *text, uint32_t type, const uint8_t *element);
// "'count' is 3", or "'mask' is [true, false, ...]". Never NULL.
const char *assumption_show(Pool *pool, const Plan *plan, const Stop *stop);
