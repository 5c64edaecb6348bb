// A communicator's watchdog against the trainer's thread. The peer is another process.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/fake/nccl.h"
#include "tests/loader/fake_fixture.h"

// runtime/watchdog.h has C's atomics, which C++ can't read.
extern "C" {
#include "base/clock.h"
#include "runtime/groups.h"
#include "runtime/nccl_calls.h"

Status communicator_check(Communicator *communicator);
Status communicator_make_room(Communicator *communicator);
Status communicator_track_launch(Communicator *communicator, CUstream stream);
Status communicator_drain(Communicator *communicator);
Status confirm_launch(Communicator *communicator, CUstream stream);
}

class Watchdog : public FakeLoadingTest {
protected:
    Status join_group(int number) {
        const std::string name = "group" + std::to_string(number);
        const RankGroup group = {name.c_str(), 2, 1, {{2, 1}}};
        Channel *channel;
        return group_channel(world, &group, &channel);
    }

    // The peer meets this rank that many times, joins that many groups, and then does nothing.
    void join(double timeout, int meetings, int groups = 0) {
        const std::string id = path("id");
        peer = spawn([&]() -> int {
            megaaot_communicator_from_file(id.c_str(), 1, 2, 60, &world);
            for (int i = 0; i < meetings; i++) megaaot_meet(world, nullptr, 0);
            for (int i = 0; i < groups; i++) join_group(i);
            for (;;) pause();
        });
        ASSERT_OK(megaaot_communicator_from_file(id.c_str(), 0, 2, timeout, &world));
        ASSERT_EQ(cuStreamCreate(&stream, 0), CUDA_SUCCESS);
    }

    void TearDown() override {
        megaaot_communicator_free(world);
        if (stream) cuStreamDestroy(stream);
        if (peer > 0) kill(peer, SIGKILL);
        waitpid(peer, nullptr, 0);
        EXPECT_EQ(fake_nccl().overlaps, 0);
        FakeLoadingTest::TearDown();
    }

    // What a launch and a call into NCCL each do with the watchdog's state.
    Status step() {
        TRY(communicator_make_room(world));
        const double until = clock_now() + 0.002;
        fake_enqueue(stream, [until] { return clock_now() > until; });
        TRY(communicator_track_launch(world, stream));
        return static_cast<Status>(megaaot_meet(world, nullptr, 0));
    }

    pid_t peer = 0;
    megaaot_communicator *world = nullptr;
    CUstream stream = nullptr;
};

TEST_F(Watchdog, LooksOnWhileLaunchesAndCallsComeAndGo) {
    ASSERT_NO_FATAL_FAILURE(join(60, 100));
    for (int i = 0; i < 100; i++) ASSERT_OK(step());
    EXPECT_OK(communicator_drain(world));
}

TEST_F(Watchdog, LooksOnWhileGroupsAreJoined) {
    ASSERT_NO_FATAL_FAILURE(join(60, 0, 8));
    for (int i = 0; i < 8; i++) {
        ASSERT_OK(join_group(i));
        clock_sleep(0.03);
    }
    EXPECT_EQ(fake_nccl().live, 2 + 8);
}

TEST_F(Watchdog, BreaksTheCommunicatorUnderATrainerThatWaitsForTheGpu) {
    ASSERT_NO_FATAL_FAILURE(join(2, 0));
    ASSERT_OK(confirm_launch(world, stream));
    ASSERT_OK(communicator_track_launch(world, stream));
    EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ASSERT);
    EXPECT_FAILURE(communicator_check(world), STATUS_ENVIRONMENT, "has waited 2 s");
}

// The peer never connects for this collective, so the call stays in progress until the timeout.
TEST_F(Watchdog, NeitherPollsNorAbortsWhileTheTrainerIsInsideNccl) {
    ASSERT_NO_FATAL_FAILURE(join(2, 0));
    const Collective sum = {COLLECTIVE_ALL_REDUCE, WORLD, {}, {}, 0, TYPE_F32, REDUCE_SUM, 0, 0};
    Channel *channel;
    ASSERT_OK(group_channel(world, &sum.group, &channel));
    EXPECT_FAILURE(nccl_call(world, channel, &sum, "the call", stream), STATUS_ENVIRONMENT,
                   "has waited 2 s (MEGAAOT_RANK_TIMEOUT) to connect");
}
