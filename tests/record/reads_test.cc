// Recordings with a read list: the two lookups, the misses, and the local index.
#include <unistd.h>

#include <map>
#include <sstream>
#include <utility>

#include "tests/record/recorder_fixture.h"

extern "C" {
#include "loader/load.h"
}

using Lists = std::vector<std::string>;

// A list is names with spaces between them, and the reader looks them up in `world`.
class ReadLists : public Recorder {
protected:
    void SetUp() override {
        ASSERT_NO_FATAL_FAILURE(Recorder::SetUp());
        before_begin = [this] {
            megaaot_request_dim(request, "batch", batch);
            megaaot_request_reader(request, read, this);
        };
    }

    static int read(const char *list, megaaot_request *candidate, void *user) {
        auto *self = static_cast<ReadLists *>(user);
        self->asked.emplace_back(list);
        std::istringstream names(list);
        for (std::string name; names >> name;)
            if (self->world.count(name))
                megaaot_request_string(candidate, (self->prefix + name).c_str(),
                                       self->world[name].c_str());
        return self->result;
    }

    // Returns the key.
    std::string record(const std::string &list) {
        EXPECT_OK(begin());
        EXPECT_OK(megaaot_record_reads(recording, list.c_str()));
        EXPECT_OK(finish());
        return loaded_key();
    }

    std::string loaded_key() {
        asked.clear();
        EXPECT_OK(load());
        return bundle ? megaaot_bundle_key(bundle) : "";
    }

    std::string miss() {
        asked.clear();
        EXPECT_EQ(load(), MEGAAOT_MISS) << megaaot_last_error();
        return megaaot_last_error();
    }

    Database database() {
        Cache cache;
        const Settings settings = {};
        EXPECT_OK(cache_open(&pool, &settings, in_pool<Events>({{}}), &cache));
        return cache_local(&cache);
    }

    Digest coarse_key() {
        Digest coarse;
        EXPECT_OK(key_coarse(&pool, &request->identity, &coarse));
        return coarse;
    }

    void set_index(const std::string &value) {
        const Database local = database();
        std::pair row(row_of(ROW_INDEX, coarse_key()), bytes_of(value));
        const auto put = [](MDB_txn *txn, void *context) {
            const auto *given = static_cast<decltype(row) *>(context);
            return row_put(txn, given->first, given->second);
        };
        ASSERT_OK(database_write(&local, put, &row));
    }

    static std::string item(const std::string &list, const std::string &key) {
        Digest both[2] = {digest_of(bytes_of(list))};
        EXPECT_TRUE(digest_parse(key.c_str(), &both[1]));
        return {reinterpret_cast<char *>(both), sizeof both};
    }

    std::map<std::string, std::string> world = {{"a", "1"}, {"b", "1"}};
    Lists asked;
    std::string prefix = "read:";
    int result = 0;
    int64_t batch = 4;
};

#define EXPECT_HAS(text, part) EXPECT_NE((text).find(part), std::string::npos) << (text)
#define EXPECT_LACKS(text, part) EXPECT_EQ((text).find(part), std::string::npos) << (text)

TEST_F(ReadLists, OnlyWhatTheListNamesIsInTheKey) {
    const std::string key = record("a");
    EXPECT_STREQ(megaaot_bundle_note(bundle, "reads"), "a");
    world["b"] = "2";
    EXPECT_EQ(loaded_key(), key);
    EXPECT_EQ(asked, Lists{"a"});
    ASSERT_OK(begin());
    EXPECT_EQ(recording, nullptr) << "it is there already";
    world["a"] = "2";
    EXPECT_HAS(miss(), R"(nearest stored one differs in read:a (wanted "2", found "1"). Record)");
    megaaot_request_reader(request, nullptr, nullptr);
    world["a"] = "1";
    miss();
}

TEST_F(ReadLists, TheValuesAreThoseAfterTheWarmUp) {
    record("a");
    world["a"] = "2";
    ASSERT_OK(begin());
    world["a"] = "3";
    ASSERT_OK(megaaot_record_reads(recording, "a"));
    ASSERT_OK(finish());
    EXPECT_OK(load());
    world["a"] = "2";
    miss();
}

TEST_F(ReadLists, EachListIsEvaluatedOnceAndTheLastUsedFirst) {
    std::map<std::string, std::string> keys;
    for (const char *value : {"1", "2", "3"}) {
        world["a"] = value;
        keys[value] = record("a");
    }
    world["a"] = "4";
    keys["4"] = record("a b");
    EXPECT_EQ(asked, Lists{"a b"});
    world["a"] = "2";
    EXPECT_EQ(loaded_key(), keys["2"]);
    EXPECT_EQ(asked, (Lists{"a b", "a"}));
    world["a"] = "1";
    EXPECT_EQ(loaded_key(), keys["1"]);
    EXPECT_EQ(asked, Lists{"a"});
    world["a"] = "5";
    miss();
    EXPECT_EQ(asked, (Lists{"a", "a b"}));
}

