// Makes the two NCCL communicators of a group of ranks.
//
// Both are non-blocking, because NCCL allows an abort only while no thread is inside it. Both come
// from ids of their own. One that was split from another would share the other's abort flag if that
// has `splitShare`, so aborting either would end the kernels of both.
#ifndef RUNTIME_JOIN_H
#define RUNTIME_JOIN_H

#include "runtime/communicator.h"

// Waits for the other ranks until the communicator is broken, and beyond that inside a trainer's
// blocking one. Whatever it has set `data` and `control` to must be ended, even after a failure.
Status join_ranks(Communicator *communicator, NcclComm *data, NcclComm *control);

#endif
