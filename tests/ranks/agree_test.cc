// Communicators, and what ranks agree on, on the fake NCCL.
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "tests/ranks/fake_fixture.h"

class Agreement : public FakeRanksTest {
protected:
    Recipe with_note(const char *name, const char *text, int64_t batch = 8) {
        Recipe recipe = {batch};
        recipe.edit = [=](Plan &plan) {
            plan.notes = in_pool<Note>({{name, text}});
            plan.note_count = 1;
        };
        return recipe;
    }

    static Recipe for_size(int64_t ranks, double rate = 0.5) {
        return {8, rate, 4, WORLD, {{FIELD_DIM, "world_size", value_int(ranks)}}};
    }

    void ask_lock(const std::vector<Recipe> &recipes) {
        std::vector<LockedBundle> locked;
        for (const Recipe &recipe : recipes) {
            const Entry entry = store(recipe);
            locked.push_back({entry.identity, entry.key.digest, true, entry.content});
        }
        const std::string file = path("lock" + std::to_string(rank));
        const Lock lock = {file.c_str(),  "sum", locked[0].identity.revision,
                           nullptr,       0,     locked.data(),
                           locked.size(), {}};
        ASSERT_OK(lock_write(&lock));
        megaaot_request_free(request);
        megaaot_request_from_lock(file.c_str(), &request);
        megaaot_request_communicator(request, WORLD, world);
    }
};

TEST_F(Agreement, TheLaunchersVariablesGiveThePlace) {
    run(1, [] {
        const auto place = [] {
            int of[3] = {};
            EXPECT_OK(megaaot_launcher(&of[0], &of[1], &of[2]));
            return std::vector<int>(of, of + 3);
        };
        unsetenv("RANK");
        EXPECT_EQ(place(), (std::vector{0, 1, 0}));
        setenv("SLURM_PROCID", "9", 1);
        setenv("SLURM_NTASKS", "16", 1);
        setenv("SLURM_LOCALID", "1", 1);
        EXPECT_EQ(place(), (std::vector{9, 16, 1}));
        setenv("PMI_RANK", "9", 1);
        setenv("PMI_SIZE", "16", 1);
        EXPECT_EQ(place(), (std::vector{9, 16, 1}));
        setenv("RANK", "70", 1);
        setenv("WORLD_SIZE", "128", 1);
        setenv("LOCAL_RANK", "6", 1);
        EXPECT_EQ(place(), (std::vector{70, 128, 6}));
        unsetenv("WORLD_SIZE");
        EXPECT_FAILURE(megaaot_launcher(nullptr, nullptr, nullptr), MEGAAOT_INVALID,
                       "RANK is 70 and WORLD_SIZE is not set");
    });
}

TEST_F(Agreement, BadArgumentsAreRefused) {
    run(1, [this] {
        const megaaot_id id = {};
        const std::string taken = write("taken", "something");
        EXPECT_FAILURE(megaaot_communicator_from_id(&id, 2, 2, 0, &world), MEGAAOT_INVALID,
                       "there is no rank 2 of 2");
        EXPECT_FAILURE(megaaot_communicator_from_id(nullptr, 0, 2, 0, &world), MEGAAOT_INVALID,
                       "need an id");
        EXPECT_FAILURE(megaaot_communicator_from_id(&id, 0, 1, -1, &world), MEGAAOT_INVALID,
                       "a timeout can't be -1");
        EXPECT_FAILURE(megaaot_communicator_from_file(taken.c_str(), 0, 2, 0, &world),
                       MEGAAOT_INVALID, "is there already");
        EXPECT_FAILURE(megaaot_communicator_from_file(taken.c_str(), 1, 2, 0, &world),
                       MEGAAOT_INVALID, "something other than an id");
        EXPECT_EQ(read_file(taken), "something");
        EXPECT_FAILURE(megaaot_communicator_from_file(path("id").c_str(), 1, 2, 0.05, &world),
                       MEGAAOT_ENVIRONMENT, "rank 0 has not written");
        setenv("MEGAAOT_RANK_TIMEOUT", "soon", 1);
        EXPECT_FAILURE(megaaot_communicator_from_id(&id, 0, 1, 0, &world), MEGAAOT_INVALID,
                       "MEGAAOT_RANK_TIMEOUT: 'soon'");
        join();
        ask({});
        megaaot_request_communicator(request, "two words", world);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "can't name a communicator");
    });
}