TEST_F(ReadLists, ALoadCountsAsOneLookup) {
    record("a");
    world["a"] = "2";
    record("a");
    const Database local = database();
    uint64_t before[OUTCOME_COUNT], after[OUTCOME_COUNT];
    ASSERT_OK(local_counters(&local, &pool, before));
    world["a"] = "1";
    loaded_key();
    world["a"] = "3";
    miss();
    ASSERT_OK(local_counters(&local, &pool, after));
    EXPECT_EQ(after[OUTCOME_LOCAL_HIT], before[OUTCOME_LOCAL_HIT] + 1);
    EXPECT_EQ(after[OUTCOME_MISS], before[OUTCOME_MISS] + 1);
}

TEST_F(ReadLists, AMissGoesByTheNearestBundleOfAnyList) {
    world = {{"a", "1"}, {"b", "1"}, {"c", "1"}};
    record("a b c");
    world = {{"a", "2"}, {"b", "2"}, {"c", "2"}};
    record("a b c");
    world = {{"a", "3"}, {"b", "3"}};
    record("a b");
    world = {{"a", "1"}, {"b", "1"}, {"c", "9"}};
    EXPECT_HAS(miss(), R"(differs in read:c (wanted "9", found "1"). Record)");
}

TEST_F(ReadLists, AReplacedFunctionIsNamedAmongThousandsOfValuesThatWentWithIt) {
    std::string list = "rotary";
    const std::string same(400, 'x');
    world = {{"rotary", same + "old"}};
    for (int i = 0; i < 3000; i++) {
        list += " global" + std::to_string(i);
        world["global" + std::to_string(i)] = same;
    }
    record(list);
    ASSERT_OK(megaaot_write_lock(bundle, path("lock").c_str()));
    EXPECT_LT(read_file(path("lock")).size(), 2000U);
    world = {{"rotary", same + "new"}};
    const std::string message = miss();
    EXPECT_HAS(message, "differs in read:rotary (wanted ...xxx");
    EXPECT_HAS(message, R"(xnew", found ...xxx)");
    EXPECT_HAS(message, ", and 2997 more that only one of them has. Record it");
    for (int i = 0; i < 3000; i++) world["global" + std::to_string(i)] = "changed";
    const std::string longest = miss();
    EXPECT_HAS(longest, " more. Record it with");
}

TEST_F(ReadLists, WithNoListAMissNamesTheCoarseValues) {
    record("a");
    megaaot_request_dim(request, "batch", 8);
    for (const char *name : {"A", "B", "C", "D", "E"}) megaaot_request_int(request, name, 1);
    const std::string message = miss();
    EXPECT_HAS(message, "differs in batch (wanted 8, found 4), A (wanted 1, found none)");
    EXPECT_HAS(message, ", and 2 more that only one of them has. Record");
    EXPECT_LACKS(message, "read");
    EXPECT_EQ(asked, Lists{});
}

TEST_F(ReadLists, ALockFileLoadsThemByTheirDimsWithNoReader) {
    const std::string lock = path("lock");
    std::map<int64_t, std::string> keys;
    for (batch = 1; batch <= 2; batch++) {
        keys[batch] = record(batch == 1 ? "a" : "a b");
        ASSERT_OK(megaaot_write_lock(bundle, lock.c_str()));
    }
    batch = 2;
    world["a"] = "2";
    record("a b");
    ASSERT_OK(megaaot_write_lock(bundle, lock.c_str()));
    megaaot_request_free(request);
    megaaot_request_from_lock(lock.c_str(), &request);
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "several values of 'batch'");
    megaaot_request_dim(request, "batch", 1);
    EXPECT_EQ(loaded_key(), keys[1]);
    EXPECT_EQ(asked, Lists{});
    megaaot_request_dim(request, "batch", 2);
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "Their steps read different values");
    megaaot_request_dim(request, "batch", 3);
    EXPECT_HAS(miss(), "differs in batch (wanted 3, found 2). Record");
    EXPECT_FAILURE(megaaot_request_reader(request, read, this), MEGAAOT_INVALID, "takes no reader");
}

TEST_F(ReadLists, AReaderThatFailsEndsTheLoadOrTheRecording) {
    record("a");
    result = 7;
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "the reader of 'recorded' gave up with 7");
    EXPECT_FAILURE(begin(), MEGAAOT_INVALID, "gave up with 7");
    batch = 8;
    ASSERT_OK(begin());
    EXPECT_FAILURE(megaaot_record_reads(recording, "a"), MEGAAOT_INVALID, "gave up with 7");
    expect_refused("gave up with 7");
    result = 0;
    prefix = "";
    megaaot_request_dim(request, "batch", 4);
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "it set the config 'a', and may set only");
    megaaot_request_string(request, READS_LIST_FIELD, "mine");
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "comes from the request's reader");
}

