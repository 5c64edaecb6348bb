// Chooses the addresses that NCCL is given, and the copies that take a collective's data there and
// back. Usually those are its own addresses, and there is no copy. There are two exceptions.
//
// - NCCL gathers or scatters in place only at the rank's own piece, and a bundle may serve other
//   ranks than the one that recorded it.
// - NCCL registers a buffer by the piece of the arena in which it starts, and older releases then
//   reach past that piece's end. So a buffer that lies in two goes through staging memory. The
//   pieces can't be merged instead, since another bundle's graphs may have registered them.
#pragma once

#include "runtime/memory.h"
#include "runtime/stand_in.h"

typedef struct {
    LocalCopies before, after;
    uint64_t staged_bytes;
} Route;

// Changes the collective's live addresses to NCCL's. `place` is this rank's in the group, and
// `staging` must have room for the route's staged_bytes by the time that it runs.
Status route_choose(Pool *pool, const Memory *memory, uint32_t place, CUdeviceptr staging,
                    Collective *collective, Route *route);
