#include <array>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "tests/record/summary_of.h"
#include "tests/support/support.h"

extern "C" {
#include "aot/record/verify/compare.h"
}

namespace {

using Values = std::vector<float>;
using Runs = std::vector<Values>;

// What one bf16 element of a weight's gradient moves by when it rounds the other way.
constexpr float SMALL_FLIP = 0x1p-19F, LARGE_FLIP = 0x1p-15F;

// Its norm is just under 32 times the size of the other elements.
Values moved_by(float distance, float size = 1) {
    Values values(SUMMARY_BUCKETS, size);
    values[0] = distance;
    return values;
}

struct Verdict {
    Status judged, gap;
};

// Judges one tensor. Beside it is one of the same kind that has a small gap on both sides, unless
// the step is to be exact.
Verdict compare(ItemKind kind, const Runs &plain, const Runs &replays, bool is_exact = false,
                Type type = TYPE_F32) {
    const Item items[] = {{"judged", kind, type, 0, 0, 4 * plain[0].size(), 0},
                          {"beside", kind, TYPE_F32, 0, 0, 4096, 0}};
    static const Summary beside[] = {summary_of(moved_by(0)),
                                     summary_of(moved_by(SMALL_FLIP), moved_by(0))};
    Pool pool = {};
    Comparison comparison;
    EXPECT_OK(comparison_start(&pool, items, 2, &comparison));
    for (const Side side : {SIDE_PLAIN, SIDE_REPLAY}) {
        for (const Values &values : side == SIDE_PLAIN ? plain : replays) {
            const std::vector<Summary> result = {summary_of(values, plain[0]),
                                                 beside[!is_exact && comparison.runs[side] % 2]};
            EXPECT_OK(comparison_add(&comparison, side, result.data()));
        }
    }
    const Verdict verdict = {comparison_judge(&comparison), comparison_check_gap(&comparison)};
    pool_free(&pool);
    return verdict;
}

// Two plain trials that are `gap` apart, and a replay that is `away` from the nearer.
Status judge(ItemKind kind, float gap, float away, float size = 1, Type type = TYPE_F32) {
    return compare(kind, {moved_by(0, size), moved_by(-gap, size)}, {moved_by(away, size)}, false,
                   type)
        .judged;
}

Runs runs_of(size_t count, const std::function<Values(size_t)> &make) {
    Runs runs;
    for (size_t i = 0; i < count; i++) runs.push_back(make(i));
    return runs;
}

Runs repeated(size_t count, const Values &values) { return Runs(count, values); }

} // namespace

TEST(Comparison, AnOutputOrAGradientThatVariesMayRoundALargerElementThanAnyPlainTrialDid) {
    EXPECT_EQ(judge(ITEM_OUTPUT, SMALL_FLIP, LARGE_FLIP), STATUS_OK);
    EXPECT_EQ(judge(ITEM_CUT, SMALL_FLIP, LARGE_FLIP), STATUS_OK);
}

TEST(Comparison, RoundingIsAHundredThousandthOfTheNorm) {
    EXPECT_EQ(judge(ITEM_OUTPUT, SMALL_FLIP, 31e-5F), STATUS_OK);
    EXPECT_EQ(judge(ITEM_OUTPUT, SMALL_FLIP, 33e-5F), STATUS_INVALID);
}

TEST(Comparison, LargeElementsDoNotExcuseAnErrorFarBeyondTheGap) {
    EXPECT_EQ(judge(ITEM_OUTPUT, SMALL_FLIP, 1000 * SMALL_FLIP, 100), STATUS_OK);
    EXPECT_EQ(judge(ITEM_OUTPUT, SMALL_FLIP, 1050 * SMALL_FLIP, 100), STATUS_INVALID);
}

TEST(Comparison, RoundingDoesNotExcuseAnOutputThatRepeatsNorStateNorIntegers) {
    EXPECT_EQ(judge(ITEM_OUTPUT, 0, LARGE_FLIP), STATUS_INVALID);
    EXPECT_EQ(judge(ITEM_PARAMETER, SMALL_FLIP, LARGE_FLIP), STATUS_INVALID);
    EXPECT_EQ(judge(ITEM_STATE, SMALL_FLIP, LARGE_FLIP), STATUS_INVALID);
    EXPECT_EQ(judge(ITEM_OUTPUT, SMALL_FLIP, LARGE_FLIP, 1, TYPE_I32), STATUS_INVALID);
}

TEST(Comparison, ANormMayFlickerInItsLastBitOnlyInAStepThatVaries) {
    const Runs plain = repeated(14, {3}), flickered = repeated(6, {std::nextafter(3.F, 4.F)});
    EXPECT_EQ(compare(ITEM_OUTPUT, plain, flickered).judged, STATUS_OK);
    EXPECT_EQ(compare(ITEM_OUTPUT, plain, flickered, true).judged, STATUS_INVALID);
    EXPECT_EQ(compare(ITEM_PARAMETER, plain, flickered).judged, STATUS_INVALID);
    EXPECT_EQ(compare(ITEM_OUTPUT, plain, repeated(6, {3.00001F})).judged, STATUS_INVALID);
}

// As when one of Adam's updates goes the other way.
TEST(Comparison, AFewRunsThatLandFarOffAreNoFaultButMostAre) {
    const auto far_in = [](size_t count, size_t total) {
        return runs_of(total, [&](size_t i) { return moved_by(i < count ? 6e-4F : 0); });
    };
    for (const auto &[plain, replays] : {std::pair{0, 4}, {1, 0}, {3, 0}}) {
        const Verdict verdict = compare(ITEM_PARAMETER, far_in(plain, 14), far_in(replays, 6));
        EXPECT_EQ(verdict.judged, STATUS_OK) << plain << " " << replays;
        EXPECT_EQ(verdict.gap, STATUS_OK) << plain << " " << replays;
    }
    EXPECT_EQ(compare(ITEM_PARAMETER, far_in(0, 14), far_in(5, 6)).judged, STATUS_INVALID);
}

