// The numbers here are written out from cublasLt.h, so that they check those of runtime/cublaslt.h.
#include "tests/fake/cublaslt.h"

#include <cmath>
#include <cstring>

extern "C" {
#include "runtime/cublaslt.h"
}

using Attributes = std::map<int, uint64_t>;

struct cublasLtContext {};
struct LtOperationData : Attributes {};
struct LtPreferenceData : Attributes {};
struct LtLayoutData : Attributes {};

namespace {

constexpr int invalid_value = 7, internal_error = 14;
enum { TYPE = 0, ROWS = 2, COLUMNS = 3, LD = 4, BATCH = 5, BATCH_STRIDE = 6 };
enum { TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS = 8, AUX = 11, AUX_LD = 12, AUX_STRIDE = 13 };

template <class Object> int create(const char *function, Object **made, const Object &value) {
    if (FakeCall(function).fails) return internal_error;
    *made = new Object(value);
    fake_cublaslt().live_objects++;
    return 0;
}

template <class Object> int destroy(const char *function, Object *object) {
    const FakeCall call(function);
    delete object;
    fake_cublaslt().live_objects--;
    return call.fails ? internal_error : 0;
}

int set(const char *function, Attributes &attributes, const std::map<int, size_t> &sizes, int name,
        const void *value, size_t size) {
    if (FakeCall(function).fails) return internal_error;
    if (!sizes.count(name) || sizes.at(name) != size) return invalid_value;
    std::memcpy(&(attributes[name] = 0), value, size);
    return 0;
}

// Stored by columns, in f32 or bf16.
struct Matrix {
    CUdeviceptr address;
    uint64_t type, ld, stride;

    Matrix(uint64_t at, uint64_t of, uint64_t leading, uint64_t apart)
        : address(at), type(of), ld(leading), stride(apart) {}
    Matrix(const void *at, Attributes layout)
        : Matrix(reinterpret_cast<uint64_t>(at), layout[TYPE], layout[LD], layout[BATCH_STRIDE]) {}

