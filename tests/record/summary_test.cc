#include <cmath>
#include <functional>
#include <random>

#include "tests/record/summary_of.h"
#include "tests/support/support.h"

extern "C" {
#include "aot/record/verify/noise.h"
}

namespace {

double distance(const std::vector<float> &a, const std::vector<float> &b) {
    const Summary first = summary_of(a), second = summary_of(b, a);
    return summary_distance(&first, &second, 0);
}

} // namespace

TEST(Summary, ADistanceIsNearTheTrueOneHoweverTheDifferenceIsArranged) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<float> weights(1'000'003);
    for (float &weight : weights) weight = normal(random);
    const std::function<float(size_t)> differences[] = {
        [&](size_t) { return 1e-7F * normal(random); },
        [](size_t) { return 1e-3F; },
        [](size_t i) { return i % 1024 == 7 ? 1.F : 0.F; },
        [](size_t i) { return i / 4096 == 9 ? 1.F : 0.F; },
        [](size_t i) { return i == 1'000'002 ? 1.F : 0.F; },
    };
    for (const auto &difference : differences) {
        std::vector<float> other = weights;
        double sum = 0;
        for (size_t i = 0; i < other.size(); i++) {
            other[i] += difference(i);
            sum += std::pow(double{other[i]} - weights[i], 2);
        }
        EXPECT_NEAR(distance(weights, other) / std::sqrt(sum), 1, 0.08);
    }
}

TEST(Summary, SmallTensorsAreExactAndNoDifferentBitGoesUnseen) {
    const Summary summary = summary_of({3, NAN, 4});
    EXPECT_EQ(summary_norm(&summary, 0), 5);
    EXPECT_TRUE(summary.has_nans);
    EXPECT_EQ(distance({1, INFINITY, 2}, {4, INFINITY, 6}), 5);
    EXPECT_EQ(distance({1, NAN}, {1, NAN}), 0);
    EXPECT_GT(distance({0.F}, {-0.F}), 0);
    EXPECT_EQ(distance({1, INFINITY}, {1, -INFINITY}), INFINITY);
    EXPECT_EQ(distance({0, NAN}, {NAN, 0}), INFINITY);
}

TEST(Summary, EachTypeIsReadAsItsNumbers) {
    const std::pair<Type, uint64_t> threes[] = {
        {TYPE_F16, 0x4200},     {TYPE_BF16, 0x4040}, {TYPE_F64, 0x4008000000000000},
        {TYPE_C64, 0x40400000}, {TYPE_I16, 3},       {TYPE_I64, 3}};
    for (const auto &[type, bits] : threes) {
        Summary summary = {};
        summary_add(&summary, type, {reinterpret_cast<const uint8_t *>(&bits), type_size(type)});
        EXPECT_EQ(summary_norm(&summary, 0), 3) << type_names[type];
    }
}

TEST(Summary, OrdinaryValuesNeedOneTier) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (const size_t size : {1, 10, 768, 100'000}) {
        std::vector<float> values(size);
        for (float &value : values) value = normal(random);
        const Summary summary = summary_of(values);
        EXPECT_EQ(summary_tiers(&summary), 1U) << size;
    }
}

TEST(Summary, AnElementThatRoundsAcrossALimitMovesNoFurtherThanItDid) {
    const std::vector<float> first = {1e9F, 1, 1};
    const auto limit = static_cast<float>(summary_of(first).limits.of_tier[1]);
    ASSERT_GT(limit, 1);
    for (const float edge : {limit, 2 * limit}) {
        const Summary a = summary_of({1e9F, 1, edge - 64}, first),
                      b = summary_of({1e9F, 1, edge + 64}, first);
        EXPECT_LE(summary_distance(&a, &b, 1), 128);
    }
}

TEST(Noise, IsFiniteAndOfTheSizeThatIsAskedForInEachType) {
    const auto summarise = [](Type type, double size, uint64_t seed) {
        std::vector<uint8_t> bytes(size_t{1001} * type_size(type));
        Summary summary = {};
        noise_fill(bytes.data(), bytes.size(), type, size, seed);
        summary_add(&summary, type, {bytes.data(), bytes.size()});
        return summary;
    };
    for (const Type type : {TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_F64, TYPE_C64, TYPE_C128}) {
        for (const double size : {3e-5, 1e-3, 8.0}) {
            const Summary summary = summarise(type, size, 1), other = summarise(type, size, 2);
            EXPECT_NEAR(std::log2(summary_norm(&summary, 0) / std::sqrt(1001) / size), 0, 1.5)
                << type_names[type] << " " << size;
            EXPECT_GT(summary_distance(&summary, &other, 0), summary_norm(&summary, 0));
        }
        for (const double size : {1e-300, 1e300})
            EXPECT_EQ(summarise(type, size, 1).non_finite, 0U);
    }
}