TEST(Comparison, ReplaysThatScatterDoNotExcuseThemselves) {
    const Runs scattered = runs_of(6, [](size_t i) { return moved_by(static_cast<float>(i + 1)); });
    EXPECT_EQ(compare(ITEM_CUT, repeated(14, moved_by(0)), scattered).judged, STATUS_INVALID);
}

TEST(Comparison, AGapThatTheHostMakesIsRefusedWhetherItCountsOrGoesRound) {
    const Runs frozen = repeated(24, moved_by(0));
    const Runs counting =
        runs_of(14, [](size_t i) { return moved_by(1e-3F * static_cast<float>(i)); });
    const Runs alternating =
        runs_of(14, [](size_t i) { return moved_by(static_cast<float>(i % 2)); });
    for (const ItemKind kind : {ITEM_CUT, ITEM_OUTPUT, ITEM_PARAMETER, ITEM_STATE})
        EXPECT_EQ(compare(kind, counting, frozen).gap, STATUS_INVALID) << kind;
    for (const ItemKind kind : {ITEM_CUT, ITEM_OUTPUT, ITEM_PARAMETER, ITEM_STATE})
        EXPECT_EQ(compare(kind, alternating, frozen, true).gap, STATUS_INVALID) << kind;
    EXPECT_EQ(compare(ITEM_CUT, counting, counting).gap, STATUS_OK);
}

TEST(Comparison, AGradientsRoundsAreSamplesOfOneRoundingAndTheHostShowsInThemAll) {
    // Where the first element lies in each run, for each of two rounds.
    using Moves = std::vector<std::array<float, 2>>;
    const auto verdict = [](const Moves &plain, const Moves &replays) {
        const Item items[] = {{"w.grad", ITEM_CUT, TYPE_F32, 0, 0, 4096, 1},
                              {"w.grad", ITEM_CUT, TYPE_F32, 1, 0, 4096, -1},
                              {"noisy", ITEM_CUT, TYPE_F32, 0, 0, 4096, 0}};
        Pool pool = {};
        Comparison comparison;
        EXPECT_OK(comparison_start(&pool, items, 3, &comparison));
        for (const Side side : {SIDE_PLAIN, SIDE_REPLAY}) {
            for (const auto &[first, second] : side == SIDE_PLAIN ? plain : replays) {
                std::vector<Summary> result;
                for (const float move :
                     {first, second, 1e-3F * static_cast<float>(comparison.runs[side])})
                    result.push_back(summary_of(moved_by(move), moved_by(0)));
                EXPECT_OK(comparison_add(&comparison, side, result.data()));
            }
        }
        const Verdict found = {comparison_judge(&comparison), comparison_check_gap(&comparison)};
        pool_free(&pool);
        return found;
    };
    const Moves still = {{0, 0}, {0, 0}}, flipped = {{2e-3F, 0}, {2e-3F, 0}};
    EXPECT_EQ(verdict(still, flipped).judged, STATUS_INVALID);
    EXPECT_EQ(verdict({{0, 0}, {0, 1e-3F}}, flipped).judged, STATUS_OK);
    EXPECT_EQ(verdict({{0, 0}, {0, 1e-3F}}, still).gap, STATUS_OK);
    EXPECT_EQ(verdict({{0, 0}, {1e-3F, 1e-3F}}, still).gap, STATUS_INVALID);
}

// The huge elements round differently from run to run too, which makes the whole tensor's gap wide.
TEST(Comparison, HugeElementsHideNoErrorInTheRest) {
    constexpr size_t SIZE = 20'000;
    const struct {
        const char *name;
        std::function<float(size_t)> huge; // 0 where the element is an ordinary one
        float size;                        // of those
    } cases[] = {
        {"one", [](size_t i) { return i == 7 ? -1e9F : 0; }, 1},
        {"half", [](size_t i) { return i % 2 ? -3e38F : 0; }, 1},
        {"nearly all", [](size_t i) { return i % 5000 ? -1e4F : 0; }, 1},
        {"two sizes", [](size_t i) { return i % 3 == 1 ? -1e9F
                                            : i % 3    ? -3e38F
                                                       : 0; }, 1},
        {"every size", [](size_t i) { return i < 100 ? std::exp2(static_cast<float>(i)) : 0; }, 1},
        {"beside zeros", [](size_t i) { return i % 2 ? -1e9F : 0; }, 0},
        {"beside small ones", [](size_t i) { return i == 7 ? 1.F : 0; }, 1e-9F},
    };
    for (const auto &one : cases) {
        std::mt19937 random(1);
        std::normal_distribution<float> normal;
        Values exact(SIZE);
        for (size_t i = 0; i < SIZE; i++)
            exact[i] = one.huge(i) != 0 ? one.huge(i) : one.size * normal(random);
        const auto run = [&](float error) {
            Values values = exact;
            for (size_t i = 0; i < SIZE; i++)
                values[i] += 1e-6F * normal(random) * values[i] + (one.huge(i) != 0 ? 0 : error);
            return values;
        };
        const Runs plain = runs_of(6, [&](size_t) { return run(0); });
        const float error = 1e-3F * (one.size != 0 ? one.size : 1);
        EXPECT_EQ(compare(ITEM_OUTPUT, plain, {run(0), run(0)}).judged, STATUS_OK) << one.name;
        EXPECT_EQ(compare(ITEM_OUTPUT, plain, {run(error), run(error)}).judged, STATUS_INVALID)
            << one.name;
    }
}
