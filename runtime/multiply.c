// cuBLASLt's epilogues work only on matrices that are stored by columns. Read that way, ours are
// their own transposes, so it is asked for result^T = b^T a^T: its A is our b, and its B our a.
#include "runtime/multiply.h"

enum { A, B, C, D, MATRIX_COUNT };

// What NVIDIA advises for Hopper. Only what the chosen algorithm needs is allocated.
static const uint64_t workspace_max = 32 << 20;

typedef struct {
    const CublasLt *lt;
    LtOperation operation;
    LtLayout layouts[MATRIX_COUNT];
    LtPreference preference;
} Descriptors;

static MatmulPart part_for(const Product *product, int matrix) {
    if (matrix == A || matrix == B) return matrix == A ? MATMUL_B : MATMUL_A;
    return matrix == C && product->pointers[MATMUL_ADDEND] ? MATMUL_ADDEND : MATMUL_RESULT;
}

void product_place(Product *product, const Memory *memory) {
    for (MatmulPart part = 0; part < MATMUL_PART_COUNT; part++)
        product->pointers[part] =
            matmul_has(&product->matmul, part)
                ? memory_address(memory, product->matmul.operands[part].address)
                : 0;
}

// Of every matrix in the batch. cuBLASLt assumes 256 unless it is told.
static uint32_t alignment_of(const Product *product, MatmulPart part) {
    const uint64_t stride = product->matmul.operands[part].batch_stride *
                            type_size(matmul_type(&product->matmul, part));
    return 1U << __builtin_ctzll(product->pointers[part] | stride | 256);
}

// The epilogue's operands have no attribute of their own, and are accessed along with D.
static uint32_t alignment_for(const Product *product, int matrix) {
    uint32_t least = alignment_of(product, part_for(product, matrix));
    for (MatmulPart part = MATMUL_PRE_ACTIVATION; matrix == D && part < MATMUL_PART_COUNT; part++)
        if (alignment_of(product, part) < least) least = alignment_of(product, part);
    return least;
}

Digest product_digest(const Product *product) {
    const Matmul *matmul = &product->matmul;
    struct {
        uint64_t whole[9], parts[MATMUL_PART_COUNT][3];
    } facts = {.whole = {matmul->m, matmul->n, matmul->k, matmul->batch, matmul->type,
                         matmul->result_type, matmul->is_transposed[MATMUL_A],
                         matmul->is_transposed[MATMUL_B], matmul->activation}};
    for (MatmulPart part = 0; part < MATMUL_PART_COUNT; part++) {
        facts.parts[part][0] = product->pointers[part] ? alignment_of(product, part) : 0;
        facts.parts[part][1] = matmul->operands[part].row_stride;
        facts.parts[part][2] = matmul->operands[part].batch_stride;
    }
    return digest_of((Bytes){(const uint8_t *)&facts, sizeof facts});
}

static uint32_t epilogue_of(const Product *product) {
    const uint32_t activation = product->matmul.activation;
    uint32_t epilogue = 0;
    if (activation) epilogue |= activation == ACTIVATION_GELU ? LT_GELU : LT_GELU_BACKWARD;
    if (product->pointers[MATMUL_PRE_ACTIVATION]) epilogue |= LT_AUX;
    if (product->pointers[MATMUL_BIAS]) epilogue |= LT_BIAS;
    if (product->pointers[MATMUL_BIAS_GRADIENT]) epilogue |= activation ? LT_SUM_OF_D : LT_SUM_OF_B;
    return epilogue ? epilogue : LT_PLAIN;
}

// `value` is a variable of the attribute's own size.
#define SET(function, object, name, value)                                                         \
    TRY(CUBLASLT(lt, function, (object), (name), &(value), sizeof(value)))

static Status describe_operation(const CublasLt *lt, const Product *product, LtOperation *made) {
    const Matmul *matmul = &product->matmul;
    const MatmulOperand *aux = &matmul->operands[MATMUL_PRE_ACTIVATION];
    const uint32_t transpose_a = matmul->is_transposed[MATMUL_B],
                   transpose_b = matmul->is_transposed[MATMUL_A], epilogue = epilogue_of(product);
    // There is at most one of these.
    const CUdeviceptr bias =
        product->pointers[MATMUL_BIAS] | product->pointers[MATMUL_BIAS_GRADIENT];
    TRY(CUBLASLT(lt, cublasLtMatmulDescCreate, made, LT_COMPUTE_F32, LT_F32));
    SET(cublasLtMatmulDescSetAttribute, *made, LT_TRANSPOSE_A, transpose_a);
    SET(cublasLtMatmulDescSetAttribute, *made, LT_TRANSPOSE_B, transpose_b);
    SET(cublasLtMatmulDescSetAttribute, *made, LT_EPILOGUE, epilogue);
    if (bias) SET(cublasLtMatmulDescSetAttribute, *made, LT_BIAS_POINTER, bias);
    if (!(epilogue & LT_AUX)) return STATUS_OK;
    SET(cublasLtMatmulDescSetAttribute, *made, LT_AUX_POINTER,
        product->pointers[MATMUL_PRE_ACTIVATION]);
    SET(cublasLtMatmulDescSetAttribute, *made, LT_AUX_STRIDE, aux->row_stride);
    SET(cublasLtMatmulDescSetAttribute, *made, LT_AUX_BATCH_STRIDE, aux->batch_stride);
    return STATUS_OK;
}

