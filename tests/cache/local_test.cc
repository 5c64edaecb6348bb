// The local tier when nothing goes wrong: what it stores, counts and evicts, alone and in a crowd.
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "tests/cache/fixture.h"

using Local = CacheTest;

TEST_F(Local, ReturnsWhatWasStored) {
    EXPECT_FAILURE(find(1), STATUS_MISS, "no cache holds");
    // Sizes around those at which LMDB moves a value to pages of its own.
    Parts parts = {"plan", ""};
    for (const size_t size : {1, 2000, 2020, 2040, 4060, 4080, 4096, 8170, 100000})
        parts.push_back(noise(size, size));
    ASSERT_OK(store(1, parts));
    EXPECT_OK(find(1, parts));
    EXPECT_FAILURE(find(2), STATUS_MISS, "no cache holds");
    ASSERT_OK(store(1));
    EXPECT_OK(find(1));
    EXPECT_TRUE(log.empty());
}

TEST_F(Local, CompressesWithZstd) {
    std::string module;
    while (module.size() < 2 << 20) module += noise(module.size() % 7, 100);
    const Entry entry = pack(&pool, 1, {"plan", module});
    EXPECT_EQ(string_of(entry.parts[1].stored).substr(0, 4), "\x28\xb5\x2f\xfd");
    ASSERT_OK(store(1, {"plan", module}));
    EXPECT_LT(size(), module.size() / 20);
    EXPECT_OK(find(1, {"plan", module}));
}

TEST_F(Local, StoresAModuleOnceAndKeepsItForItsLastUser) {
    const std::string module = noise(1, 500000);
    for (int id = 0; id < 20; id++) ASSERT_OK(store(id, {std::to_string(id), module}));
    EXPECT_EQ(row_count(ROW_PART), 21U);
    EXPECT_LT(size(), 2 * module.size());
    ASSERT_OK(remove([](Digest key) { return !digest_equal(key, digest_of_id(7)); }));
    EXPECT_EQ(row_count(ROW_PART), 2U);
    EXPECT_OK(find(7, {"7", module}));
    ASSERT_OK(remove([](Digest) { return true; }));
    for (const RowKind kind : {ROW_RECORD, ROW_NEIGHBOUR, ROW_PART, ROW_USED})
        EXPECT_EQ(row_count(kind), 0U);
}

TEST_F(Local, GrowsItsMapForAnEntryFarAboveTheHeadroom) {
    ASSERT_OK(store(1));
    ASSERT_OK(find(1));
    const Parts large = {"plan", noise(2, 40 << 20)};
    ASSERT_OK(store(2, large));
    EXPECT_OK(find(2, large));
    EXPECT_OK(find(1));
    // The transaction ran three times, and folded the journal once.
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT), 3U);
    EXPECT_TRUE(log.empty());
}

TEST_F(Local, CountsEachOutcome) {
    Entry entry = pack(&pool, 9, parts_of(9));
    Bytes file;
    ASSERT_OK(sealed_write(&pool, &entry, nullptr, &file));
    write(shared_path(&pool, "shared", "program", entry.key.digest), string_of(file));
    SharedTier tier = {pool_string(&pool, path("shared").c_str()), false};
    cache.shared = &tier;
    cache.shared_count = 1;

    for (int i = 0; i < 3; i++) EXPECT_EQ(find(1), STATUS_MISS);
    EXPECT_EQ(counter(OUTCOME_MISS), 3U) << "before there is a database";
    for (int id = 1; id <= 4; id++) ASSERT_OK(store(id));
    for (int i = 0; i < 6; i++) EXPECT_OK(find(9));
    Hit hit;
    for (int i = 0; i < 6; i++) EXPECT_OK(cache_find_local(&cache, &pool, digest_of_id(2), &hit));
    ASSERT_OK(remove([](Digest key) {
        return digest_equal(key, digest_of_id(3)) || digest_equal(key, digest_of_id(4));
    }));
    edit_row(row_of(ROW_RECORD, digest_of_id(1)), [](std::string &value) { value[9] ^= 1; });
    for (int i = 0; i < 7; i++) EXPECT_EQ(find(1), STATUS_CORRUPT);

    EXPECT_EQ(counter(OUTCOME_SHARED_HIT), 1U);
    EXPECT_EQ(counter(OUTCOME_EVICTED), 2U);
    EXPECT_EQ(counter(OUTCOME_STORED), 4U);
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT), 5U);
    EXPECT_EQ(counter(OUTCOME_COMPILE_HIT), 6U);
    EXPECT_EQ(counter(OUTCOME_REFUSED), 7U);
    EXPECT_EQ(counter(OUTCOME_MISS), 3U + 7U) << "a lookup that ends in a refusal found nothing";
}

