// One manifest on its way to bundles: its revision, the units that a combination of its values
// needs, and the plan that is made from their results.
#ifndef AOT_ASSEMBLE_H
#define AOT_ASSEMBLE_H

#include "aot/compile/batch.h"
#include "aot/manifest/unroll.h"

typedef struct {
    const Manifest *manifest;
    const Toolkit *toolkit;
    const Sources **sources; // for each kernel
    const char *text;        // all that the revision is the digest of
    Digest revision;
} Recipe;

// Reads every source, once. Nothing is compiled. `time_limit` is for importing a Triton file.
Status recipe_make(Pool *pool, const Manifest *manifest, const Toolkit *toolkit, double time_limit,
                   Recipe *recipe);

// Where one kernel of one bundle is compiled.
typedef struct {
    size_t task, entry; // in the batch, and in the task's unit
    uint32_t module;
} Placement;

typedef struct {
    const Identity *identity;
    Key key;
    Unrolled program;
    Placement *placements; // for each kernel
    size_t module_count;
} Assembly;

// Adds the units that the bundle needs. Kernels with one source, defines and options share a unit,
// and so a module and its variables, as they would in a program that nvcc built.
Status assembly_begin(const Recipe *recipe, Batch *batch, Assembly *assembly);
// Turns the failure of `batch_run` into one for the user, if it was this bundle's unit that failed.
// Returns STATUS_OK if it wasn't.
Status assembly_blame(const Recipe *recipe, const Batch *batch, const Assembly *assembly);
// Lowers, schedules and encodes the plan, sending an event after each.
Status assembly_finish(Pool *pool, const Recipe *recipe, const Batch *batch,
                       const Assembly *assembly, Bytes **parts, size_t *count);

#endif
