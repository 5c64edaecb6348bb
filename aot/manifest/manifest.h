// A manifest, read and checked as far as can be without its values or its machine code.
// docs/manifest.md is the language's manual.
//
// A member that changes what is built must also be written by manifest_describe, or the revision
// won't follow it.
#ifndef AOT_MANIFEST_MANIFEST_H
#define AOT_MANIFEST_MANIFEST_H

#include "aot/manifest/expression.h"
#include "bundle/plan.h"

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

typedef enum { STEP_ZERO, STEP_LAUNCH } StepKind;

typedef struct {
    StepKind kind;
    Place place;
    Argument *arguments; // a zero step has one, which is `out`
    size_t argument_count;
    size_t kernel;
    Extents grid, block;
    const Expression *shared;
} Step;

typedef struct {
    const char *name;
    Step *steps;
    size_t step_count;
} GraphSpec;

// Kernels, tensors and graphs are in order of name.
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
    GraphSpec *graphs;
    size_t graph_count;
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

Status manifest_read_values(Pool *pool, const Item *root, Manifest *manifest);
Status manifest_read_kernels(Pool *pool, const Item *root, Manifest *manifest);
Status manifest_read_graphs(Pool *pool, const Item *root, Manifest *manifest);

#endif