TEST_F(Agreement, OneRankNeedsItsCommunicatorAndNoNccl) {
    run(1, [this] {
        store({});
        ask({});
        EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                       "collectives on 'world', and was given no communicator");
        join();
        ask({16});
        EXPECT_EQ(load(), MEGAAOT_MISS);
        EXPECT_TRUE(megaaot_should_record(world));
        ask({});
        ASSERT_OK(load());
        expect_sum();
        EXPECT_FAILURE(megaaot_meet(world, "bad news", 0), MEGAAOT_ENVIRONMENT, "bad news");
        EXPECT_EQ(nccl.calls, 0);
    });
}

TEST_F(Agreement, AViewIntoABucketCannotBeBound) {
    run(1, [this] {
        CUdeviceptr own;
        ASSERT_EQ(cuMemAlloc(&own, 16), 0);
        join();
        store({});
        ask({});
        megaaot_request_bind(request, "bucket", reinterpret_cast<void *>(own), 16);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "cannot bind 'bucket': it is a view");
        ask({});
        megaaot_request_bind(request, "x", reinterpret_cast<void *>(own), 16);
        EXPECT_OK(load());
        cuMemFree(own);
    });
}

TEST_F(Agreement, TheSizeDimComesFromTheCommunicator) {
    run(2, [this] {
        join();
        ask_lock({for_size(4), for_size(2)});
        ASSERT_OK(load());
        EXPECT_STREQ(megaaot_bundle_key(bundle), digest_hex(store(for_size(2)).key.digest).text);
        megaaot_request_dim(request, "world_size", 4);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                       "world_size is 4, and the communicator 'world' has 2");
        ask_lock({for_size(8, 0.25)});
        EXPECT_FAILURE(load(), MEGAAOT_MISS, "with world_size=2 ");
    });
}

TEST_F(Agreement, ACollectiveMustFitTheCommunicator) {
    run(2, [this] {
        const auto load_broadcast = [this](uint32_t root, uint32_t ranks) {
            Recipe recipe = {root};
            recipe.edit = [&](Plan &plan) {
                const Address x = {ADDRESS_TENSOR, 0, 0};
                plan.graphs[1].nodes[1] =
                    node_of({COLLECTIVE_BROADCAST, WORLD, x, x, 4, TYPE_F32, 0, root, ranks});
            };
            store(recipe);
            ask(recipe);
            return load();
        };
        join();
        EXPECT_FAILURE(load_broadcast(0, 4), MEGAAOT_INVALID,
                       "for 4 ranks in 'world', and there are 2");
        EXPECT_FAILURE(load_broadcast(2, 0), MEGAAOT_INVALID,
                       "from rank 2, and 'world' has only 2");
    });
}

TEST_F(Agreement, OneRanksFailureIsEveryRanks) {
    run(3, [this] {
        join();
        store({});
        ask({});
        if (rank == 2) {
            megaaot_request_free(request);
            megaaot_request_from_lock("absent.lock", &request);
            megaaot_request_communicator(request, nullptr, world);
        }
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "rank 2 of 'world': cannot ");
        ask({});
        if (rank == 1) fake.total_memory = 8;
        EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT,
                       "rank 1 of 'world': cannot load 'sum': it needs");
        EXPECT_FALSE(megaaot_last_error_is_from_cache());
        fake.total_memory = 1 << 30;
        EXPECT_FAILURE(megaaot_meet(world, rank == 1 ? "could not record" : nullptr, 0),
                       MEGAAOT_ENVIRONMENT, "rank 1: could not record");
        EXPECT_FAILURE(rank == 0 ? megaaot_meet(world, nullptr, 0) : load(), MEGAAOT_INVALID,
                       "is waiting to meet the others, and rank 1 is starting a load");
        ASSERT_OK(load());
        expect_sum();
    });
}

TEST_F(Agreement, EachShapeComesFromWhoeverHoldsItOrHasOneRecorder) {
    run(4, [this] {
        const Recipe recipe = {rank % 2 ? 16 : 8};
        join();
        if (rank == 2) store(recipe);
        ask(recipe);
        EXPECT_FAILURE(load(), MEGAAOT_MISS, "batch=16");
        EXPECT_TRUE(megaaot_last_error_is_from_cache());
        EXPECT_EQ(megaaot_should_record(world), rank == 1);
        if (rank == 1) store(recipe);
        ASSERT_OK(load());
        EXPECT_FALSE(megaaot_should_record(world));
        expect_sum();
    });
}

TEST_F(Agreement, TwoRecordingsOfOneKeyBecomeOne) {
    run(2, [this] {
        join();
        store(with_note("by", rank ? "second" : "first"));
        ask({});
        ASSERT_OK(load());
        EXPECT_STREQ(megaaot_bundle_note(bundle, "by"), "first");
    });
}

