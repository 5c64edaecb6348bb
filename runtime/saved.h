// Saved areas: where a recorded forward graph leaves what its backward graph reads. Unlike scratch,
// one is not shared with other layers, but only with the bundles that name the same area.
#pragma once

#include "runtime/span.h"

typedef struct {
    Device device;
    Span span;
    const void *writer; // whose forward graph has filled it, until a backward graph has run
    const void *user;   // whose inputs it holds

    int users;
} SavedArea;

// These three are thread-safe. The last to leave waits for the context's work, and gives the memory
// back. Leaving takes NULL.
Status saved_join(const Device *device, uint64_t address, SavedArea **joined);
Status saved_need(SavedArea *area, uint64_t bytes);
void saved_leave(SavedArea *area);
// Whether these bytes lie in more than one of its pieces.
bool saved_straddles(const SavedArea *area, uint64_t address, uint64_t bytes);
// How much of a saved region has no memory behind it yet.
uint64_t saved_lacks(const Region *region);

// Before each launch. A backward graph may use up what it reads, so each needs a forward one.
Status saved_take_turn(SavedArea *area, const void *user, const Graph *graph);
