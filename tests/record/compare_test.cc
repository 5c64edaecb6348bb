#include <array>
#include <vector>

#include "tests/record/summary_of.h"
#include "tests/support/support.h"

extern "C" {
#include "aot/record/compare.h"
}

namespace {

// What one bf16 element of a weight's gradient moves by when it rounds the other way.
constexpr float SMALL_FLIP = 0x1p-19F, LARGE_FLIP = 0x1p-16F;

// Its norm is just under 32 times the size of the other elements.
Summary moved_by(float distance, float size) {
    std::vector<float> values(SUMMARY_BUCKETS, size);
    values[0] = distance;
    return summary_of(values);
}

// Two tensors, of which the second has a small gap and is replayed exactly.
Status judge(Role role, Type type, double gap, float away, float size = 1) {
    Tensor tensor = {};
    tensor.name = "gradient";
    tensor.role = role;
    tensor.type = type;
    const std::vector<Summary> reference(2, moved_by(0, size));
    const std::vector<Summary> replayed{moved_by(away, size), reference[1]};
    std::array<Compared, 2> items{{{&tensor, 0, gap}, {&tensor, 1, SMALL_FLIP}}};
    Pool pool = {};
    const Comparison comparison = {&pool, reference.data(), items.data(), items.size()};
    const Status status = comparison_judge(&comparison, replayed.data());
    pool_free(&pool);
    return status;
}

} // namespace

TEST(Comparison, AnOutputThatVariesMayRoundALargerElementThanAnyPlainTrialDid) {
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, SMALL_FLIP, LARGE_FLIP), STATUS_OK);
}

TEST(Comparison, RoundingIsAHundredThousandthOfTheNorm) {
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, SMALL_FLIP, 31e-5F), STATUS_OK);
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, SMALL_FLIP, 33e-5F), STATUS_INVALID);
}

TEST(Comparison, LargeElementsDoNotExcuseAnErrorFarBeyondTheGap) {
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, SMALL_FLIP, 1000 * SMALL_FLIP, 5e5F), STATUS_OK);
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, SMALL_FLIP, 1050 * SMALL_FLIP, 5e5F), STATUS_INVALID);
}

TEST(Comparison, RoundingDoesNotExcuseAnOutputThatRepeats) {
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, 0, SMALL_FLIP), STATUS_OK);
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_F32, 0, LARGE_FLIP), STATUS_INVALID);
}

TEST(Comparison, RoundingDoesNotExcuseStateOrIntegers) {
    EXPECT_EQ(judge(ROLE_PARAMETER, TYPE_F32, SMALL_FLIP, LARGE_FLIP), STATUS_INVALID);
    EXPECT_EQ(judge(ROLE_STATE, TYPE_F32, SMALL_FLIP, LARGE_FLIP), STATUS_INVALID);
    EXPECT_EQ(judge(ROLE_OUTPUT, TYPE_I32, SMALL_FLIP, LARGE_FLIP), STATUS_INVALID);
}
