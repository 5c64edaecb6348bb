// What matmuls compute, with the fake cuBLASLt or a real one.
#include <cmath>
#include <cstring>
#include <random>

#include "tests/loader/matmul_fixture.h"

namespace {

double gelu(double x, bool slope) {
    const double c = std::sqrt(2 / M_PI), t = std::tanh(c * (x + 0.044715 * x * x * x));
    return slope ? (1 + t) / 2 + x / 2 * (1 - t * t) * c * (1 + 3 * 0.044715 * x * x)
                 : x / 2 * (1 + t);
}

// Every element of each part's tensor.
struct Values {
    const Matmul &matmul;
    std::vector<double> of[MATMUL_PART_COUNT];

    double &at(MatmulPart part, size_t batch, size_t row, size_t column) {
        const MatmulOperand &operand = matmul.operands[part];
        if (part <= MATMUL_B && matmul.is_transposed[part]) std::swap(row, column);
        return of[operand.address.index]
                 [operand.address.offset / type_size(matmul_type(&matmul, part)) +
                  batch * operand.batch_stride + row * operand.row_stride + column];
    }

    void compute(size_t z, size_t i, size_t j) {
        const bool is_backward = matmul.activation == ACTIVATION_GELU_BACKWARD;
        double x = 0, row_sum = 0;
        for (size_t l = 0; l < matmul.k; l++) {
            x += matmul.scale * at(MATMUL_A, z, i, l) * at(MATMUL_B, z, l, j);
            row_sum += at(MATMUL_A, z, i, l);
        }
        if (matmul_has(&matmul, MATMUL_ADDEND)) x += at(MATMUL_ADDEND, z, i, j);
        if (matmul_has(&matmul, MATMUL_BIAS)) x += at(MATMUL_BIAS, 0, 0, j);
        if (is_backward)
            x *= gelu(at(MATMUL_PRE_ACTIVATION, z, i, j), true);
        else if (matmul_has(&matmul, MATMUL_PRE_ACTIVATION))
            at(MATMUL_PRE_ACTIVATION, z, i, j) = x;
        at(MATMUL_RESULT, z, i, j) = matmul.activation == ACTIVATION_GELU ? gelu(x, false) : x;
        if (!matmul_has(&matmul, MATMUL_BIAS_GRADIENT)) return;
        double &sum = at(MATMUL_BIAS_GRADIENT, 0, 0, is_backward ? j : i);
        sum = is_backward ? x + (i ? sum : 0) : row_sum;
    }
};

class AnyMatmul : public LoadingTest {
protected:
    // The values fit a bf16, which is the upper half of an f32.
    std::vector<double> randomise(int part, size_t size) {
        std::vector<uint8_t> bytes(matmul_tensor_bytes);
        std::vector<double> values;
        for (size_t at = 0; at < bytes.size(); at += size) {
            const float value = static_cast<float>(random() % 129) / 64 - 1;
            std::memcpy(&bytes[at], reinterpret_cast<const char *>(&value) + 4 - size, size);
            values.push_back(value);
        }
        put(tensor_for(part).c_str(), bytes);
        return values;
    }

    // All of the tensor, so that a write outside the matrix shows too.
    void compare(int part, size_t size, const std::vector<double> &expected) {
        const auto bytes = get<uint8_t>(tensor_for(part).c_str());
        double worst = 0, largest = 0;
        for (size_t i = 0; i < expected.size(); i++) {
            float value = 0;
            std::memcpy(reinterpret_cast<char *>(&value) + 4 - size, &bytes[i * size], size);
            worst = std::isnan(value) ? INFINITY : std::max(worst, std::abs(value - expected[i]));
            largest = std::max(largest, std::abs(expected[i]));
        }
        EXPECT_LT(worst / largest, size == 4 ? 1e-3 : 2e-2) << matmul_part_names[part];
    }

    void check(const Matmul &matmul) {
        SCOPED_TRACE(matmul_show(&pool, &matmul));
        ask_edited("regression", [&](Plan &plan) { fill_with_matmuls(&pool, plan, {matmul}); });
        ASSERT_OK(load());
        const auto size_of = [&](int part) {
            return type_size(matmul_type(&matmul, static_cast<MatmulPart>(part)));
        };
        Values values = {matmul, {}};
        for (int p = 0; p < MATMUL_PART_COUNT; p++) values.of[p] = randomise(p, size_of(p));
        ASSERT_OK(launch("step"));
        for (size_t e = 0; e < matmul.batch * matmul.m * matmul.n; e++)
            values.compute(e / matmul.n / matmul.m, e / matmul.n % matmul.m, e % matmul.n);
        for (int p = 0; p < MATMUL_PART_COUNT; p++) compare(p, size_of(p), values.of[p]);
    }

    static Matmul sized(Type type, Type result, bool a, bool b, Activation activation = {}) {
        return {24, 16, 40, 1, type, result, {a, b}, activation, 1, {}};
    }

    std::minstd_rand random;
};

TEST_F(AnyMatmul, EachTransposeOfABatchOfPaddedMatrices) {
    for (int turns = 0; turns < 4; turns++) {
        Matmul matmul = sized(TYPE_BF16, TYPE_BF16, turns & 1, turns & 2);
        matmul.batch = 3;
        matmul.scale = -0.25;
        check(with_parts(matmul, {}, 8));
    }
}

TEST_F(AnyMatmul, OddSizesAtOddAddresses) {
    for (Type type : {TYPE_F32, TYPE_BF16})
        check(with_parts({5, 7, 3, 1, type, type, {false, true}, 0, 1, {}}, {MATMUL_BIAS}, 2, 1));
}

TEST_F(AnyMatmul, TheForwardEpilogues) {
    for (Type type : {TYPE_F32, TYPE_BF16}) {
        const Matmul activated = sized(type, type, false, true, ACTIVATION_GELU);
        check(with_parts(sized(type, type, false, true), {MATMUL_BIAS, MATMUL_ADDEND}));
        check(with_parts(activated, {}));
        check(with_parts(activated, {MATMUL_BIAS, MATMUL_PRE_ACTIVATION}, 8));
    }
}

TEST_F(AnyMatmul, TheBackwardEpilogues) {
    for (Type type : {TYPE_F32, TYPE_BF16}) {
        const Matmul backward = sized(type, type, false, false, ACTIVATION_GELU_BACKWARD);
        check(with_parts(backward, {MATMUL_PRE_ACTIVATION}));
        check(with_parts(backward, {MATMUL_PRE_ACTIVATION, MATMUL_BIAS_GRADIENT}));
        check(with_parts(sized(type, type, true, false), {MATMUL_BIAS_GRADIENT}));
    }
}

TEST_F(AnyMatmul, AWeightsGradientAccumulatesInF32) {
    for (const auto &parts : {std::vector<MatmulPart>{}, {MATMUL_BIAS_GRADIENT}}) {
        Matmul matmul = with_parts(sized(TYPE_BF16, TYPE_F32, true, false), parts);
        matmul.operands[MATMUL_ADDEND] = matmul.operands[MATMUL_RESULT];
        check(matmul);
    }
}

} // namespace
