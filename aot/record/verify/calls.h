// One call of a replay. Its graph is launched piece by piece, and passes its stops unchecked.
#pragma once

#include "aot/record/verify/trial.h"
#include "runtime/program.h"

typedef struct {
    Program *program;
    const LiveGraph *graph;
    size_t next_block;
} ReplayCall;

// Gives the trial's call in progress its inputs. Nothing is launched yet.
Status replay_call_start(Program *program, const Trial *trial, ReplayCall *call);
// Runs on until this many nodes are done, and waits. The graph must have been split there.
Status replay_call_run_to(ReplayCall *call, size_t position);
