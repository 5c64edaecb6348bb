// Reads a trainer's description of a collective.
#pragma once

#include "bundle/collective.h"
#include "megaaot_aot.h"

// Checks it, and copies it into the pool with live addresses. `given_size` may be that of an
// earlier version of the struct.
Status collective_from_public(Pool *pool, const megaaot_collective *given, size_t given_size,
                              Collective *collective);
