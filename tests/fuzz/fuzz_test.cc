// Each target briefly, with the same mutants every time. main.c is the long run.
#include <cmath>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "tests/fuzz/engine.h"
}

class Fuzz : public PoolTest, public testing::WithParamInterface<const FuzzTarget *> {};

TEST_P(Fuzz, SurvivesItsMutants) {
    Samples samples;
    ASSERT_OK(samples_read(&pool, &samples));
    FuzzResult result;
    ASSERT_OK(fuzz(GetParam(), &samples, {directory.c_str(), 1, 1000, INFINITY}, &result));
    // Or else the target has stopped reaching its parser, or has stopped being refused by it.
    EXPECT_GT(2 * result.seeds_taken, result.seeds);
    EXPECT_GT(result.taken, 10U);
    EXPECT_LT(result.taken, result.runs);
}

static std::vector<const FuzzTarget *> all_targets() {
    std::vector<const FuzzTarget *> targets;
    for (const FuzzTarget *const *target = fuzz_targets; *target; target++)
        targets.push_back(*target);
    return targets;
}

INSTANTIATE_TEST_SUITE_P(Parsers, Fuzz, testing::ValuesIn(all_targets()),
                         [](const auto &info) { return info.param->name; });
