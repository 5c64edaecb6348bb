// A bundle made live in a context: modules loaded, memory in place, graphs ready to launch.
#ifndef RUNTIME_PROGRAM_H
#define RUNTIME_PROGRAM_H

#include "bundle/bundle.h"
#include "runtime/memory.h"

// In seconds.
typedef struct {
    double modules, memory, build, instantiate;
} LoadTimes;

// A zeroed one can be unloaded, and so can one whose loading failed.
typedef struct {
    Device device;
    const Plan *plan;
    const CubinKernel *details;
    CUmodule *modules;
    CUfunction *functions;
    Memory memory;
    CUgraphExec *graphs;
    LoadTimes times;
    bool ready;
    // For a recorded plan: which inputs have been written, and each state tensor's place among
    // those.
    bool *input_given;
    size_t input_count, inputs_given, *state_index;
    bool has_seed;
    uint64_t seed, offset;
} Program;

// The device's context must be current. The bundle and the pool must outlive the program.
Status program_load(Pool *pool, const Device *device, const Bundle *bundle, const Binding *bindings,
                    size_t binding_count, Program *program);
// These three work from any thread. A recorded plan is launched only with its state, inputs and
// seed.
Status program_launch(Program *program, size_t graph, CUstream stream);
// `source` is on the host or the device. If it is the tensor itself, nothing is copied.
Status program_write(Program *program, size_t tensor, const void *source, CUstream stream);
// Waits for the context's work first.
void program_unload(Program *program);

#endif