TEST_F(ReadLists, ARecordingTakesExactlyOneListAndOnlyWithAReader) {
    ASSERT_OK(begin());
    expect_refused("call megaaot_record_reads before megaaot_record_graph");
    ASSERT_OK(begin());
    ASSERT_OK(megaaot_record_reads(recording, "a"));
    megaaot_record_reads(recording, "b");
    expect_refused("takes one read list");
    ASSERT_OK(begin());
    megaaot_record_note(recording, "reads", "b");
    expect_refused("is written by megaaot_record_reads");
    before_begin = nullptr;
    ASSERT_OK(begin());
    megaaot_record_reads(recording, "a");
    expect_refused("only if its request has a reader");
}

TEST_F(ReadLists, ADamagedIndexCausesOnlyAMissAndARepairOrARecordingMendsIt) {
    batch = 8;
    const std::string other = record("b");
    batch = 4;
    const std::string key = record("a"), absent(32, '0');
    for (const std::string &value :
         {std::string(), std::string(100, 'x'), item("a", absent), item("b", other)}) {
        set_index(value);
        EXPECT_HAS(miss(), "`megaaot cache verify --repair` mends");
        EXPECT_EQ(asked, Lists{});
    }
    set_index(item("a", absent) + item("wrong", key) + "x");
    EXPECT_EQ(loaded_key(), key);
    set_index("");
    const auto repair = [] {
        return execl("tools/command/megaaot", "megaaot", "cache", "verify", "--repair", nullptr);
    };
    EXPECT_EQ(in_child(repair), 0);
    EXPECT_EQ(loaded_key(), key);
    set_index("xyz");
    EXPECT_EQ(record("a"), key);
}

TEST_F(ReadLists, AListThatIsNotTheKeysNeverReachesTheReader) {
    record("a");
    Pool *held = &bundle->pool;
    Plan plan = bundle->found.bundle.plan;
    plan.notes = in_pool<Note>({{READS_LIST_NOTE, "b"}, plan.notes[1]});
    Bytes *parts;
    size_t count;
    Entry entry;
    const Database local = database();
    ASSERT_OK(bundle_parts(held, &plan, &parts, &count));
    ASSERT_OK(entry_pack(held, bundle->found.bundle.key, parts, count, &entry));
    const Trust anyone = {};
    ASSERT_OK(local_put(&local, &anyone, &entry, 1));
    asked.clear();
    EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "its read list or its values are not the ones");
    EXPECT_EQ(asked, Lists{});
}

TEST_F(ReadLists, APrefetchDoesNotCallTheReader) {
    const std::string key = record("a");
    asked.clear();
    EXPECT_OK(megaaot_prefetch(request, nullptr));
    EXPECT_EQ(request->prefetches, nullptr);
    EXPECT_EQ(asked, Lists{});
    EXPECT_EQ(loaded_key(), key);
}

TEST_F(ReadLists, EachAllocationFailsInTurn) {
    setenv("MEGAAOT_SHARED", path("shared").c_str(), 1);
    std::map<std::string, std::string> keys;
    for (const char *value : {"1", "2", "3"}) {
        world["a"] = value;
        keys[value] = record(keys.size() < 2 ? "a" : "a b");
    }
    const auto read_a = [](const char *list, megaaot_request *candidate, void *user) {
        megaaot_request_string(candidate, "read:a", static_cast<char *>(user));
        if (list[1]) megaaot_request_string(candidate, "read:b", "1");
        return 0;
    };
    for (char value[] = "1"; value[0] <= '4'; value[0] += 3) {
        megaaot_request_reader(request, read_a, value);
        const int usual = keys.count(value) ? MEGAAOT_OK : MEGAAOT_MISS;
        long number = 0;
        for (bool failed = true; failed && !HasFailure();) {
            megaaot_unload(std::exchange(bundle, nullptr));
            std::filesystem::remove_all(path("cache"));
            const long live = allocations_live();
            fail_allocation(++number);
            const int status = load();
            failed = allocation_has_failed();
            fail_allocation(0);
            EXPECT_TRUE(status == usual || (failed && strstr(megaaot_last_error(), "memory")))
                << number << ": " << megaaot_last_error();
            EXPECT_TRUE(status || keys[value] == megaaot_bundle_key(bundle));
            megaaot_unload(std::exchange(bundle, nullptr));
            EXPECT_EQ(allocations_live(), live) << number;
        }
        EXPECT_GT(number, 100);
    }
    unsetenv("MEGAAOT_SHARED");
}
