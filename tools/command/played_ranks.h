// `megaaot record --ranks`: runs a trainer as one rank after another, each with no peers, and works
// out what each rank's bundles take of its GPU.
#pragma once

#include "tools/command/cli/command.h"
#include "tools/command/guard/judge.h"

typedef struct {
    uint32_t rank;
    size_t bundle_count;
    uint64_t state_bytes, scratch_bytes;
} PlayedRank;

// Fill in the first five members, and zero the rest.
typedef struct {
    Invocation *call;
    Cache *cache;
    const char *key_log; // to which the trainer adds the key of each bundle that it loads
    Status (*run_trainer)(const Invocation *call, Guard *guard);
    uint32_t size; // of the job

    Guard guard;       // whose folder the trainer is told of
    size_t log_bytes;  // that earlier ranks have written
    PlayedRank *ranks; // in the order in which they were played
    size_t count;
} PlayedRanks;

Status played_ranks_run(PlayedRanks *played, bool plays_all);
// These two report nothing if no rank was played.
void played_ranks_write_json(Json *json, const PlayedRanks *played);
void played_ranks_print(const PlayedRanks *played);
