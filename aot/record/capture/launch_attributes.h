// Reads what a kernel node has besides its kernel, sizes and arguments: its attributes and its
// context. Each is kept in the plan, is known to be only a hint, or is refused.
#pragma once

#include "aot/record/capture/kernels.h"

// Refuses a state whose context has only a part of the GPU.
Status capture_check_own_context(const Device *device);
// `context` is the node's, or NULL if the driver doesn't say.
Status capture_check_context(const Device *device, CUcontext context);
// `launch` already names its kernel, whose flags may be added to.
Status capture_attributes(Capture *capture, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *live,
                          Launch *launch);
