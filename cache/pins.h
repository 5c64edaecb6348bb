// Pins keep a set of keys from being collected, for good or until a time. Each is a small text file
// in the tier's pins/ directory, named after the set and the time. So no pin overwrites a longer
// one, and neither tier needs a lock.
#ifndef CACHE_PINS_H
#define CACHE_PINS_H

#include "cache/shared.h"

typedef struct {
    const char *name; // of the program
    const Digest *keys;
    size_t key_count;
} PinSet;

// `expires` is in seconds since 1970, or 0 for never. Pinning again never shortens a pin, since
// another job may rely on it; `expires` comes back as the time that holds.
Status pins_add(const Directory *directory, Pool *pool, PinSet set, int64_t *expires);
// STATUS_MISS if the set is not pinned.
Status pins_remove(const Directory *directory, Pool *pool, PinSet set);

// The pinned keys. A pin that can't be read is a failure, since collecting past it could lose what
// it protects. `litter`, unless NULL, gets the pins that have expired.
Status pins_read(const Directory *directory, Pool *pool, DigestMap *keys, Litter *litter);

#endif
