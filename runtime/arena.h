// Device memory at fixed addresses, for recorded plans (bundle/plan.h has the map). Addresses are
// the process's, so this state is global. All of it is thread-safe.
#pragma once

#include "runtime/span.h"

// One slot in use: a state, and the scratch that all its bundles share.
typedef struct {
    Device device;
    uint32_t slot;
    Digest layout;
    Span state, scratch;
    // Which of the state's tensors, in order of name and without gradients, have been given values.
    bool *given;
    size_t tensor_count, given_count;
    // Graphs on several ranks. NCCL may have registered the very pages that those use.
    int pins;
    const void *scratch_user; // whose inputs the scratch holds
    int users;
} Arena;

enum { ARENA_ANY_SLOT = -1 };

typedef struct {
    int slot;
    Digest layout;
    uint64_t bytes; // that are needed now
    size_t tensor_count;
    bool must_be_new; // otherwise a state of the same layout in that slot is the one meant
} StateShape;

// A new state starts as zeros.
Status arena_join(const Device *device, StateShape shape, Arena **arena);
// Takes NULL. The last to leave waits for the context's work, and gives the memory back.
void arena_leave(Arena *arena);

// Puts memory behind the first `bytes` of its state or its scratch. What a state gains is zeros.
Status arena_need(Arena *arena, Span *area, uint64_t bytes);
// Waits for the context's work, and gives an area's memory back. The addresses stay reserved, so
// graphs can run again once it is back. An arena that is pinned keeps its memory.
Status arena_release(Arena *arena, Span *area);
// Whether these bytes lie in more than one piece of its state or its scratch.
bool arena_straddles(const Arena *arena, uint64_t address, uint64_t bytes);
// How much of a state or scratch region has no memory behind it yet.
uint64_t arena_lacks(const Region *region);

// Pages of constants. Each is counted, and starts as zeros.
Status arena_join_pages(const Device *device, uint64_t address, uint64_t bytes);
void arena_leave_pages(uint64_t address, uint64_t bytes);
