// Launches a graph's blocks, with no regard for its stops. parts.c builds the rest on this.
#pragma once

#include "runtime/program.h"

// Launches the blocks from `first` up to `end`, if it is their turn. It works from any thread.
Status launch_blocks(Program *program, const LiveGraph *graph, size_t first, size_t end,
                     CUstream stream);

// The rest need the context to be current.

// Takes the scratch and the graph's random numbers, once the state and the inputs are written.
Status launch_begin(Program *program, const LiveGraph *graph, CUstream stream);
// If it `begins` the launch, it does that first.
Status launch_block(Program *program, const LiveGraph *graph, size_t index, bool begins,
                    CUstream stream);
// Gives up on a graph that has run in part, and says so in the current failure.
void launch_abandon(Program *program, const LiveGraph *graph);
