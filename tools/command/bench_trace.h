// Counts the kernels that the GPU itself reports having run, through CUPTI. One trace at a time.
#ifndef TOOLS_COMMAND_BENCH_TRACE_H
#define TOOLS_COMMAND_BENCH_TRACE_H

#include "bundle/plan.h"
#include "tools/command/receipt.h"

// A pattern is matched against a kernel's symbol, and against what the plan calls that symbol.
Status trace_begin(const Plan *plan, NamedKernel *kernels, size_t count);
// The GPU must be idle. It follows every trace_begin that succeeded.
Status trace_end(void);

#endif
