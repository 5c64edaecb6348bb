// Peers that die or never come, and each call and allocation of one rank failing in turn.
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "tests/ranks/fake_fixture.h"
#include "tests/ranks/mesh_fixture.h"

class RankFaults : public FakeRanksTest {
protected:
    void load_sum() {
        join(short_timeout());
        store({});
        ask({});
        ASSERT_OK(load());
        line_up();
    }

    // A trainer's whole use of a communicator. Rank 1 is sent the bundle.
    int train(const std::string &id, double timeout) {
        if (rank == 1) std::filesystem::remove_all(path("cache1"));
        int status = megaaot_communicator_from_file(id.c_str(), rank, size, timeout, &world);
        if (!status) ask({});
        if (!status) status = load();
        if (!status) status = launch();
        if (!status) status = megaaot_meet(world, nullptr, 0);
        message = status ? megaaot_last_error() : "";
        give_back();
        return status;
    }

    // Rank 1 fails each call in turn, in new processes each time. Returns those that were reported.
    std::set<std::string> sweep(const std::function<void(long)> &arm,
                                const std::function<std::string()> &failed_function) {
        std::set<std::string> reported;
        run(1, [this] { store(recipe); });
        for (long number = 1; !HasFailure(); number++) {
            const std::string id = path("id" + std::to_string(number));
            // Rank 0 may be waiting for a peer that has given up, which other tests cover.
            run(2, [&] {
                if (rank == 0) {
                    write("pid", std::to_string(getpid()));
                    line_up();
                    train(id, short_timeout());
                    pause();
                }
                line_up();
                arm(number);
                const int status = train(id, short_timeout());
                arm(0);
                kill(std::stoi(read_file(path("pid"))), SIGKILL);
                SCOPED_TRACE(failed_function() + ": " + message);
                EXPECT_TRUE(status == 0 || (status == MEGAAOT_ENVIRONMENT &&
                                            message.find(" failed ") != std::string::npos));
                write("outcome", (status ? "+" : "-") + failed_function());
            });
            const std::string outcome = read_file(path("outcome"));
            if (outcome == "-") break;
            if (outcome[0] == '+') reported.insert(outcome.substr(1));
        }
        return reported;
    }

    // A group, a premultiplied sum and messages, in place of the plain sum.
    void use_a_group() {
        plan.add(MeshPlan::HALVES, MeshPlan::ROW);
        plan.add(MeshPlan::RING, MeshPlan::ALL);
        recipe = plan.recipe(*this);
    }

    MeshPlan plan{&pool, 1, 2, 0};
    Recipe recipe;
    std::string message;
};

TEST_F(RankFaults, EachNcclCallFailsInTurn) {
    const auto reported = sweep([this](long number) { nccl.calls = 0, nccl.failing_call = number; },
                                [this] { return nccl.failed_function; });
    EXPECT_EQ(reported, (std::set<std::string>{"ncclAllGather", "ncclAllReduce", "ncclBroadcast",
                                               "ncclCommInitRankConfig"}));
}

TEST_F(RankFaults, EachNcclCallOfAGroupFailsInTurn) {
    use_a_group();
    const auto reported = sweep([this](long number) { nccl.calls = 0, nccl.failing_call = number; },
                                [this] { return nccl.failed_function; });
    for (const char *function : {"ncclGroupStart", "ncclGroupEnd", "ncclSend", "ncclRecv",
                                 "ncclRedOpCreatePreMulSum", "ncclRedOpDestroy"})
        EXPECT_TRUE(reported.count(function)) << function;
}

TEST_F(RankFaults, EachDriverCallFailsInTurn) {
    const auto reported = sweep([this](long number) { fake.calls = 0, fake.failing_call = number; },
                                [this] { return fake.failed_function; });
    for (const char *function :
         {"cuMemHostAlloc", "cuMemcpyDtoHAsync_v2", "cuStreamBeginCaptureToGraph",
          "cuStreamEndCapture", "cuStreamGetCaptureInfo_v3", "cuStreamQuery",
          "cuStreamUpdateCaptureDependencies_v2", "cuStreamWriteValue32_v2"})
        EXPECT_TRUE(reported.count(function)) << function;
}

