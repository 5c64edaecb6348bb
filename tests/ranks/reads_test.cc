// Bundles with read lists between ranks, on the fake NCCL.
#include <filesystem>
#include <map>
#include <utility>

#include "tests/ranks/fake_fixture.h"

// A list is letters, and the reader gives each the number that `numbers` has for it.
class RankReads : public FakeRanksTest {
protected:
    static int read(const char *list, megaaot_request *candidate, void *user) {
        auto *self = static_cast<RankReads *>(user);
        self->calls++;
        for (const char *letter = list; *letter; letter++) {
            char name[] = "read:?";
            name[5] = *letter;
            if (self->numbers.count(*letter))
                megaaot_request_int(candidate, name, self->numbers[*letter]);
        }
        return self->result;
    }

    Entry store_with(const char *list, int64_t batch = 8, const char *signing_key = nullptr) {
        std::string values;
        for (const char *letter = list; *letter; letter++)
            values +=
                std::string("read:") + *letter + " " + std::to_string(numbers[*letter]) + "\n";
        const auto hex = [this](const std::string &text) {
            return value_string(pool_string(&pool, digest_hex(digest_of(bytes_of(text))).text));
        };
        Recipe recipe = {batch};
        recipe.more_fields = {{FIELD_CONFIG, READS_LIST_FIELD, hex(list)},
                              {FIELD_CONFIG, READS_VALUES_FIELD, hex(values)}};
        recipe.edit = [&](Plan &plan) {
            plan.notes =
                in_pool<Note>({{READS_LIST_NOTE, list}, {READS_VALUES_NOTE, values.c_str()}});
            plan.note_count = 2;
        };
        return store(recipe, signing_key);
    }

    void ask_with_reader(int64_t batch = 8) {
        ask({batch});
        megaaot_request_reader(request, read, this);
        calls = 0;
    }

    std::map<char, int> numbers = {{'a', 1}, {'b', 1}, {'c', 1}};
    int calls = 0, result = 0;
};

TEST_F(RankReads, ARankWithNothingGetsTheListWithTheBundleAndKeepsBoth) {
    run(3, [this] {
        join();
        if (rank == 1) store_with("ab");
        ask_with_reader();
        ASSERT_OK(load());
        EXPECT_STREQ(megaaot_bundle_note(bundle, "reads"), "ab");
        EXPECT_EQ(calls, 1);
        expect_sum();
        ASSERT_OK(load());
        EXPECT_EQ(events, (std::vector<std::string>{"aot_cache_hit", "after_load"}));
    });
}

TEST_F(RankReads, AListThatARankHasEvaluatedIsNotEvaluatedAgainWhenItIsSent) {
    run(2, [this] {
        join();
        numbers['a'] = 1 + rank;
        store_with("a");
        numbers['a'] = 1;
        ask_with_reader();
        ASSERT_OK(load());
        EXPECT_EQ(calls, 1);
    });
}

TEST_F(RankReads, RanksWithDifferentListsForOneShapeAllRunTheLowestRanks) {
    run(2, [this] {
        join();
        store_with(rank ? "ab" : "a");
        ask_with_reader();
        ASSERT_OK(load());
        EXPECT_STREQ(megaaot_bundle_note(bundle, "reads"), "a");
    });
}

TEST_F(RankReads, ARankWhoseValuesDifferIsNamedWhetherOrNotItHoldsABundle) {
    run(3, [this] {
        join();
        if (rank == 2) numbers['b'] = 2;
        for (const int holder : {0, 2}) {
            if (rank == holder) store_with("ab");
            ask_with_reader();
            EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                           "rank 2 of 'world' has `config read:b 2` where rank 0 has `config "
                           "read:b 1`; all ranks must load one program");
        }
        if (rank == 2) numbers.erase('b');
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "where rank 0 has `config read:b 1`");
    });
}

TEST_F(RankReads, RanksMayDifferInDimsAndListsButNotInAValueThatBothRead) {
    run(3, [this] {
        join();
        const char *lists[] = {"a", "ab", "bc"};
        store_with(lists[rank], 8 + rank);
        ask_with_reader(8 + rank);
        ASSERT_OK(load());
        expect_sum();
        if (rank == 2) numbers['b'] = 2;
        store_with(lists[rank], 8 + rank);
        EXPECT_FAILURE(
            load(), MEGAAOT_INVALID,
            "rank 2 of 'world' has `config read:b 2` where rank 1 has `config read:b 1`");
    });
}

TEST_F(RankReads, AfterAMissOneRankForEachShapeRecords) {
    run(3, [this] {
        join();
        const int64_t batch = rank == 2 ? 16 : 8;
        if (rank == 0) store_with("a");
        numbers['a'] = 2;
        ask_with_reader(batch);
        EXPECT_FAILURE(load(), MEGAAOT_MISS,
                       rank ? "there is no bundle" : "read:a (wanted 2, found 1)");
        EXPECT_EQ(megaaot_should_record(world), rank != 1);
        if (megaaot_should_record(world)) store_with("a", batch);
        ASSERT_OK(load());
        expect_sum();
    });
}

TEST_F(RankReads, AReaderThatGivesUpFailsEveryRank) {
    run(2, [this] {
        join();
        result = rank;
        for (const int holder : {0, 1}) {
            if (rank == holder) store_with("a");
            ask_with_reader();
            EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                           "rank 1 of 'world': the reader of 'sum' gave up");
        }
    });
}

TEST_F(RankReads, ABundleWithNoListIsNotTakenByARankWithAReader) {
    run(2, [this] {
        join();
        if (rank == 0) store({});
        ask({});
        if (rank == 1) ask_with_reader();
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "give every rank's request a reader, or none");
    });
}

TEST_F(RankReads, AListThatNoTrustedKeySignedNeverReachesTheReader) {
    PublicKey key;
    ASSERT_OK(signer_create(&pool, path("key").c_str(), &key));
    run(2, [&] {
        join();
        if (rank == 0) store_with("a");
        ask_with_reader();
        if (rank == 1) megaaot_request_option(request, "trusted_keys", path("key.pub").c_str());
        EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "it is not signed");
        EXPECT_EQ(calls, rank == 0);
        if (rank == 0) store_with("a", 8, path("key").c_str());
        EXPECT_OK(load());
    });
}

TEST_F(RankReads, EachAllocationFailsInTurnOnARankThatReceivesAndCompares) {
    run(3, [this] {
        join();
        const int64_t batch = rank ? 16 : 8;
        if (rank < 2) store_with(rank ? "ab" : "a", batch);
        ask_with_reader(batch);
        ASSERT_OK(load());
        long number = 0;
        for (bool is_over = false; !is_over && !HasFailure();) {
            megaaot_unload(std::exchange(bundle, nullptr));
            if (rank == 2) std::filesystem::remove_all(path("cache2"));
            const long live = allocations_live();
            fail_allocation(rank == 2 ? ++number : 0);
            const int status = load();
            const bool failed = allocation_has_failed();
            fail_allocation(0);
            if (status) {
                EXPECT_TRUE(fails_with(status, MEGAAOT_ENVIRONMENT, "memory")) << number;
                EXPECT_EQ(allocations_live(), live) << number;
            }
            is_over = megaaot_meet(world, rank == 2 && !failed ? "over" : nullptr, 0);
            ASSERT_OK(megaaot_communicator_check(world));
        }
        EXPECT_GT(rank == 2 ? number : 100, 50);
    });
}
