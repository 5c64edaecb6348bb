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
    CUmodule *modules;
    CUfunction *functions;
    Memory memory;
    CUgraphExec *graphs;
    LoadTimes times;
    bool ready;
} Program;

// The device's context must be current. The bundle and the pool must outlive the program.
Status program_load(Pool *pool, const Device *device, const Bundle *bundle, const Binding *bindings,
                    size_t binding_count, Program *program);
// These two work from any thread.
Status program_launch(const Program *program, size_t graph, CUstream stream);
// Waits for the context's work first.
void program_unload(Program *program);

#endif
