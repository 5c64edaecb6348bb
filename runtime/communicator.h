// Makes and ends a communicator: joins the ranks through NCCL, and starts and stops its threads.
#pragma once

#include "runtime/communicator_state.h"

// Every rank calls one of these, with its context current. `id` isn't read if `size` is 1.
Status communicator_from_id(const NcclId *id, int rank, int size, double timeout,
                            Communicator **made);
// Nothing of `parent` is used once this has succeeded.
Status communicator_from_nccl(NcclComm parent, double timeout, Communicator **made);

// One that plays this rank of that many, and reaches no other.
Status communicator_stand_in(int rank, int size, Communicator **made);

void communicator_retain(Communicator *communicator);
// Takes NULL. The last user must have destroyed its graphs, for which NCCL would wait.
void communicator_release(Communicator *communicator);
