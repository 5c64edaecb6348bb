#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "aot/passes/buckets.h"
}

using Sizes = std::vector<uint64_t>;

class Buckets : public PoolTest {
protected:
    Sizes pack(BucketRules rules) {
        size_t count = 0;
        EXPECT_OK(buckets_pack(&pool, rules, members.data(), members.size(), &buckets, &count));
        Sizes sizes;
        for (size_t i = 0; i < count; i++) sizes.push_back(buckets[i].bytes);
        return sizes;
    }
    Sizes pack_mebibytes(const Sizes &sizes, uint64_t cap, BucketClosing closing) {
        members.clear();
        for (uint64_t size : sizes) members.push_back({size << 20, TYPE_F32, 0, 0});
        Sizes packed = pack({cap << 20, closing, 16});
        for (uint64_t &size : packed) size >>= 20;
        return packed;
    }
    std::vector<BucketMember> members;
    Bucket *buckets = nullptr;
};

TEST_F(Buckets, CloseByEitherRule) {
    const struct {
        Sizes sizes;
        uint64_t cap;
        Sizes before, after;
    } cases[] = {
        {Sizes(8, 1), 4, {4, 4}, {4, 4}},
        {Sizes(4, 4), 4, {4, 4, 4, 4}, {4, 4, 4, 4}},
        {Sizes(4, 4), 16, {16}, {16}},
        {{8, 1}, 4, {8, 1}, {8, 1}},
        {{3, 3, 3}, 4, {3, 3, 3}, {6, 3}},
        {{1, 8}, 4, {1, 8}, {9}},
        {{}, 4, {}, {}},
    };
    for (const auto &[sizes, cap, before, after] : cases) {
        EXPECT_EQ(pack_mebibytes(sizes, cap, CLOSE_BEFORE), before);
        EXPECT_EQ(pack_mebibytes(sizes, cap, CLOSE_AFTER), after);
    }
}

TEST_F(Buckets, HoldOneTypeAndAreNumberedAsTheyFill) {
    members = {{2, TYPE_BF16, 0, 0},
               {20, TYPE_F32, 0, 0},
               {8, TYPE_F32, 0, 0},
               {4, TYPE_F32, 0, 0},
               {6, TYPE_BF16, 0, 0}};
    // The gaps count: without them, the three floats would fit in one.
    EXPECT_EQ(pack({40, CLOSE_BEFORE, 16}), (Sizes{40, 4, 22}));
    std::string places;
    for (const BucketMember &member : members)
        places += std::to_string(member.bucket) + "+" + std::to_string(member.offset) + " ";
    EXPECT_EQ(places, "2+0 0+0 0+32 1+0 2+16 ");
    EXPECT_EQ(buckets[2].type, TYPE_BF16);
    EXPECT_EQ(pack({40, CLOSE_BEFORE, 0}), (Sizes{32, 8}));
}

TEST_F(Buckets, LaunchStrictlyInOrder) {
    const size_t cases[][4] = {{0, 1, 0, 1}, {0, 0, 1, 2}, {1, 0, 0, 0}, {0, 0, 0, 3}};
    for (const size_t *pending : cases) EXPECT_EQ(buckets_launchable(pending, 3, 0), pending[3]);
    EXPECT_EQ(buckets_launchable(cases[1], 3, 2), 2U);
}
