#include "bundle/matmul.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#define FUNCTION "matmul"

const char *const matmul_part_names[MATMUL_PART_COUNT + 1] = {
    "a", "b", "result", "add", "pre_activation", "bias", "bias_gradient", NULL};

const char *const activation_names[ACTIVATION_COUNT + 1] = {"none", "gelu", "gelu_backward", NULL};

bool matmul_has(const Matmul *matmul, MatmulPart part) {
    return matmul->operands[part].address.kind != ADDRESS_NULL;
}

bool matmul_writes(uint32_t activation, MatmulPart part) {
    return part == MATMUL_RESULT || part == MATMUL_BIAS_GRADIENT ||
           (part == MATMUL_PRE_ACTIVATION && activation == ACTIVATION_GELU);
}

uint32_t matmul_type(const Matmul *matmul, MatmulPart part) {
    return part <= MATMUL_B ? matmul->type : matmul->result_type;
}

MatmulShape matmul_shape(const Matmul *matmul, MatmulPart part) {
    const uint64_t m = matmul->m, n = matmul->n, k = matmul->k;
    switch (part) {
    case MATMUL_A: return matmul->is_transposed[part] ? (MatmulShape){k, m} : (MatmulShape){m, k};
    case MATMUL_B: return matmul->is_transposed[part] ? (MatmulShape){n, k} : (MatmulShape){k, n};
    case MATMUL_BIAS: return (MatmulShape){1, n};
    case MATMUL_BIAS_GRADIENT:
        return (MatmulShape){1, matmul->activation == ACTIVATION_GELU_BACKWARD ? n : m};
    default: return (MatmulShape){m, n};
    }
}

uint64_t matmul_bytes(const Matmul *matmul, MatmulPart part) {
    const MatmulShape shape = matmul_shape(matmul, part);
    const MatmulOperand *operand = &matmul->operands[part];
    Axis axes[] = {{matmul->batch, operand->batch_stride},
                   {shape.rows, operand->row_stride},
                   {shape.columns, 1}};
    return tensor_bytes(
        &(Tensor){.type = matmul_type(matmul, part), .axes = axes, .rank = LENGTH(axes)});
}

// cuBLASLt has a fixed list of epilogues.
static Status check_epilogue(const Matmul *matmul) {
    const bool is_backward = matmul->activation == ACTIVATION_GELU_BACKWARD,
               has_pre = matmul_has(matmul, MATMUL_PRE_ACTIVATION),
               has_bias = matmul_has(matmul, MATMUL_BIAS),
               has_gradient = matmul_has(matmul, MATMUL_BIAS_GRADIENT);
    const char *fault = NULL;
    if (has_pre && matmul->activation == ACTIVATION_NONE)
        fault = "pre_activation needs an activation; add one, or remove it";
    else if (is_backward && !has_pre)
        fault = "gelu_backward needs the pre_activation that the forward kept";
    else if (has_bias && (is_backward || has_gradient))
        fault = "bias is for the forward; it doesn't go with gelu_backward or bias_gradient";
    else if (has_gradient && matmul->activation == ACTIVATION_GELU)
        fault = "bias_gradient is for the backward; it doesn't go with gelu";
    else if (has_gradient && matmul->batch > 1)
        fault = "bias_gradient can't be summed over a batch; use a kernel for it";
    else if (has_gradient && !is_backward && !matmul->is_transposed[MATMUL_A])
        fault = "bias_gradient goes with gelu_backward, or with a weight's gradient, dy^T @ x";
    else if (has_pre && (matmul->operands[MATMUL_PRE_ACTIVATION].row_stride % 8 ||
                         matmul->operands[MATMUL_PRE_ACTIVATION].batch_stride % 8))
        fault = "the rows of pre_activation must be a multiple of 8 elements apart; pad them";
    return fault ? FAILURE(STATUS_INVALID, "%s", fault) : STATUS_OK;
}

static Status check_operand(const Matmul *matmul, MatmulPart part) {
    const MatmulOperand *operand = &matmul->operands[part];
    const MatmulShape shape = matmul_shape(matmul, part);
    const char *name = matmul_part_names[part];
    if (operand->address.offset % type_size(matmul_type(matmul, part)))
        return FAILURE(STATUS_INVALID, "a matmul's %s starts inside an element", name);
    if (part >= MATMUL_BIAS) return STATUS_OK;
    if (operand->row_stride > INT32_MAX || matmul_bytes(matmul, part) > PLAN_BYTES_MAX)
        return FAILURE(STATUS_INVALID, "a matmul's %s is too large; split it", name);
    const uint64_t extent = (shape.rows - 1) * operand->row_stride + shape.columns;
    if (operand->row_stride < shape.columns ||
        (matmul_writes(matmul->activation, part) && matmul->batch > 1 &&
         operand->batch_stride < extent))
        return FAILURE(STATUS_INVALID, "a matmul's %s overlaps itself", name);
    return STATUS_OK;
}

