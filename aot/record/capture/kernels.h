// The kernels and modules that a capture has met so far.
#pragma once

#include "base/digest_map.h"
#include "bundle/cubin.h"
#include "runtime/device.h"

typedef struct {
    CUmodule handle;
    Cubin cubin;
} LiveModule;

// Fill in the first three members, and zero the rest.
typedef struct {
    Pool *pool;
    const Device *device;
    Plan *plan;

    LiveModule *modules;  // for each of the plan's
    CubinKernel *details; // for each of the plan's kernels
    DigestMap kernel_of_function;
} Capture;
