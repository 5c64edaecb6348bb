// What `run` and `bench` share: from their options to a graph that is ready to launch.
#ifndef TOOLS_COMMAND_RUN_STAGES_H
#define TOOLS_COMMAND_RUN_STAGES_H

#include "base/launcher.h"
#include "loader/load.h"
#include "tools/command/selection.h"

// clang-format off
#define RUN_OPTIONS \
    SET_OPTION, \
    {.name = "graph", .value = "NAME", .help = "which graph, if there are several"}, \
    {.name = "graphs", .value = "whole|block|off", .help = "the graph mode (MEGAAOT_GRAPHS)"}, \
    {.name = "in", .value = "NAME=FILE", .help = "fill a tensor from a .npy file first", \
     .repeats = true}, \
    {.name = "state", .value = "DIR", \
     .help = "fill each parameter and state tensor from DIR/NAME.npy"}, \
    {.name = "seed", .value = "N", .help = "for a recording's random numbers (0)"}, \
    {.name = "out", .value = "NAME=FILE", .help = "save a tensor to a .npy file afterwards", \
     .repeats = true}, \
    {.name = "id-file", .value = "FILE", \
     .help = "run as one of a launcher's ranks, which meet through this new file"}, \
    {.name = "communicator", .value = "NAME", \
     .help = "what the bundle calls those ranks (world)", .repeats = true}
// clang-format on

typedef struct {
    const char *name, *path;
    const megaaot_tensor *tensor;
} Transfer;

typedef struct {
    Transfer *items;
    size_t count;
} Transfers;

// Start one with `call`, `least_steps` and the default `steps`.
typedef struct {
    const Invocation *call;
    Device device;
    JobPlace place;
    megaaot_communicator *communicator;
    megaaot_request *request;
    megaaot_bundle *bundle;
    megaaot_graph *graph;
    Transfers inputs, outputs;
    int64_t steps, least_steps, seed;
    double load_seconds;
} Run;

// These three go in turn. The first leaves a context and a request.
Status run_start(Run *run);
Status run_load(Run *run);
Status run_fill(Run *run);

// Launches the graph that many times, and waits for the GPU.
Status run_launch(const Run *run, megaaot_graph *graph, int64_t steps);
// One rank's failure is every rank's, so that none waits for it and none saves what it has.
Status run_conclude(const Run *run, Status status);
void run_end(Run *run);

#endif
