// Hands a collective to NCCL, in NCCL's terms.
#pragma once

#include "bundle/collective.h"
#include "runtime/driver.h"
#include "runtime/membership.h"

// Refuses what this NCCL or this GPU can't do. Finding that out from the call would break the
// communicator.
Status nccl_check_support(const Communicator *communicator, const Collective *collective);

// The collective has live addresses, and if it is in place it is so at this rank's own piece.
// `what` names the call in a message. A failure breaks the communicator.
Status nccl_call(Communicator *communicator, Channel *channel, const Collective *collective,
                 const char *what, CUstream stream);
