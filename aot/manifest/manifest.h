// A manifest, read and checked as far as can be without its values or its machine code.
// docs/manifest.md is the language's manual.
//
// A member that changes what is built must also be written by manifest_describe, or the revision
// won't follow it.
#ifndef AOT_MANIFEST_MANIFEST_H
#define AOT_MANIFEST_MANIFEST_H

#include "aot/manifest/expression.h"
#include "aot/passes/buckets.h"
#include "aot/passes/schedule.h"
#include "base/suggest.h"

// The values that a dim or a config name takes.
typedef struct {
    Value *values;
    size_t count;
} Choices;

typedef struct {
    const char *name;
    const Expression *value;
} Define;

// Literal text, then the expression that was in braces after it, if any.
typedef struct {
    const char *text;
    const Expression *expression;
} EntryPiece;

typedef struct {
    const char *name;
    Place source_place, entry_place;
    const char *source; // this and the directories are paths from the current directory
    const char *text;   // of a built-in kernel, whose source is only a name
    const char **include;
    size_t include_count;
    EntryPiece *entry;
    size_t entry_count;
    Define *defines;
    size_t define_count;
    const char **options;
    size_t option_count;
} KernelSpec;

typedef struct {
    const char *name;
    Place place;
    Role role;
    Type type;
    const Expression **shape;
    size_t rank;
} TensorSpec;

typedef enum { USE_IN, USE_OUT, USE_INOUT, USE_VALUE } Use;

// What a hook calls `bucket` and `wire`, in place of a tensor's index.
#define TENSOR_BUCKET SIZE_MAX
#define TENSOR_WIRE (SIZE_MAX - 1)

typedef struct {
    Place place;
    Use use;
    size_t tensor;
    Type type; // of a value
    const Expression *value;
} Argument;

typedef struct {
    Place place;
    const Expression *sizes[3]; // NULL stands for 1
} Extents;

typedef enum { STEP_ZERO, STEP_LAUNCH, STEP_COLLECTIVE, STEP_SYNC } StepKind;

typedef struct {
    uint32_t kind, reduction;
    const char *communicator;
    const Expression *root; // NULL stands for 0
} CollectiveSpec;

typedef struct {
    StepKind kind;
    Place place;
    // A zero step has one, which is `out`. A collective has an `inout`, or an `in` and an `out`.
    Argument *arguments;
    size_t argument_count;
    size_t kernel;
    Extents grid, block;
    const Expression *shared, *flops;
    CollectiveSpec collective;
    size_t group; // of gradients, for a sync step
} Step;

typedef struct {
    const char *name;
    Step *steps;
    size_t step_count;
} GraphSpec;

typedef enum { HOOK_AVERAGE, HOOK_SUM, HOOK_BF16 } Hook;

// A group of gradients that are bucketed together. Expressions in its steps take one more field,
// the bucket's length.
typedef struct {
    const char *name;
    Place place;
    Argument *tensors;
    size_t tensor_count;
    const Expression *bucket_bytes; // NULL stands for the default
    uint32_t closing, hook;
    bool has_wire;
    Type wire;
    Step reduce; // on the bucket
    GraphSpec before, after;
} GradientSpec;

enum { SCHEDULE_OPTION_COUNT = 16 };

// Kernels, tensors, gradients and graphs are in order of name. What the compiler adds to them has a
// name that starts with '~', and so comes last.
typedef struct {
    const char *path, *name;
    Field *fields;    // dims, then config, each with its first value
    Choices *choices; // for each field
    size_t field_count;
    Target *targets;
    size_t target_count;
    KernelSpec *kernels;
    size_t kernel_count;
    TensorSpec *tensors;
    size_t tensor_count;
    GradientSpec *gradients;
    size_t gradient_count;
    size_t *group_of; // for each tensor, one more than its group of gradients, or 0
    // The bf16 hook's two steps, if any group has it.
    GraphSpec compression;
    GraphSpec *graphs;
    size_t graph_count;
    bool has_collectives;
    const Expression *schedule[SCHEDULE_OPTION_COUNT]; // NULL stands for the default
    Profile profile;
} Manifest;

Status manifest_read(Pool *pool, const char *path, Manifest *manifest);

// The program as canonical text, without its values, its targets or any path.
void manifest_describe(Text *text, const Manifest *manifest);

// For the parts of the reader: a cursor at the start of a scalar, which `what` names.
Status manifest_cursor(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                       Cursor *cursor);
// A scalar that is one whole expression.
Status manifest_expression(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                           const Expression **expression);
Status manifest_check_name(const Item *name, const char *what);
// A mapping's member, which is one of `names`. `index` is left alone if there is no such member.
Status manifest_choice(const Item *mapping, const char *key, const char *const *names,
                       uint32_t *index);
// A path that starts from the manifest's directory.
Status manifest_path(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                     const char **path);
// "a, b" and [a, b] name the same things in `array`. They come as arguments that are `out`.
Status manifest_names(Pool *pool, const Item *item, const char *key, const char *what,
                      NamedArray array, Argument **names, size_t *count);
// Arguments as far as there are commas.
Status manifest_arguments(Cursor *cursor, const Manifest *manifest, Step *step);
Status manifest_read_launch(Pool *pool, const Manifest *manifest, const Item *item,
                            GraphSpec *graph);

Status manifest_read_values(Pool *pool, const Item *root, Manifest *manifest);
Status manifest_read_kernels(Pool *pool, const Item *root, Manifest *manifest);
Status manifest_read_gradients(Pool *pool, const Item *root, Manifest *manifest);
Status manifest_read_graphs(Pool *pool, const Item *root, Manifest *manifest);

#endif
