// A bundle made live in a context: modules loaded, memory in place, graphs ready to launch.
#ifndef RUNTIME_PROGRAM_H
#define RUNTIME_PROGRAM_H

#include "bundle/bundle.h"
#include "runtime/matmuls.h"
#include "runtime/membership.h"
#include "runtime/memory.h"

// In seconds. Opening cuBLASLt and choosing its algorithms count as modules.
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
    Communicators communicators;
    Matmuls matmuls;
    CUgraph *built; // only while loading
    CUgraphExec *graphs;
    bool *has_collectives; // for each graph
    LoadTimes times;
    bool ready, pins_arena;
    // For a recorded plan: which inputs have been written, and each state tensor's place among
    // those.
    bool *input_given;
    size_t input_count, inputs_given, *state_index;
    bool has_seed;
    uint64_t seed, offset;
} Program;

// Loading is these two in turn, with the device's context current. Preparing involves no other
// rank. The bundle and the pool must outlive the program.
Status program_prepare(Pool *pool, const Device *device, const Bundle *bundle,
                       const Binding *bindings, size_t binding_count,
                       const Communicators *communicators, Program *program);
// Capturing a collective can wait for its peers, so all must have prepared the same collectives.
Status program_build(Program *program);
// These three work from any thread. A recorded plan is launched only with its state, inputs and
// seed.
Status program_launch(Program *program, size_t graph, CUstream stream);
// `source` is on the host or the device. If it is the tensor itself, nothing is copied.
Status program_write(Program *program, size_t tensor, const void *source, CUstream stream);
// Waits for the context's work first. If that can never end, the GPU's side is left as it is.
void program_unload(Program *program);

#endif