static Status describe_layout(const CublasLt *lt, const Matmul *matmul, MatmulPart part,
                              LtLayout *made) {
    static const int types[TYPE_COUNT] = {
        [TYPE_F16] = LT_F16, [TYPE_BF16] = LT_BF16, [TYPE_F32] = LT_F32};
    const MatmulOperand *operand = &matmul->operands[part];
    const MatmulShape shape = matmul_shape(matmul, part);
    const int32_t batch = (int32_t)matmul->batch;
    TRY(CUBLASLT(lt, cublasLtMatrixLayoutCreate, made, types[matmul_type(matmul, part)],
                 shape.columns, shape.rows, (int64_t)operand->row_stride));
    if (batch == 1) return STATUS_OK;
    SET(cublasLtMatrixLayoutSetAttribute, *made, LT_BATCH_COUNT, batch);
    SET(cublasLtMatrixLayoutSetAttribute, *made, LT_BATCH_STRIDE, operand->batch_stride);
    return STATUS_OK;
}

static Status describe(const CublasLt *lt, const Product *product, Descriptors *made) {
    for (int i = 0; i < MATRIX_COUNT; i++)
        TRY(describe_layout(lt, &product->matmul, part_for(product, i), &made->layouts[i]));
    return describe_operation(lt, product, &made->operation);
}

static void forget(const Descriptors *made) {
    const CublasLt *lt = made->lt;
    if (made->preference) lt->cublasLtMatmulPreferenceDestroy(made->preference);
    if (made->operation) lt->cublasLtMatmulDescDestroy(made->operation);
    for (int i = 0; i < MATRIX_COUNT; i++)
        if (made->layouts[i]) lt->cublasLtMatrixLayoutDestroy(made->layouts[i]);
}

Status multiply_choose(const CublasLt *lt, LtHandle handle, const Product *product,
                       LtChoice *choice) {
    __attribute__((cleanup(forget))) Descriptors made = {.lt = lt};
    TRY(describe(lt, product, &made));
    TRY(CUBLASLT(lt, cublasLtMatmulPreferenceCreate, &made.preference));
    SET(cublasLtMatmulPreferenceSetAttribute, made.preference, LT_WORKSPACE_MAX, workspace_max);
    for (int i = 0; i < MATRIX_COUNT; i++) {
        const uint32_t alignment = alignment_for(product, i);
        SET(cublasLtMatmulPreferenceSetAttribute, made.preference, LT_ALIGNMENT_A + i, alignment);
    }
    int count = 0;
    const LtLayout *layouts = made.layouts;
    const int result = lt->cublasLtMatmulAlgoGetHeuristic(handle, made.operation, layouts[A],
                                                          layouts[B], layouts[C], layouts[D],
                                                          made.preference, 1, choice, &count);
    if (result == LT_NOT_SUPPORTED || (result == LT_SUCCESS && count == 0))
        return FAILURE(STATUS_ENVIRONMENT,
                       "cuBLASLt has no algorithm for it on this GPU; make its rows and slices "
                       "start at multiples of 16 bytes, or do its epilogue in a kernel");
    return cublaslt_status(lt, result, "cublasLtMatmulAlgoGetHeuristic");
}

Status multiply(const CublasLt *lt, LtHandle handle, const Product *product, const LtChoice *choice,
                CUdeviceptr workspace, CUstream stream) {
    const float alpha = (float)product->matmul.scale,
                beta = product->pointers[MATMUL_ADDEND] ? 1 : 0;
    void *at[MATRIX_COUNT];
    for (int i = 0; i < MATRIX_COUNT; i++) at[i] = (void *)product->pointers[part_for(product, i)];
    __attribute__((cleanup(forget))) Descriptors made = {.lt = lt};
    TRY(describe(lt, product, &made));
    return CUBLASLT(lt, cublasLtMatmul, handle, made.operation, &alpha, at[A], made.layouts[A],
                    at[B], made.layouts[B], &beta, at[C], made.layouts[C], at[D], made.layouts[D],
                    &choice->algorithm, (void *)workspace, choice->workspace_bytes, stream);
}
