// A manifest's `matmul` step: reading one, and making its node. docs/matmul.md is its manual.
// Naming tensors and their slices is the caller's business.
#ifndef AOT_MANIFEST_MATMUL_H
#define AOT_MANIFEST_MATMUL_H

#include "aot/manifest/expression.h"
#include "bundle/matmul.h"

// The keys of the step's mapping.
#define MATMUL_KEYS                                                                                \
    "matmul", "scale", "add", "bias", "activation", "pre_activation", "bias_gradient"

typedef struct {
    Place place;
    MatmulPart parts[MATMUL_PART_COUNT]; // of the tensors, in the order that they were read
    size_t part_count;
    bool accumulates, is_transposed[2];
    uint32_t activation;
    const Expression *scale; // NULL stands for 1
} MatmulSpec;

typedef struct {
    void *context;
    // Starts a cursor on a scalar, with the names that the step can use. `what` is for messages.
    Status (*start)(void *context, const Item *item, const char *what, Cursor *cursor);
    // Reads a tensor or a slice at the cursor, and keeps it as the step's next argument.
    Status (*tensor)(void *context, Cursor *cursor, bool is_read, bool is_written);
} MatmulReader;

// A tensor or a slice, for one combination of values.
typedef struct {
    const char *name;
    Address address; // of its first element
    uint32_t type;
    const Axis *axes;
    size_t rank;
} MatmulTensor;

// `step` is a mapping with "matmul" among its keys.
Status matmul_read(const MatmulReader *reader, const Item *step, MatmulSpec *spec);
// For the revision: all but the tensors, on part of a line.
void matmul_describe(Text *text, const MatmulSpec *spec);
// `tensors` are the step's arguments, in the order that they were read.
Status matmul_lower(Pool *pool, const MatmulSpec *spec, const Field *fields,
                    const MatmulTensor *tensors, Node *node, double *flops);

#endif
