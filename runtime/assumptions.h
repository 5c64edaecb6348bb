// Compares what a graph has computed with what it assumes, and undoes its writes to the state.
#pragma once

#include "runtime/memory.h"

// A zeroed one can be freed.
typedef struct {
    uint8_t *found; // pinned, with room for all the assumptions of any one graph
} Assumptions;

// It takes nothing if the plan has no assumption.
Status assumptions_prepare(const Device *device, const Plan *plan, Assumptions *assumptions);
void assumptions_free(const Device *device, Assumptions *assumptions);

// Copies the outputs of these assumptions to the host, and waits for the stream once. At the first
// that doesn't hold it returns STATUS_MISS, and its index among them as `failed`.
Status assumptions_compare(const Device *device, const Plan *plan, const Memory *memory,
                           const Assumptions *assumptions, const Stop *stops, size_t count,
                           CUstream stream, size_t *failed);

// Copies back the state that the graph has set aside, and waits for that.
Status assumptions_undo(const Device *device, const Memory *memory, const Graph *graph,
                        CUstream stream);