static Status check_apart(const Matmul *matmul, MatmulPart written, MatmulPart other) {
    const MatmulOperand *one = &matmul->operands[written], *two = &matmul->operands[other];
    const Address to = one->address, from = two->address;
    if (to.kind != from.kind || to.index != from.index) return STATUS_OK;
    if (written == MATMUL_RESULT && other == MATMUL_ADDEND && to.offset == from.offset &&
        one->row_stride == two->row_stride && one->batch_stride == two->batch_stride)
        return STATUS_OK;
    if (from.offset < to.offset ? matmul_bytes(matmul, other) <= to.offset - from.offset
                                : matmul_bytes(matmul, written) <= from.offset - to.offset)
        return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "a matmul writes its '%s' over its '%s'; give each its own memory",
                   matmul_part_names[written], matmul_part_names[other]);
}

static Status check(const Matmul *matmul) {
    const uint32_t type = matmul->type;
    if (type >= TYPE_COUNT || matmul->result_type >= TYPE_COUNT ||
        matmul->activation >= ACTIVATION_COUNT || !matmul_has(matmul, MATMUL_A) ||
        !matmul_has(matmul, MATMUL_B) || !matmul_has(matmul, MATMUL_RESULT))
        return FAILURE(STATUS_INVALID, "a matmul lacks a matrix, a type or an activation");
    if ((type != TYPE_F16 && type != TYPE_BF16 && type != TYPE_F32) ||
        (matmul->result_type != type && matmul->result_type != TYPE_F32))
        return FAILURE(STATUS_INVALID,
                       "a matmul can't make %s from %s; multiply f16, bf16 or f32, into the same "
                       "type or f32",
                       type_names[matmul->result_type], type_names[type]);
    const uint64_t sizes[] = {matmul->m, matmul->n, matmul->k, matmul->batch};
    for (size_t i = 0; i < LENGTH(sizes); i++)
        if (sizes[i] < 1 || sizes[i] > INT32_MAX)
            return FAILURE(STATUS_INVALID, "a matmul's sizes are from 1 to %d, and one is %" PRIu64,
                           INT32_MAX, sizes[i]);
    if (!(fabs(matmul->scale) <= FLT_MAX))
        return FAILURE(STATUS_INVALID, "a matmul's scale is out of an f32's range");
    for (MatmulPart part = 0; part < MATMUL_PART_COUNT; part++) {
        if (!matmul_has(matmul, part)) continue;
        TRY(check_operand(matmul, part));
        for (MatmulPart other = 0; other < MATMUL_PART_COUNT; other++)
            if (other != part && matmul_writes(matmul->activation, part))
                TRY(check_apart(matmul, part, other));
    }
    return check_epilogue(matmul);
}

// One description of the arguments serves both directions. The first failure is remembered.
typedef struct {
    Pool *pool;
    bool is_reading;
    Call call;
    size_t next;
    Status status;
} Coder;

// The next argument, if it has this name.
static const CallArgument *take(Coder *coder, const char *name) {
    if (coder->next == coder->call.argument_count ||
        strcmp(coder->call.arguments[coder->next].name, name) != 0)
        return NULL;
    return &coder->call.arguments[coder->next++];
}

static Status put(Coder *coder, CallArgument argument) {
    APPEND(coder->pool, coder->call.arguments, coder->call.argument_count, argument);
    return STATUS_OK;
}

static Status move_value(Coder *coder, const char *name, Value *value) {
    if (!coder->is_reading) {
        Text text = {.pool = coder->pool};
        CallArgument argument = {.name = name};
        value_write(&text, *value);
        TRY(text_to_string(&text, &argument.value));
        return put(coder, argument);
    }
    const CallArgument *argument = take(coder, name);
    Value read = {0};
    if (argument) TRY(value_read(coder->pool, argument->value, &read));
    if (!argument || read.type != value->type || (read.type == VALUE_INT && read.integer < 0))
        return FAILURE(STATUS_CORRUPT, "a matmul's argument '%s' is missing or malformed", name);
    *value = read;
    return STATUS_OK;
}

