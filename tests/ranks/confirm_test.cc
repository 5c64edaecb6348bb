// The confirmation that follows a launch, which makes CUDA's own calls fail if it was unsound.
#include <unistd.h>

#include <csignal>

#include "tests/ranks/fake_fixture.h"

class Confirming : public FakeRanksTest {
protected:
    void load_in(const char *mode, const Recipe &recipe = {}) {
        store(recipe);
        ask(recipe);
        megaaot_request_option(request, "graphs", mode);
        ASSERT_OK(load());
    }

    // How many confirmations the launch of a graph makes.
    int confirmations(const char *graph) {
        int count = 0;
        fake.run_kernel = [&](const CUgraphNode_st &node) {
            count += node.symbol == "megaaot_confirm_check";
        };
        EXPECT_OK(launch(graph));
        EXPECT_EQ(cuStreamSynchronize(stream), CUDA_SUCCESS);
        fake.run_kernel = nullptr;
        return count;
    }
};

TEST_F(Confirming, NothingThatIsQueuedAfterAnUnsoundLaunchRuns) {
    nccl.reports_dead_peers = false;
    for (const char *mode : {"whole", "block"}) {
        run(2, [&] {
            join(short_timeout());
            ASSERT_NO_FATAL_FAILURE(load_in(mode));
            expect_sum();
            line_up();
            if (rank == 1) raise(SIGKILL);
            const megaaot_tensor *total;
            float copy = -1;
            ASSERT_OK(megaaot_find_tensor(bundle, "total", &total));
            ASSERT_OK(launch());
            cuMemcpyDtoHAsync(&copy, reinterpret_cast<CUdeviceptr>(total->data), 4, stream);
            EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ASSERT);
            EXPECT_EQ(copy, -1);
            EXPECT_FAILURE(launch(), MEGAAOT_ENVIRONMENT, "a launch on rank 0 has waited 2 s");
        });
    }
    nccl.reports_dead_peers = true;
}

// The sum that is left over from the first launch must not pass for the second's.
TEST_F(Confirming, StaleDataFailsARankThatHasSeenNoError) {
    for (const char *mode : {"whole", "off"}) {
        run(2, [&] {
            join();
            ASSERT_NO_FATAL_FAILURE(load_in(mode));
            expect_sum();
            nccl.loses_results = rank == 0;
            launch();
            EXPECT_EQ(cuStreamSynchronize(stream), rank == 0 ? CUDA_ERROR_ASSERT : CUDA_SUCCESS);
            line_up();
            if (rank == 1) return;
            for (const auto &call : std::vector<std::function<int()>>{
                     [this] { return megaaot_communicator_check(world); },
                     [this] { return launch("local"); },
                     [this] { return megaaot_meet(world, nullptr, 0); }, [this] { return load(); }})
                EXPECT_FAILURE(call(), MEGAAOT_ENVIRONMENT, "rank 0 could not confirm a launch");
        });
    }
}

TEST_F(Confirming, ABreakBetweenLaunchesLeavesTheLastResultReadable) {
    run(2, [this] {
        join();
        ASSERT_NO_FATAL_FAILURE(load_in("whole"));
        expect_sum();
        line_up();
        if (rank == 1) raise(SIGKILL);
        EXPECT_FAILURE(megaaot_meet(world, nullptr, 0), MEGAAOT_ENVIRONMENT, "has lost touch");
        EXPECT_FAILURE(launch(), MEGAAOT_ENVIRONMENT, "has lost touch");
        EXPECT_EQ(get("total"), std::vector<float>(4, 3));
    });
}

TEST_F(Confirming, OnlyTheCommunicatorsThatALaunchUsesConfirmIt) {
    Recipe recipe;
    recipe.edit = [this](Plan &plan) {
        const Address bucket = {ADDRESS_REGION, 0, 0};
        const Node other = node_of(
            {COLLECTIVE_ALL_REDUCE, "other", bucket, bucket, 4, TYPE_F32, REDUCE_SUM, 0, 0});
        const Graph both = chain("both", {plan.graphs[1].nodes[1], other});
        plan.graphs = in_pool<Graph>({both, plan.graphs[0], plan.graphs[1]});
        plan.graph_count = 3;
    };
    run(2, [&] {
        join();
        megaaot_communicator *other = world;
        join();
        store(recipe);
        ask(recipe);
        megaaot_request_communicator(request, "other", other);
        megaaot_communicator_free(other);
        ASSERT_OK(load());
        EXPECT_EQ(confirmations("local"), 0);
        EXPECT_EQ(confirmations("step"), 1);
        EXPECT_EQ(confirmations("both"), 4) << "two passes";
    });
    // As on uneven nodes, where the peers of a rank that is alone in its group make two passes.
    run(2, [&] {
        join();
        megaaot_communicator *alone;
        const megaaot_id id = {};
        ASSERT_OK(megaaot_communicator_from_id(&id, 0, 1, 0, &alone));
        store(recipe);
        ask(recipe);
        megaaot_request_communicator(request, "other", alone);
        megaaot_communicator_free(alone);
        ASSERT_OK(load());
        EXPECT_EQ(confirmations("both"), 2);
    });
}

TEST_F(Confirming, OneRankNeedsNone) {
    run(1, [this] {
        join();
        ASSERT_NO_FATAL_FAILURE(load_in("whole"));
        EXPECT_EQ(confirmations("step"), 0);
    });
}

// The fake driver has no compiler, so it takes a cubin and refuses PTX.
TEST_F(Confirming, OnlyAnOlderDriverOrAnUnknownGpuIsGivenPtx) {
    run(2, [this] {
        for (const int sm : {80, 89, 90, 103, 110, 121}) {
            fake.sm = sm;
            join();
            give_back();
        }
        for (const auto &[sm, version] : {std::pair{90, 12040}, {130, 13000}}) {
            fake.sm = sm;
            fake.version = version;
            const megaaot_id id = {};
            EXPECT_FAILURE(megaaot_communicator_from_id(&id, rank, size, 1, &world),
                           MEGAAOT_ENVIRONMENT, "cuModuleLoadData failed");
        }
    });
}

TEST_F(Confirming, NcclThatIsForcedToBlockIsRefused) {
    run(2, [this] {
        setenv("NCCL_COMM_BLOCKING", "1", 1);
        EXPECT_FAILURE(megaaot_communicator_from_file(path("id").c_str(), rank, size, 0, &world),
                       MEGAAOT_ENVIRONMENT, "NCCL_COMM_BLOCKING=1");
    });
}
