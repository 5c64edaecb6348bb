// Compiles a unit of CUDA source with NVRTC, and finds the types of its entries' parameters.
#ifndef AOT_COMPILE_CUDA_UNIT_H
#define AOT_COMPILE_CUDA_UNIT_H

#include "aot/compile/unit.h"

// Runs NVRTC in this process, so it is for a worker to call. Errors in the source are a result;
// a failure is something that may not happen again.
Status cuda_compile(Pool *pool, const Toolkit *toolkit, const Unit *unit, UnitResult *result);

#endif
