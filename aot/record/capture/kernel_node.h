// Reads the kernel nodes of a live graph, and collects the kernels and modules that they use.
#pragma once

#include "aot/record/capture/kernels.h"

// Reads one kernel node, adding its kernel and module to the plan if they are new.
Status capture_launch(Capture *capture, CUgraphNode node, Launch *launch);
// STATUS_INVALID, with advice, if the node is one of NCCL's kernels.
Status capture_refuse_nccl(const Capture *capture, CUgraphNode node);

// For keying a DigestMap by a handle.
Digest digest_of_handle(const void *handle);
