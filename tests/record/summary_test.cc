#include <cmath>
#include <functional>
#include <random>

#include "tests/record/summary_of.h"
#include "tests/support/support.h"

namespace {

double distance(const std::vector<float> &a, const std::vector<float> &b) {
    const Summary first = summary_of(a), second = summary_of(b);
    return summary_distance(&first, &second);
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
    EXPECT_EQ(summary_norm(&summary), 5);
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
        EXPECT_EQ(summary_norm(&summary), 3) << type_names[type];
    }
}