// Running out of memory never leaves the ranks out of step, so one communicator serves throughout.
TEST_F(RankFaults, EachAllocationOfASenderAndOfAReceiverFailsInTurn) {
    run(2, [this] {
        join();
        if (rank == 0) store({});
        ask({});
        ASSERT_OK(load());
        for (const int victim : {0, 1}) {
            long number = 0;
            for (bool is_over = false; !is_over && !HasFailure();) {
                megaaot_unload(bundle);
                bundle = nullptr;
                if (rank == 1) std::filesystem::remove_all(path("cache1"));
                const long live = allocations_live();
                fail_allocation(rank == victim ? ++number : 0);
                const int status = load();
                const bool failed = allocation_has_failed();
                fail_allocation(0);
                message = status ? megaaot_last_error() : "";
                SCOPED_TRACE("allocation " + std::to_string(number) + ": " + message);
                if (status) {
                    EXPECT_NE(message.find(status == MEGAAOT_MISS ? "rank " : "memory"),
                              std::string::npos);
                    EXPECT_EQ(allocations_live(), live);
                } else {
                    expect_sum();
                }
                is_over = megaaot_meet(world, rank == victim && !failed ? "over" : nullptr, 0);
                ASSERT_OK(megaaot_communicator_check(world));
            }
            EXPECT_GT(rank == victim ? number : 100, 50);
        }
    });
}

TEST_F(RankFaults, ARankThatNeverStartsEndsTheWaitToJoin) {
    run(1, [this] {
        EXPECT_FAILURE(megaaot_communicator_from_file(path("id").c_str(), 0, 2, 0.2, &world),
                       MEGAAOT_ENVIRONMENT, "not all of the 2 ranks joined within 0.2 s");
        EXPECT_FALSE(std::filesystem::exists(path("id")));
    });
}

TEST_F(RankFaults, ADeadPeerThatNcclReportsIsKnownAtOnce) {
    run(2, [this] {
        join(60);
        store({});
        ask({});
        ASSERT_OK(load());
        line_up();
        if (rank == 1) raise(SIGKILL);
        ASSERT_OK(launch());
        EXPECT_FAILURE(megaaot_meet(world, nullptr, 0), MEGAAOT_ENVIRONMENT, "has lost touch");
    });
}

TEST_F(RankFaults, UnloadingWaitsForASilentPeerNoLongerThanTheTimeout) {
    nccl.reports_dead_peers = false;
    run(2, [this] {
        ASSERT_NO_FATAL_FAILURE(load_sum());
        if (rank == 1) raise(SIGKILL);
        ASSERT_OK(launch());
        megaaot_unload(bundle);
        bundle = nullptr;
        EXPECT_FAILURE(megaaot_communicator_check(world), MEGAAOT_ENVIRONMENT,
                       "a launch on rank 0 has waited 2 s");
    });
    nccl.reports_dead_peers = true;
}

TEST_F(RankFaults, APeerThatFailsBeforeItConnectsEndsTheCapture) {
    run(2, [this] {
        join(short_timeout());
        store({});
        ask({});
        // After three rounds.
        if (rank == 1) nccl.failing_call = nccl.calls + 4;
        EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT,
                       rank ? "NCCL's capture failed" : "NCCL on rank 0 has waited 2 s");
        line_up();
    });
}

TEST_F(RankFaults, TeardownEndsEvenIfAbortingDoesNot) {
    at_the_end = [this] { EXPECT_EQ(fake.executables.size(), 3U) << "they must be left alone"; };
    run(2, [this] {
        nccl.ignores_abort = true;
        ASSERT_NO_FATAL_FAILURE(load_sum());
        if (rank == 1) raise(SIGKILL);
        ASSERT_OK(launch());
    });
}

TEST_F(RankFaults, SlowStepsThatEachFinishInTimeAreNoFault) {
    run(2, [this] {
        ASSERT_NO_FATAL_FAILURE(load_sum());
        for (int i = 0; i < 3; i++) {
            if (rank == 1) clock_sleep(short_timeout() / 2);
            ASSERT_OK(launch());
        }
        EXPECT_OK(megaaot_meet(world, nullptr, 0));
    });
}
