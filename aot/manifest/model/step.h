// A manifest's steps and their arguments. The same types hold a step as it is written and once it
// is unrolled; the members that a later stage fills in say so.
#pragma once

#include "aot/manifest/model/view.h"
#include "aot/prototype/prototype.h"
#include "bundle/collective.h"
#include "bundle/matmul.h"

typedef struct Layer Layer;
typedef struct Routine Routine;
typedef struct TensorSpec TensorSpec;
typedef struct Step Step;

typedef struct {
    size_t part;             // among those of the layer before it
    const Expression *index; // in a row, or NULL
} PathSegment;

// From a layer down to one of its parts, as in `blocks[i].norm`. An empty one is the layer itself.
typedef struct {
    PathSegment *segments;
    size_t count;
    const char *text; // in one spelling, with a '.' after each segment
} Path;

typedef enum { ORIGIN_LAYER, ORIGIN_MANIFEST, ORIGIN_FORMAL, ORIGIN_HOOK } Origin;

// A tensor or a slice, as it is written.
typedef struct {
    Origin origin;
    Path path;
    const char *name;
    const TensorSpec *tensor; // of a layer or the manifest
    size_t formal;
    Subscript *subscripts;
    size_t subscript_count;
} Reference;

// A struct's members lie between a USE_OPEN and a USE_CLOSE.
typedef enum { USE_IN, USE_OUT, USE_INOUT, USE_VALUE, USE_NULL, USE_OPEN, USE_CLOSE } Use;

// The two tensors that only a hook can name, and the indexes that stand for them.
#define BUCKET_NAME "bucket"
#define WIRE_NAME "wire"
#define TENSOR_BUCKET SIZE_MAX
#define TENSOR_WIRE (SIZE_MAX - 1)

// How TMA cuts a tensor into boxes.
typedef struct {
    const char *name;
    const Expression **box; // in the order of the tensor's axes
    size_t rank;
    const Expression *swizzle, *promotion; // in bytes; NULL stands for none
    uint32_t fill;
} TensorMapSpec;

typedef struct {
    Place place;
    Use use;
    Type type;    // of a value, or what a tensor is cast to
    bool is_cast; // as in `in x as f16`
    const Expression *value;
    const Reference *reference;
    const TensorMapSpec *map; // that the tensor is passed through, or NULL
    // Once it is unrolled.
    size_t tensor;
    View view;
    // Once its kernel is compiled: the parameter or member that a tensor is passed for, or NULL.
    const Declaration *declaration;
    // Whether the kernel writes the tensor and never reads it, whatever the manifest says.
    bool is_only_written;
    // The bytes at the end of a tensor or slice that a built-in kernel leaves alone.
    uint64_t spare_bytes;
    // Whether the step is a part of the optimizer, which takes this tensor towards a weight.
    bool feeds_update;
} Argument;

static inline bool is_tensor(const Argument *argument) { return argument->use <= USE_INOUT; }

// Whether the step must be ordered as a writer of the tensor. That includes a tensor marked `in`,
// if the kernel's declaration shows that it may write there.
static inline bool may_write(const Argument *argument) {
    return argument->use != USE_IN ||
           (argument->declaration && declaration_may_write(argument->declaration));
}

typedef struct {
    Place place;
    const Expression *sizes[3]; // NULL stands for 1
} Extents;

// What isn't given is NULL.
typedef struct {
    Extents grid, block, cluster;
    const Expression *shared, *flops, *cooperative, *programmatic;
} LaunchSpec;

typedef struct {
    MatmulPart parts[MATMUL_PART_COUNT]; // of the tensors, in the order that they were read
    size_t part_count;
    bool accumulates, is_transposed[2];
    uint32_t activation;
    const Expression *scale; // NULL stands for 1
} MatmulSpec;

#define PEER_NAME "peer"

typedef struct {
    uint32_t kind, reduction;
    const char *communicator;
    const char *group; // the names of its axes joined by '_', or NULL for all ranks
    uint32_t *along;   // those axes' places in the mesh
    size_t along_count;
    const Expression *root;   // NULL stands for 0
    const Expression *factor; // of a premultiplied sum
    // Of an all-to-all, or NULL. They can name PEER_NAME, which follows this many other values.
    const Expression *send_counts, *receive_counts;
    size_t peer_field;
    // Of a send_receive: one for each tensor.
    const Expression **peers;
    size_t peer_count;
    bool has_shifts;
} CollectiveSpec;

// How a collective's tensors are written, for messages.
static inline const char *collective_form(uint32_t kind) {
    return collective_needs_ranks(kind) ? "`in a, out b`" : "`inout a` or `in a, out b`";
}

typedef struct {
    const char *name;
    Step *steps;
    size_t step_count;
    Place place;
} GraphSpec;

// The details of a step that runs others: `if`, `repeat`, `run` or `each`. Unused members are NULL.
typedef struct {
    const Expression *condition, *count, *backwards;
    const char *counter;
    GraphSpec body;
    Path path;
    const Routine *routine; // for `each`, any that has the name: all take the same arguments
} Control;

// Unrolling replaces STEP_GROUP and the kinds after it with the steps that they run.
typedef enum {
    STEP_ZERO,
    STEP_LAUNCH,
    STEP_COLLECTIVE,
    STEP_SYNC,
    STEP_COPY,
    STEP_MATMUL,
    STEP_GROUP,
    STEP_RUN,
    STEP_EACH,
} StepKind;

struct Step {
    StepKind kind;
    Place place;
    // A zero step has one, which is `out`. A copy has an `in` and an `out`, and so has a
    // collective, or else an `inout`. A send_receive has any number of `in` and `out`.
    Argument *arguments;
    size_t argument_count;
    size_t kernel;
    const LaunchSpec *launch;
    const MatmulSpec *matmul;
    const Control *control;
    CollectiveSpec collective;
    size_t group;        // of gradients, for a sync step
    const Item *no_sync; // the name of the graph that a sync step makes, or NULL
    // Once it is unrolled. A hook's steps have none of these.
    const Field *fields;
    const char *within; // the routine that it is written in, or NULL
    const char *block;  // the outermost run of a part that it is in; each run has its own pointer
};

// Loops over the step's arguments that are tensors.
#define EACH_TENSOR(one, step)                                                                     \
    for (Argument * (one) = (step)->arguments; (one) < (step)->arguments + (step)->argument_count; \
         (one)++)                                                                                  \
        if (is_tensor(one))

static inline bool step_computes(const Step *step) {
    return step->kind == STEP_LAUNCH || step->kind == STEP_MATMUL;
}
