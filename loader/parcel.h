// A cache's entry as one run of bytes, for sending to another rank. It stays compressed and signed.
#ifndef LOADER_PARCEL_H
#define LOADER_PARCEL_H

#include "cache/cache.h"

// Leaves `parcel` as it is on failure.
Status parcel_pack(Pool *pool, const Entry *entry, Bytes *parcel);
// Checks all that a hit in a cache is checked for, and that it has one of `keys` unless that is
// NULL. Set `hit->path` first, for the message. The hit points into the parcel.
Status parcel_open(Pool *pool, Bytes parcel, const Digest *keys, size_t key_count,
                   const Trust *trust, Judge judge, Hit *hit);

#endif
