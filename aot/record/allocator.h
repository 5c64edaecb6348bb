// The memory of the recording in progress. The allocation functions take no handle, because a
// framework calls them, so a process has one recording at a time.
#ifndef AOT_RECORD_ALLOCATOR_H
#define AOT_RECORD_ALLOCATOR_H

#include "runtime/arena.h"

// Fails if there is a recording already.
Status allocator_begin(Arena *arena);
void allocator_end(void);
// How much of the scratch has been handed out since the beginning.
uint64_t allocator_scratch_used(void);

#endif