    size_t size() const { return type == 0 ? 4 : 2; }
    uint8_t *find(size_t batch, size_t row, size_t column) const {
        return fake_driver().bytes_at(address + (batch * stride + column * ld + row) * size(),
                                      size());
    }
    float get(size_t batch, size_t row, size_t column) const {
        float value = 0;
        if (const uint8_t *at = find(batch, row, column))
            std::memcpy(reinterpret_cast<char *>(&value) + 4 - size(), at, size());
        return value;
    }
    void put(size_t batch, size_t row, size_t column, float value) const {
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        if (size() == 2 && !std::isnan(value)) bits += 0x7fff + (bits >> 16 & 1); // to the nearest
        if (uint8_t *at = find(batch, row, column))
            std::memcpy(at, reinterpret_cast<char *>(&bits) + 4 - size(), size());
    }
};

double gelu(double x) {
    return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

struct Work {
    Attributes operation;
    Matrix a, b, c, d;
    size_t batch, m, n, k;
    float alpha, beta;
    std::map<size_t, double> sums = {};
    std::vector<float> a_rows = {}, b_columns = {}; // each has k elements side by side

    // Finding an element in the driver's memory is slow, so each factor is read only once.
    std::vector<float> gather(const Matrix &factor, size_t count, bool is_by_columns) const {
        std::vector<float> all(batch * count * k);
        for (size_t e = 0; e < all.size(); e++) {
            const size_t z = e / k / count, line = e / k % count, l = e % k;
            all[e] = is_by_columns ? factor.get(z, l, line) : factor.get(z, line, l);
        }
        return all;
    }

    void element(size_t z, size_t i, size_t j, const Matrix &bias) {
        const Matrix aux(operation[AUX], d.type, operation[AUX_LD], operation[AUX_STRIDE]);
        const uint64_t epilogue = operation[EPILOGUE];
        double x = 0;
        const float *row = &a_rows[(z * m + i) * k], *column = &b_columns[(z * n + j) * k];
        for (size_t l = 0; l < k; l++) x += row[l] * column[l];
        x = alpha * x + (beta != 0 ? beta * c.get(z, i, j) : 0) +
            (epilogue & 4 ? bias.get(0, i, 0) : 0);
        if ((epilogue & 160) == 160) aux.put(z, i, j, static_cast<float>(x));
        if (epilogue & 32) x = gelu(x);
        if (epilogue & 64)
            x *= (gelu(aux.get(z, i, j) + 1e-5) - gelu(aux.get(z, i, j) - 1e-5)) / 2e-5;
        if (epilogue & 16) bias.put(0, i, 0, static_cast<float>(sums[i] = x + (j ? sums[i] : 0)));
        d.put(z, i, j, static_cast<float>(x));
    }

    bool operator()() {
        const Matrix bias(operation[BIAS], d.type, 0, 0);
        a_rows = gather(a, m, operation[TRANSA]);
        b_columns = gather(b, n, !operation[TRANSB]);
        for (size_t e = 0; e < batch * n * m; e++) element(e / m / n, e % m, e / m % n, bias);
        for (size_t j = 0; operation[EPILOGUE] == 512 && j < n; j++) {
            float sum = 0;
            for (size_t l = 0; l < k; l++) sum += b_columns[j * k + l];
            bias.put(0, j, 0, sum);
        }
        return true;
    }
};

} // namespace

FakeCublasLt &fake_cublaslt() {
    static FakeCublasLt fake;
    return fake;
}

const char *cublasLtGetStatusName(int) { return "CUBLAS_STATUS_FAKE"; }

int cublasLtCreate(LtHandle *handle) {
    fake_cublaslt().handles++;
    return create(__func__, handle, {});
}

int cublasLtMatmulDescCreate(LtOperation *operation, int compute_type, int scale_type) {
    if (compute_type != 68 || scale_type != 0) return invalid_value;
    return create(__func__, operation, {{{EPILOGUE, 1}}});
}

int cublasLtMatrixLayoutCreate(LtLayout *layout, int type, uint64_t rows, uint64_t columns,
                               int64_t stride) {
    if ((type != 0 && type != 14) || static_cast<uint64_t>(stride) < rows) return invalid_value;
    return create(__func__, layout,
                  {{{TYPE, type}, {ROWS, rows}, {COLUMNS, columns}, {LD, stride}, {BATCH, 1}}});
}

int cublasLtMatmulPreferenceCreate(LtPreference *preference) {
    return create(__func__, preference, {{{5, 256}, {6, 256}, {7, 256}, {8, 256}}});
}

int cublasLtDestroy(LtHandle handle) { return destroy(__func__, handle); }
int cublasLtMatmulDescDestroy(LtOperation operation) { return destroy(__func__, operation); }
int cublasLtMatrixLayoutDestroy(LtLayout layout) { return destroy(__func__, layout); }
int cublasLtMatmulPreferenceDestroy(LtPreference object) { return destroy(__func__, object); }

int cublasLtMatmulDescSetAttribute(LtOperation operation, int name, const void *value,
                                   size_t size) {
    return set(__func__, *operation,
               {{TRANSA, 4},
                {TRANSB, 4},
                {EPILOGUE, 4},
                {BIAS, 8},
                {AUX, 8},
                {AUX_LD, 8},
                {AUX_STRIDE, 8}},
               name, value, size);
}

int cublasLtMatrixLayoutSetAttribute(LtLayout layout, int name, const void *value, size_t size) {
    return set(__func__, *layout, {{BATCH, 4}, {BATCH_STRIDE, 8}}, name, value, size);
}

int cublasLtMatmulPreferenceSetAttribute(LtPreference preference, int name, const void *value,
                                         size_t size) {
    return set(__func__, *preference, {{1, 8}, {5, 4}, {6, 4}, {7, 4}, {8, 4}}, name, value, size);
}

// An algorithm is the alignments that it relies on.
int cublasLtMatmulAlgoGetHeuristic(LtHandle, LtOperation operation, LtLayout, LtLayout, LtLayout,
                                   LtLayout, LtPreference preference, int, LtChoice *choices,
                                   int *count) {
    static const std::set<uint64_t> epilogues = {1, 4, 32, 36, 160, 164, 192, 208, 512};
    FakeCublasLt &fake = fake_cublaslt();
    if (FakeCall(__func__).fails) return internal_error;
    if (!epilogues.count((*operation)[EPILOGUE])) return invalid_value;
    fake.choices++;
    *count = fake.has_algorithm && fake.workspace_bytes <= (*preference)[1];
    choices[0] = {};
    choices[0].workspace_bytes = fake.workspace_bytes;
    for (int i = 0; i < 4; i++) choices[0].algorithm.data[i] = (*preference)[5 + i];
    return 0;
}

// It makes two nodes, as a product that is split along k does.
int cublasLtMatmul(LtHandle, LtOperation operation, const void *alpha, const void *a,
                   LtLayout a_layout, const void *b, LtLayout b_layout, const void *beta,
                   const void *c, LtLayout c_layout, void *d, LtLayout d_layout,
                   const LtAlgorithm *algorithm, void *workspace, size_t workspace_bytes,
                   CUstream stream) {
    const FakeCall call(__func__);
    if (call.fails) return internal_error;
    const bool a_turned = (*operation)[TRANSA], b_turned = (*operation)[TRANSB];
    const Work work = {*operation,
                       {a, *a_layout},
                       {b, *b_layout},
                       {c, *c_layout},
                       {d, *d_layout},
                       (*d_layout)[BATCH],
                       (*d_layout)[ROWS],
                       (*d_layout)[COLUMNS],
                       (*a_layout)[a_turned ? ROWS : COLUMNS],
                       *static_cast<const float *>(alpha),
                       *static_cast<const float *>(beta)};
    const size_t first_node = stream && stream->graph ? stream->graph->nodes.size() : 0;
    FakeMatmul seen = {first_node, first_node + 1, reinterpret_cast<CUdeviceptr>(workspace), {}};
    bool is_sound = (*a_layout)[a_turned ? COLUMNS : ROWS] == work.m &&
                    (*b_layout)[b_turned ? ROWS : COLUMNS] == work.n &&
                    (*b_layout)[b_turned ? COLUMNS : ROWS] == work.k &&
                    workspace_bytes >= fake_cublaslt().workspace_bytes &&
                    (!workspace_bytes || fake_driver().bytes_at(seen.workspace, workspace_bytes));
    size_t i = 0;
    for (const Matrix &matrix : {work.a, work.b, work.c, work.d}) {
        seen.alignments[i] = static_cast<uint32_t>(algorithm->data[i]);
        is_sound &= matrix.address % seen.alignments[i++] == 0;
    }
    if (!is_sound) return invalid_value;
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_HOST;
    fake_capture(stream, node);
    node.symbol = __func__;
    const void *const operands[] = {a, b, c, d, workspace};
    const auto *bytes = reinterpret_cast<const uint8_t *>(operands);
    node.arguments.assign(bytes, bytes + sizeof operands);
    if (fake_cublaslt().computes) node.work = work;
    if (!fake_capture(stream, node)) fake_enqueue(stream, [node] { return fake_run(node); });
    fake_cublaslt().matmuls.push_back(seen);
    return 0;
}
