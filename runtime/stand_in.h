// What a collective comes to with no other rank: a few copies. For a group of one they are the
// collective itself. For a larger one they are its *stand-in*, which writes all that the collective
// writes, from what it reads, and the same on whichever rank. megaaot_aot.h lists each kind's.
#pragma once

#include "bundle/collective.h"
#include "runtime/driver.h"

typedef struct {
    CUdeviceptr to, from; // with no `from`, it writes zeros
    uint64_t bytes;
} LocalCopy;

// In order. A zeroed one has none.
typedef struct {
    LocalCopy *items;
    size_t count;
} LocalCopies;

// Adds nothing if the two addresses are the same.
Status local_copies_add(Pool *pool, LocalCopies *copies, LocalCopy copy);
// The stream may be capturing.
Status local_copies_queue(const Driver *driver, const LocalCopies *copies, CUstream stream);

// The collective has live addresses, and has passed its check.
Status stand_in_copies(Pool *pool, const Collective *collective, LocalCopies *copies);
