// A manifest, read and checked as far as can be without its values or its machine code.
// docs/reference/manifest.md is the language's manual.
//
// A member that changes what is built must also be written by manifest_describe, or the revision
// won't follow it.
#pragma once

#include "aot/manifest/model/step.h"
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

// A variable of a kernel's module, as a tensor.
typedef struct {
    size_t kernel;
    const char *symbol;
    const Expression **values; // none, one for all its elements, or one for each
    size_t value_count;
} GlobalSpec;

struct TensorSpec {
    const char *name;
    Place place;
    Role role;
    bool is_local; // a layer's scratch: each run of the layer has its own copy
    Type type;
    const Expression **shape;
    size_t rank;
    size_t group; // one more than its group of gradients, or 0
    const GlobalSpec *global;
};

// One use of a layer inside another, or a row of them.
typedef struct {
    const char *name;
    Place place;
    const Layer *layer;
    const Expression **values; // for the layer's parameters
    size_t value_count;
    const Expression *count; // NULL unless it is a row
} PartSpec;

// A routine's parameter: a value, or a tensor with whether the routine may write it.
typedef struct {
    const char *name;
    Use use;
} Formal;

// A named list of steps. Its expressions take the manifest's fields, then its layer's parameters,
// then its own values, and then the counters of the repeats that they are in.
struct Routine {
    const char *name;
    Place place;
    Formal *formals;
    size_t formal_count;
    const Item *item;
    GraphSpec body;
};

// Each list but the parameters is in order of name.
struct Layer {
    const char *name;
    Place place;
    const char **parameters;
    size_t parameter_count;
    TensorSpec *tensors;
    size_t tensor_count;
    PartSpec *parts;
    size_t part_count;
    Routine *routines;
    size_t routine_count;
};

// A tensor of the manifest's own, or that tensor in every part of a layer.
typedef struct {
    Place place;
    const TensorSpec *tensor;
} GradientMember;

typedef enum { HOOK_AVERAGE, HOOK_SUM, HOOK_BF16, HOOK_NONE } Hook;

// A group of gradients that are bucketed together. Expressions in its steps take one more field,
// the bucket's length.
typedef struct {
    const char *name;
    Place place;
    GradientMember *members;
    size_t member_count;
    Argument *tensors; // once it is unrolled
    size_t tensor_count;
    bool is_synced;
    const Expression *bucket_bytes; // NULL stands for the default
    uint32_t closing, hook;
    bool has_wire;
    Type wire;
    Step reduce; // on the bucket
    GraphSpec before, after;
} GradientSpec;

typedef struct {
    const char *name;
    const Expression *size;
} MeshAxisSpec;

enum { SCHEDULE_OPTION_COUNT = 16 };

// Lists other than the fields and the targets are in order of name. What the compiler adds to them
// has a name that starts with '~', and so comes last.
typedef struct {
    const char *path, *name;
    Field *fields;    // dims, then config, each with its first value
    Choices *choices; // for each field
    size_t field_count;
    Target *targets;
    size_t target_count;
    KernelSpec *kernels;
    size_t kernel_count;
    DerivedValues *derived; // or NULL
    Layer root;             // the manifest's own tensors, parts and routines
    Layer *layers;
    size_t layer_count;
    TensorMapSpec *tensor_maps;
    size_t tensor_map_count;
    GradientSpec *gradients;
    size_t gradient_count;
    // The bf16 hook's two steps, if any group has it.
    GraphSpec compression;
    GraphSpec *graphs;
    size_t graph_count;
    bool has_collectives;
    MeshAxisSpec *mesh; // the slowest first
    size_t mesh_axis_count;
    const Expression *schedule[SCHEDULE_OPTION_COUNT]; // NULL stands for the default
    Profile profile;
} Manifest;

// Each list ends with NULL.
extern const char *const use_names[], *const value_types[];
extern const char *const hook_names[], *const closing_names[];

// Each returns NULL if the layer has nothing of that name.
const TensorSpec *layer_tensor(const Layer *layer, const char *name);
const PartSpec *layer_part(const Layer *layer, const char *name);
const Routine *layer_routine(const Layer *layer, const char *name);

// The first of a hook's arguments that is this tensor, or NULL.
const Argument *hook_first_use(const GraphSpec *hook, size_t tensor);

// The field that gives a communicator's number of ranks, such as `world_size`, or NULL.
const Field *communicator_size_field(const Manifest *manifest, const Field *fields,
                                     const char *name);

// Copies the fields, with room for `more`.
Status fields_extend(Pool *pool, const Field *fields, size_t count, size_t more, Field **copy);

// Copies the fields and adds the bucket's length, a value that only a hook's steps can name.
#define BUCKET_LENGTH_NAME "bucket_length"
Status gradients_hook_fields(Pool *pool, const Field *fields, size_t count, Field **extended);