TEST_F(Local, FoldsALongJournalWithNoWriter) {
    ASSERT_OK(store(1));
    for (int i = 0; i < 20000; i++) local_note(&cache.local, OUTCOME_LOCAL_HIT, digest_of_id(1));
    EXPECT_LT(read_file(path("cache/uses")).size(), 300000U);
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT), 20000U);
}

TEST_F(Local, EvictsTheLeastRecentlyUsedButNoPin) {
    const auto parts = [](int id) { return Parts{"plan", noise(id, 100000)}; };
    cache.local_limit = 1 << 20;
    ASSERT_OK(store(0, parts(0)));
    const Digest pinned = digest_of_id(0);
    int64_t never = 0;
    ASSERT_OK(collect_pin(&cache, &pool, nullptr, {"program", &pinned, 1}, &never));
    int shrunk = 0;
    for (int id = 1; id <= 30; id++) {
        const uint64_t before = size();
        ASSERT_OK(store(id, parts(id)));
        ASSERT_OK(find(1, parts(1)));
        EXPECT_LE(size(), cache.local_limit);
        shrunk += size() < before;
    }
    EXPECT_GE(shrunk, 3);
    EXPECT_OK(find(0, parts(0)));
    int first_kept = 2;
    while (first_kept < 30 && find(first_kept, parts(first_kept)) == STATUS_MISS) first_kept++;
    for (int id = first_kept; id <= 30; id++) EXPECT_OK(find(id, parts(id)));
    EXPECT_LE(first_kept, 27);
    EXPECT_EQ(counter(OUTCOME_EVICTED), first_kept - 2U);
    EXPECT_TRUE(log.empty());
}

TEST_F(Local, KeepsTheNewestEntryEvenAboveTheLimit) {
    cache.local_limit = 100000;
    const Parts large = {"plan", noise(1, 300000)};
    ASSERT_OK(store(1));
    ASSERT_OK(store(2, large));
    EXPECT_OK(find(2, large));
    EXPECT_EQ(find(1), STATUS_MISS);
    ASSERT_OK(store(3));
    EXPECT_OK(find(3));
    EXPECT_LE(size(), cache.local_limit);
}

// Rows that share pages leave those pages partly empty when they go.
TEST_F(Local, HoldsTheLimitWithSmallEntries) {
    cache.local_limit = 300000;
    for (int id = 0; id < 500; id++) {
        ASSERT_OK(store(id, {noise(id, 50), noise(~id, 20 + id * 37 % 1500)}));
        ASSERT_LE(size(), cache.local_limit) << id;
    }
    EXPECT_GT(row_count(ROW_RECORD), 40U);
}

TEST_F(Local, SparesAnEntryThatIsUsedAfterItWasListed) {
    ASSERT_OK(store(1));
    ASSERT_OK(store(2));
    ASSERT_OK(remove([&](Digest) { return find(1) == STATUS_OK; }));
    EXPECT_OK(find(1));
    EXPECT_EQ(find(2), STATUS_MISS);
}