TEST_F(Agreement, CollectivesOfOneSizeMustHoldTheSameThings) {
    run(2, [this] {
        join();
        store(with_note(COLLECTIVES_NOTE, rank ? "b, a\n" : "a, b\n", rank));
        ask({rank});
        EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                       "rank 1 of 'world' has `b, a` where rank 0 has `a, b`");
    });
}

TEST_F(Agreement, AManifestsCollectivesMustBeOnTheSameTensors) {
    run(2, [this] {
        join();
        Recipe recipe = {rank};
        recipe.edit = [this](Plan &plan) { plan.tensors[0].name = rank ? "db" : "dw"; };
        store(recipe);
        ask(recipe);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                       " db@0 db@0` where rank 0 has `collective 0 of step");
    });
}

TEST_F(Agreement, WhatIsSentMustBeSignedAsAHitMust) {
    PublicKey signer;
    const std::string key = path("key");
    ASSERT_OK(signer_create(&pool, key.c_str(), &signer));
    run(2, [&] {
        join();
        for (const int64_t batch : {8, 16}) {
            if (rank == 0) store({batch}, batch == 16 ? key.c_str() : nullptr);
            ask({batch});
            if (rank == 1) megaaot_request_option(request, "trusted_keys", (key + ".pub").c_str());
            if (batch == 16)
                EXPECT_OK(load());
            else
                EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "in what rank 0 sent is refused");
        }
    });
}

TEST_F(Agreement, WhatIsSentMustBeWhatTheLockExpects) {
    run(2, [this] {
        join();
        ask_lock({with_note("by", rank ? "second" : "first")});
        EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "in what rank 0 sent is refused: its content is");
    });
}

TEST_F(Agreement, ARankNeedsNoCacheThatItCanWrite) {
    run(2, [this] {
        join();
        if (rank == 0) store({});
        ask({});
        if (rank == 1)
            megaaot_request_option(request, "cache", (write("file", "") + "/cache").c_str());
        ASSERT_OK(load());
        expect_sum();
    });
}

TEST_F(Agreement, AGridOfCommunicatorsPassesOnBundlesAndFailures) {
    run(4, [this] {
        megaaot_communicator *row, *column;
        ASSERT_OK(megaaot_communicator_from_file(path("row" + std::to_string(rank / 2)).c_str(),
                                                 rank % 2, 2, 30, &row));
        ASSERT_OK(megaaot_communicator_from_file(path("column" + std::to_string(rank % 2)).c_str(),
                                                 rank / 2, 2, 30, &column));
        Recipe recipe = {8, 0.5, 4, "row"};
        recipe.edit = [this](Plan &plan) {
            const Node *nodes = plan.graphs[1].nodes;
            const Address at = {ADDRESS_TENSOR, 0, 0};
            plan.graphs[1] = chain(
                "step", {nodes[0], nodes[1],
                         node_of({COLLECTIVE_ALL_REDUCE, "column", at, at, 4, TYPE_F32, 0, 0, 0}),
                         nodes[2]});
        };
        if (rank == 3) store(recipe);
        for (const bool is_odd : {true, false}) {
            ask({8, is_odd && rank == 1 ? 0.25 : 0.5});
            megaaot_request_communicator(request, "row", row);
            megaaot_request_communicator(request, "column", column);
            if (is_odd)
                EXPECT_FAILURE(load(), MEGAAOT_INVALID, "`config rate 0.25`");
            else
                ASSERT_OK(load());
        }
        expect_sum();
        megaaot_communicator_free(row);
        megaaot_communicator_free(column);
    });
}

TEST_F(Agreement, AMeetingCanWaitLongerThanTheTimeout) {
    run(2, [this] {
        join(short_timeout());
        if (rank == 0) clock_sleep(short_timeout() + 1);
        EXPECT_OK(megaaot_meet(world, nullptr, 30));
    });
}

TEST_F(Agreement, ALaunchAllocatesNothingAndCallsNoNccl) {
    run(2, [this] {
        join();
        store({});
        ask({});
        ASSERT_OK(load());
        const long calls = nccl.calls;
        fail_allocation(0);
        for (int i = 0; i < 20; i++) ASSERT_OK(launch());
        EXPECT_EQ(allocations_made(), 0);
        EXPECT_EQ(nccl.calls, calls);
        expect_sum();
        give_back();
        EXPECT_EQ(nccl.aborted, 0);
    });
}