// Returns the value that was read, or else the one that it was given, whose type it must have.
static Value code_value(Coder *coder, const char *name, Value value) {
    if (!coder->status) coder->status = move_value(coder, name, &value);
    return value;
}

static void code_size(Coder *coder, const char *name, uint64_t *size) {
    *size = (uint64_t)code_value(coder, name, value_int((int64_t)*size)).integer;
}

static void code_choice(Coder *coder, const char *name, const char *const *names, uint32_t *index) {
    const Value value = code_value(coder, name, value_string(names[*index]));
    *index = (uint32_t)name_index(names, value.string);
}

static void code_operand(Coder *coder, MatmulPart part, MatmulOperand *operand) {
    const char *name = matmul_part_names[part];
    const CallArgument *argument = coder->is_reading ? take(coder, name) : NULL;
    if (argument) operand->address = argument->address;
    if (operand->address.kind == ADDRESS_NULL || coder->status) return;
    if (!coder->is_reading) coder->status = put(coder, (CallArgument){name, "", operand->address});
    if (part >= MATMUL_BIAS) return;
    code_size(coder, "row_stride", &operand->row_stride);
    code_size(coder, "batch_stride", &operand->batch_stride);
}

static Status code_matmul(Coder *coder, Matmul *matmul) {
    static const char *const transposes[] = {"transpose_a", "transpose_b"};
    code_size(coder, "m", &matmul->m);
    code_size(coder, "n", &matmul->n);
    code_size(coder, "k", &matmul->k);
    code_size(coder, "batch", &matmul->batch);
    code_choice(coder, "type", type_names, &matmul->type);
    code_choice(coder, "result_type", type_names, &matmul->result_type);
    for (size_t i = 0; i < LENGTH(transposes); i++)
        matmul->is_transposed[i] =
            code_value(coder, transposes[i], value_bool(matmul->is_transposed[i])).integer;
    code_choice(coder, "activation", activation_names, &matmul->activation);
    matmul->scale = code_value(coder, "scale", value_float(matmul->scale)).real;
    for (MatmulPart part = 0; part < MATMUL_PART_COUNT; part++)
        code_operand(coder, part, &matmul->operands[part]);
    return coder->status;
}

Status matmul_to_node(Pool *pool, const Matmul *matmul, Node *node) {
    Matmul copy = *matmul;
    Coder coder = {.pool = pool, .call.function = FUNCTION};
    TRY(check(matmul));
    TRY(code_matmul(&coder, &copy));
    *node = (Node){.kind = NODE_CALL, .call = coder.call};
    return STATUS_OK;
}

bool node_is_matmul(const Node *node) {
    return node->kind == NODE_CALL && strcmp(node->call.function, FUNCTION) == 0;
}

Status matmul_from_node(Pool *pool, const Node *node, Matmul *matmul) {
    Coder coder = {.pool = pool, .is_reading = true, .call = node->call};
    *matmul = (Matmul){0};
    TRY(code_matmul(&coder, matmul));
    if (coder.next < node->call.argument_count)
        return FAILURE(STATUS_ENVIRONMENT,
                       "a matmul has the argument '%s', which this megaaot doesn't know; upgrade "
                       "megaaot",
                       node->call.arguments[coder.next].name);
    return check(matmul);
}

const char *matmul_show(Pool *pool, const Matmul *matmul) {
    Text text = {.pool = pool};
    for (MatmulPart part = MATMUL_A; part <= MATMUL_B; part++) {
        const MatmulShape shape = matmul_shape(matmul, part);
        text_format(&text, "%s%s[", part == MATMUL_B ? " @ " : "", type_names[matmul->type]);
        if (matmul->batch > 1) text_format(&text, "%" PRIu64 ", ", matmul->batch);
        text_format(&text, "%" PRIu64 ", %" PRIu64 "]%s", shape.rows, shape.columns,
                    matmul->is_transposed[part] ? "^T" : "");
    }
    text_format(&text, " to %s", type_names[matmul->result_type]);
    const char *before = " with ";
    for (MatmulPart part = MATMUL_ADDEND; part < MATMUL_PART_COUNT; part++) {
        if (!matmul_has(matmul, part)) continue;
        text_format(&text, "%s%s", before, matmul_part_names[part]);
        before = ", ";
    }
    if (matmul->activation)
        text_format(&text, "%s%s", before, activation_names[matmul->activation]);
    return text_string(&text);
}
