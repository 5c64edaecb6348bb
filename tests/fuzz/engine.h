// Runs a target on its seeds, and then on mutants of them, keeping those that cover something new.
#ifndef TESTS_FUZZ_ENGINE_H
#define TESTS_FUZZ_ENGINE_H

#include "tests/fuzz/target.h"

typedef struct {
    // Its `corpus` carries over from run to run. Each input is first written to its `input`, so
    // that is where a crash leaves the cause, and the next run starts with it.
    const char *directory;
    uint64_t seed;
    uint64_t runs;  // of mutants
    double seconds; // of CPU time. The run ends at either limit
} FuzzOptions;

typedef struct {
    uint64_t seeds, seeds_taken, runs, taken;
    size_t edges, corpus;
    double seconds;
} FuzzResult;

// A finding ends the process: by a sanitizer, by MUST, or by SIGPROF if one input takes too long.
Status fuzz(const FuzzTarget *target, const Samples *samples, FuzzOptions options,
            FuzzResult *result);

#endif
