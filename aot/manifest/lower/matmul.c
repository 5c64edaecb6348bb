// Makes the node of a `matmul` step: folds each tensor into a batch of matrices, and checks that
// the shapes and types fit.
#include "aot/manifest/lower/nodes.h"
#include <float.h>
#include <inttypes.h>

// Takes a run of axes as one, if their elements are evenly spaced. A lone element has stride 0.
static bool merge(const Axis *axes, size_t count, Axis *merged) {
    *merged = (Axis){1, 0};
    while (count--) {
        if (axes[count].size == 1) continue;
        if (merged->size == 1)
            merged->stride = axes[count].stride;
        else if (axes[count].stride != merged->size * merged->stride)
            return false;
        merged->size *= axes[count].size;
    }
    return true;
}

typedef struct {
    Axis batch, rows, columns;
} Folded;

static Status fold(Pool *pool, const Tensor *tensor, size_t batch_rank, Folded *folded) {
    if (tensor->rank <= batch_rank)
        return FAILURE(STATUS_INVALID, "'%s' is %s, which has too few axes for this matmul",
                       tensor->name, tensor_show(pool, tensor));
    const size_t last = tensor->rank - 1;
    if (!merge(tensor->axes, batch_rank, &folded->batch) ||
        !merge(tensor->axes + batch_rank, last - batch_rank, &folded->rows) ||
        !merge(tensor->axes + last, 1, &folded->columns) || folded->columns.stride > 1)
        return FAILURE(STATUS_INVALID,
                       "a matmul needs evenly spaced rows of consecutive elements, which this "
                       "slice of '%s' doesn't have; copy it first",
                       tensor->name);
    if (folded->rows.size == 1) folded->rows.stride = folded->columns.size;
    return STATUS_OK;
}

static Status place_operand(Pool *pool, const Tensor *tensor, Address address, const Folded *folded,
                            MatmulPart part, Matmul *matmul) {
    const MatmulShape shape = matmul_shape(matmul, part);
    const bool is_vector = part >= MATMUL_BIAS;
    const uint64_t batch = is_vector ? 1 : matmul->batch;
    matmul->operands[part] =
        (MatmulOperand){address, is_vector ? 0 : folded->rows.stride, folded->batch.stride};
    if (tensor->type == matmul_type(matmul, part) && folded->batch.size == batch &&
        folded->rows.size == shape.rows && folded->columns.size == shape.columns)
        return STATUS_OK;
    failure_set(0, "'%s' is %s, and as this matmul's %s it must be %s[", tensor->name,
                tensor_show(pool, tensor),
                part == MATMUL_B ? "second factor" : matmul_part_names[part],
                type_names[matmul_type(matmul, part)]);
    if (batch > 1) failure_append("%" PRIu64 ", ", batch);
    if (!is_vector) failure_append("%" PRIu64 ", ", shape.rows);
    failure_append("%" PRIu64 "]%s", shape.columns,
                   part <= MATMUL_RESULT ? "; check the shapes, the types and each ^T" : "");
    return STATUS_INVALID;
}

// Folding keeps only the product of the leading axes, so it wouldn't notice two that are swapped.
static Status check_leading_axes(Pool *pool, const Tensor *tensor, const Tensor *result) {
    for (size_t a = 0; tensor->rank == result->rank && a + 2 < result->rank; a++)
        if (tensor->axes[a].size != result->axes[a].size)
            return FAILURE(STATUS_INVALID,
                           "'%s' is %s and '%s' is %s; a matmul's tensors of one rank must have "
                           "the same leading axes",
                           tensor->name, tensor_show(pool, tensor), result->name,
                           tensor_show(pool, result));
    return STATUS_OK;
}

// The result, a and b come first. a and b give the sizes, which all the others must then fit.
static Status place_operands(const Lowering *lowering, const Step *step, Matmul *matmul) {
    Pool *pool = lowering->pool;
    const MatmulSpec *spec = step->matmul;
    Tensor tensors[MATMUL_PART_COUNT] = {0};
    Address addresses[MATMUL_PART_COUNT] = {0};
    for (size_t i = 0; i < spec->part_count; i++) {
        const Argument *argument = &step->arguments[i];
        tensors[i] = view_as_tensor(argument->view, &lowering->plan->tensors[argument->tensor]);
        addresses[spec->parts[i]] = lowering_address(lowering, argument);
    }
    const size_t rank = tensors[0].rank;
    const bool is_batched = rank > 2 && tensors[1].rank == rank && tensors[2].rank == rank;
    const Tensor *given[MATMUL_PART_COUNT] = {0};
    Folded folded[MATMUL_PART_COUNT] = {0};
    for (size_t i = 0; i < spec->part_count; i++) {
        const MatmulPart part = spec->parts[i];
        given[part] = &tensors[i];
        TRY(fold(pool, given[part], is_batched && part < MATMUL_BIAS ? rank - 2 : 0,
                 &folded[part]));
    }
    const Folded *a = &folded[MATMUL_A], *b = &folded[MATMUL_B];
    matmul->result_type = tensors[0].type;
    matmul->type = tensors[1].type;
    matmul->batch = a->batch.size;
    matmul->m = spec->is_transposed[MATMUL_A] ? a->columns.size : a->rows.size;
    matmul->k = spec->is_transposed[MATMUL_A] ? a->rows.size : a->columns.size;
    matmul->n = spec->is_transposed[MATMUL_B] ? b->rows.size : b->columns.size;
    for (MatmulPart part = 0; part < MATMUL_PART_COUNT; part++)
        if (given[part])
            TRY(place_operand(pool, given[part], addresses[part], &folded[part], part, matmul));
    for (size_t i = 1; i < spec->part_count; i++)
        TRY(check_leading_axes(pool, &tensors[i], &tensors[0]));
    if (spec->accumulates) matmul->operands[MATMUL_ADDEND] = matmul->operands[MATMUL_RESULT];
    return STATUS_OK;
}

Status matmul_lower(const Lowering *lowering, const Step *step, Node *node, double *flops) {
    const MatmulSpec *spec = step->matmul;
    Matmul matmul = {.is_transposed = {spec->is_transposed[0], spec->is_transposed[1]},
                     .activation = spec->activation,
                     .scale = 1};
    TRY(expression_real(spec->scale, lowering->fields, "scale", -FLT_MAX, FLT_MAX, &matmul.scale));
    TRY(at_place(step->place, place_operands(lowering, step, &matmul)));
    *flops = 2 * (double)matmul.batch * (double)matmul.m * (double)matmul.n * (double)matmul.k;
    return at_place(step->place, matmul_to_node(lowering->pool, &matmul, node));
}
