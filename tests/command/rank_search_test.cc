// Which ranks `megaaot record --ranks` plays, for jobs whose bundles are given by a formula.
#include <algorithm>
#include <set>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "tools/command/rank_search.h"
}

namespace {

using Ranks = std::vector<uint32_t>;

struct Job {
    uint32_t size;
    Ranks strides;
    std::function<int64_t(uint32_t rank)> kind; // a rank of a negative kind fails
    Ranks played = {};

    Status search(bool plays_all = false) {
        const auto play = [](void *user, uint32_t rank, Digest *outcome) {
            Job &job = *static_cast<Job *>(user);
            const int64_t kind = job.kind(rank);
            job.played.push_back(rank);
            *outcome = digest_of({reinterpret_cast<const uint8_t *>(&kind), sizeof kind});
            return kind < 0 ? FAILURE(STATUS_COMPILE, "rank %u has failed", rank) : STATUS_OK;
        };
        const auto list = [](void *user, uint32_t **strides, size_t *count) {
            Job &job = *static_cast<Job *>(user);
            *strides = job.strides.data();
            *count = job.strides.size();
            return STATUS_OK;
        };
        const RankSearch search = {size, plays_all, play, list, this};
        return rank_search_run(&search);
    }

    testing::AssertionResult meets_every_kind() {
        if (search()) return testing::AssertionFailure() << failure_message();
        const std::set<uint32_t> distinct(played.begin(), played.end());
        if (played[0] != 0 || distinct.size() != played.size() || *distinct.rbegin() >= size)
            return testing::AssertionFailure() << "it played " << testing::PrintToString(played);
        std::set<int64_t> met;
        for (const uint32_t rank : played) met.insert(kind(rank));
        for (uint32_t rank = 0; rank < size; rank++)
            if (!met.count(kind(rank))) return testing::AssertionFailure() << "missed " << rank;
        return testing::AssertionSuccess();
    }
};

// The rows that torch.chunk gives to one of that many ranks.
int64_t shard(int64_t rows, int64_t ranks, int64_t place) {
    const int64_t full = (rows + ranks - 1) / ranks;
    return std::clamp<int64_t>(rows - place * full, 0, full);
}

TEST(RankSearch, AJobWhoseRanksAreAlikeTakesAFewPlays) {
    Job one = {1, {}, [](uint32_t) { return 0; }};
    EXPECT_TRUE(one.meets_every_kind());
    Job flat = {4096, {1, 4096}, one.kind}, mesh = {4096, {8, 1, 4096, 8}, one.kind};
    EXPECT_TRUE(flat.meets_every_kind());
    EXPECT_EQ(flat.played, (Ranks{0, 4095}));
    EXPECT_TRUE(mesh.meets_every_kind());
    EXPECT_EQ(mesh.played.size(), 4U);
}

TEST(RankSearch, MeetsEveryLengthOfUnevenShards) {
    for (uint32_t ranks = 1; ranks <= 24; ranks++)
        for (int rows = 1; rows <= 60; rows++) {
            Job job = {ranks, {}, [=](uint32_t rank) {
                           return 100 * shard(rows, ranks, rank) + shard(10, ranks, rank);
                       }};
            ASSERT_TRUE(job.meets_every_kind()) << rows << " rows over " << ranks;
        }
}

// FSDP divides what tensor parallelism has left, so its short shards lie elsewhere in each column.
TEST(RankSearch, MeetsEveryShardOfAShard) {
    for (const uint32_t copies : {1, 3})
        for (uint32_t tensor = 2; tensor <= 8; tensor++)
            for (uint32_t data = 2; data <= 12; data++)
                for (int rows = 1; rows <= 150; rows++) {
                    const auto kind = [=](uint32_t rank) {
                        return shard(shard(rows, tensor, rank % tensor), data,
                                     rank / tensor % data);
                    };
                    Job job = {copies * data * tensor, {data * tensor, tensor}, kind};
                    ASSERT_TRUE(job.meets_every_kind())
                        << rows << " rows over " << copies << " x " << data << " x " << tensor;
                }
}

TEST(RankSearch, ALargeMeshTakesLittleMoreThanAPlayForEachKind) {
    // Each of 8 columns has its own offset in the vocabulary, and a short last shard: 16 kinds.
    Job job = {512, {8}, [](uint32_t rank) {
                   return 8 * shard(shard(50257, 8, rank % 8), 64, rank / 8) + rank % 8;
               }};
    EXPECT_TRUE(job.meets_every_kind());
    EXPECT_LE(job.played.size(), 32U);
}

TEST(RankSearch, PlaysAllIfAllDifferOrIfItIsToldTo) {
    Job unlike = {24, {2, 6}, [](uint32_t rank) { return rank; }};
    EXPECT_TRUE(unlike.meets_every_kind());
    Job alike = {5, {}, [](uint32_t) { return 0; }};
    EXPECT_OK(alike.search(true));
    EXPECT_EQ(alike.played, (Ranks{0, 1, 2, 3, 4}));
}

TEST(RankSearch, StridesThatFitNoMeshAreLeftOut) {
    Job job = {12, {0, 5, 2, 3, 24, 2}, [](uint32_t rank) { return rank % 2 + 2 * (rank >= 8); }};
    EXPECT_TRUE(job.meets_every_kind());
}

TEST(RankSearch, EndsAtTheFirstFailure) {
    Job job = {8, {2}, [](uint32_t rank) { return rank == 7 ? -1 : int64_t{rank}; }};
    EXPECT_FAILURE(job.search(), STATUS_COMPILE, "rank 7 has failed");
    EXPECT_EQ(job.played.back(), 7U);
}

} // namespace
