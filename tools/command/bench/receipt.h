// What a benchmark measured, and how it is written. docs/benchmarks.md lists the fields, and
// python/megaaot/torch/_bench.py writes the same.
#ifndef TOOLS_COMMAND_BENCH_RECEIPT_H
#define TOOLS_COMMAND_BENCH_RECEIPT_H

#include "bundle/key.h"

// The version rises when a field changes its meaning, and not when one is added.
enum { RECEIPT_VERSION = 1, RECEIPT_LAPS = 5 };

typedef struct {
    const char *name;
    double milliseconds;
} Phase;

typedef struct {
    Phase *items;
    size_t count;
} Phases;

typedef struct {
    const char *pattern;
    uint64_t runs;
} NamedKernel;

typedef struct {
    char name[256], driver[80]; // the driver's release is empty if it isn't known
    uint32_t sm_count, cuda;
    uint64_t memory;
} Gpu;

typedef struct {
    const char *label, *key;
    const Identity *identity;
    int64_t ranks, warmup, steps, tokens; // in a step, or 0
    double elapsed_ms, lap_step_ms[RECEIPT_LAPS], first_step_at;
    uint64_t peak_memory;
    Phases startup, load;
    Gpu gpu;
    const char *requested_graphs, *observed_graphs;
    NamedKernel *kernels;
    size_t kernel_count;
    const char **compilers;
    size_t compiler_count;
    bool compiled_while_timed;
} Receipt;

// What was requested and not observed, or "" if nothing. Never NULL.
const char *receipt_unmet(Pool *pool, const Receipt *receipt);
void receipt_write(Json *json, const Receipt *receipt);
void receipt_write_failure(Json *json, const char *label, const char *error);

#endif
