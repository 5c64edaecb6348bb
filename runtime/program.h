// A bundle made live in a context: modules loaded, memory in place, graphs ready to launch.
#pragma once

#include "bundle/bundle.h"
#include "runtime/assumptions.h"
#include "runtime/blocks.h"
#include "runtime/modules.h"
#include "runtime/plain.h"

// In seconds. Opening cuBLASLt and choosing its algorithms count as modules.
typedef struct {
    double modules, memory, build, instantiate;
} LoadTimes;

// A zeroed one has the defaults.
typedef struct {
    GraphMode mode;
    bool shares_modules;
    bool has_roll_call; // if it has collectives, it is loaded with no ranks and enrolled later
} ProgramOptions;

typedef struct {
    Block nodes;
    bool has_collectives;
    uint32_t communicators_used; // as collectives_check gives them
    CUgraph built;               // only while loading
    CUgraphExec executable;
} LiveBlock;

typedef struct {
    const Graph *planned;
    LiveBlock *blocks; // as blocks_cover gives them
    size_t block_count;
    bool has_collectives;
    PlainNode *plain;      // in place of the blocks' CUDA graphs, if those are off
    int failed_assumption; // in its last launch or check, or -1
} LiveGraph;

// How far the launch of a graph that has stops has come.
typedef struct {
    const LiveGraph *paused;  // the graph, while it waits for its next part
    size_t next_stop, pauses; // the second counts those that it has come to
    uint64_t first_offset;    // of the random numbers, before it began
    bool is_check;            // it will be taken back after its last assumption
    bool owes_roll_call;      // an assumption has held, and the other ranks haven't heard
    bool is_to_repeat;        // it was taken back because another rank's assumption failed
} Progress;

// What a rank says at a roll call. All then go by the last of these that any has said.
typedef enum { ANSWER_READY, ANSWER_AGAIN, ANSWER_DECLINED } Answer;

// Takes this rank's answer, and gives the one to go by. It builds the graphs if they need it. If
// `own` is a failure, it fails with that on all ranks.
typedef struct {
    Status (*call)(void *user, const LiveGraph *graph, Status own, Answer *answer);
    void *user;
} RollCall;

// Start one with `options`, and zero the rest. It can be unloaded then, or after a failed load.
typedef struct {
    ProgramOptions options;
    Device device;
    const Plan *plan;
    const CubinKernel *details;
    Modules modules;
    Memory memory;
    Communicators communicators;
    Collectives collectives;
    Matmuls matmuls;
    Assumptions assumptions;
    LiveGraph *graphs;
    // The graph that has had only some of its blocks launched, if any, and where it goes on.
    const LiveGraph *unfinished;
    size_t next_block;
    CUstream stream;
    Progress progress;
    RollCall roll_call;   // once it is enrolled
    bool has_lost_memory; // since the last pause, it has had to take its scratch or saved area back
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
// Between the two, for verification: divides a graph at these counts of its nodes too, so that
// it is launched by block. Nothing else may use the arena's scratch between those launches.
Status program_split(Pool *pool, Program *program, size_t graph, const uint32_t *positions,
                     size_t count);
// Joining a group and capturing a collective wait for peers, so all must have prepared the same.
// It can be done again, while no launch is unfinished.
Status program_build(Program *program);
// Whether it has both collectives and the option of a roll call. Its ranks then build it together,
// at a launch, after it has been given their communicator.
bool program_needs_roll_call(const Program *program);
Status program_enroll(Pool *pool, Program *program, Communicator *communicator);
Linkage program_linkage(const Program *program);

// The rest work from any thread. A recorded plan is launched only with its state, inputs and seed.
// An assumption that fails is STATUS_MISS. megaaot.h has the rules for each of these.
Status program_launch(Program *program, size_t graph, CUstream stream);
Status program_launch_block(Program *program, size_t graph, size_t block, CUstream stream);
Status program_launch_part(Program *program, size_t graph, size_t part, CUstream stream);
Status program_check_assumptions(Program *program, size_t graph, CUstream stream);
// Both are NULL past the last.
const char *program_block_name(const Program *program, size_t graph, size_t block);
const char *program_pause_name(const Program *program, size_t graph, size_t index);
// `source` is on the host or the device. If it is the tensor itself, nothing is copied.
Status program_write(Program *program, size_t tensor, const void *source, CUstream stream);
// Waits for the context's work first. If that can never end, the GPU's side is left as it is.
void program_unload(Program *program);