TEST_F(Local, AnEntryDatedInTheFutureIsTheFirstToGoAndStillGrowsOld) {
    const auto misdate = [&](int id) {
        const auto microseconds = static_cast<uint64_t>((clock_wall() + 1e8) * 1e6);
        edit_row(row_of(ROW_USED, digest_of_id(id)), [&](std::string &value) {
            value.assign(reinterpret_cast<const char *>(&microseconds), sizeof microseconds);
        });
    };
    const auto collect = [&](Limits limits) {
        Collection collection;
        EXPECT_OK(collect_plan(&cache, &pool, nullptr, limits, nullptr, &collection));
        EXPECT_OK(collect_remove(&cache, &pool, false, &collection));
        return collection.listing;
    };
    const auto parts = [](int id) { return Parts{"plan", noise(id, 100000)}; };
    for (int id = 1; id <= 4; id++) ASSERT_OK(store(id, parts(id)));
    misdate(2);
    misdate(3);
    ASSERT_OK(find(3, parts(3)));
    collect({350000, INFINITY});
    EXPECT_EQ(find(2, parts(2)), STATUS_MISS);
    EXPECT_EQ(row_count(ROW_RECORD), 3U) << "a use corrects the date";

    misdate(1);
    collect({UINT64_MAX, 3600});
    const Listing listing = collect({UINT64_MAX, 3600});
    ASSERT_EQ(listing.count, 3U);
    for (size_t i = 0; i < listing.count; i++) EXPECT_LE(listing.items[i].time, clock_wall());

    misdate(4);
    collect({UINT64_MAX, 0});
    EXPECT_EQ(row_count(ROW_RECORD), 0U);
}

TEST_F(Local, RewritesMoreThanOneBatchOfRows) {
    const auto parts = [](int id) { return Parts{"plan", noise(id, 23 << 20)}; };
    for (int id = 0; id < 4; id++) ASSERT_OK(store(id, parts(id)));
    ASSERT_OK(compact());
    EXPECT_OK(verify());
    for (int id = 0; id < 4; id++) EXPECT_OK(find(id, parts(id)));
}

TEST_F(Local, LosesNothingAmongManyProcessesAndThreads) {
    const int processes = 6, threads = 4, each = 10, total = processes * threads * each;
    ASSERT_OK(store(total));
    const auto work = [&](int worker) {
        Random random{static_cast<uint64_t>(worker)};
        for (int id = worker * each; id < (worker + 1) * each; id++) {
            TRY(store(id));
            TRY(find(id));
            for (int i = 0; i < 5; i++) {
                const Status status = find(static_cast<int>(random.below(total)));
                if (status != STATUS_MISS) TRY(status);
            }
            if (id % 10 == 0) TRY(compact());
        }
        return STATUS_OK;
    };
    std::vector<pid_t> children(processes);
    for (int p = 0; p < processes; p++)
        children[p] = spawn([&] {
            std::atomic<int> failed = 0;
            std::vector<std::thread> running(threads);
            for (int t = 0; t < threads; t++)
                running[t] = std::thread([&, t] { failed |= work(p * threads + t); });
            for (std::thread &thread : running) thread.join();
            return log.empty() ? failed.load() : 100;
        });
    for (const pid_t child : children) EXPECT_EQ(finish(child), 0);
    EXPECT_EQ(counter(OUTCOME_STORED), total + 1U);
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT) + counter(OUTCOME_MISS), 6U * total);
    for (int id = 0; id <= total; id++) EXPECT_OK(find(id));
    EXPECT_OK(verify());
}

TEST_F(Local, WorksOnBothSidesOfAFork) {
    ASSERT_OK(store(1));
    ASSERT_OK(find(1));
    const pid_t child = spawn([&] { return find(1) | store(2) | find(2); });
    EXPECT_OK(store(3));
    EXPECT_EQ(finish(child), 0);
    for (int id = 1; id <= 3; id++) EXPECT_OK(find(id));
}

// As when a data loader starts its workers while another thread loads a bundle.
TEST_F(Local, LeavesNoLockWithAChildForkedInATransaction) {
    ASSERT_OK(store(1));
    cache.timeout = 5;
    const Database database = cache_local(&cache);
    pid_t child = 0;
    ASSERT_OK(database_write(
        &database,
        [](MDB_txn *, void *context) {
            *static_cast<pid_t *>(context) = spawn(pause);
            return STATUS_OK;
        },
        &child));
    EXPECT_OK(store(2));
    kill(child, SIGKILL);
    EXPECT_EQ(finish(child), -SIGKILL);
}
