// A communicator's watchdog against the trainer's thread. The peer is a process that only joins.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/fake/nccl.h"
#include "tests/loader/fake_fixture.h"

// runtime/watchdog.h has C's atomics, which C++ can't read.
extern "C" {
#include "base/clock.h"

Status communicator_check(Communicator *communicator);
Status communicator_begin_call(Communicator *communicator, double *deadline);
Status communicator_end_call(Communicator *communicator, Status status);
Status communicator_make_room(Communicator *communicator);
Status communicator_watch_launch(Communicator *communicator, CUstream stream);
Status communicator_drain(Communicator *communicator);
}

class Watchdog : public FakeLoadingTest {
protected:
    void join(double timeout) {
        const std::string id = path("id");
        peer = spawn([&]() -> int {
            megaaot_communicator_from_file(id.c_str(), 1, 2, 60, &world);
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
        FakeLoadingTest::TearDown();
    }

    // What a launch and a call into NCCL each do with the watchdog's state.
    Status step() {
        double deadline;
        TRY(communicator_make_room(world));
        const double until = clock_now() + 0.002;
        fake_enqueue(stream, [until] { return clock_now() > until; });
        TRY(communicator_watch_launch(world, stream));
        TRY(communicator_begin_call(world, &deadline));
        return communicator_end_call(world, STATUS_OK);
    }

    pid_t peer = 0;
    megaaot_communicator *world = nullptr;
    CUstream stream = nullptr;
};

TEST_F(Watchdog, LooksOnWhileLaunchesAndCallsComeAndGo) {
    ASSERT_NO_FATAL_FAILURE(join(60));
    for (const double end = clock_now() + 0.3; clock_now() < end;) ASSERT_OK(step());
    EXPECT_OK(communicator_drain(world));
}

TEST_F(Watchdog, BreaksTheCommunicatorUnderTheTrainer) {
    ASSERT_NO_FATAL_FAILURE(join(2));
    fake_enqueue(stream, [this] { return communicator_check(world) != STATUS_OK; });
    ASSERT_OK(communicator_watch_launch(world, stream));
    Status status;
    do {
        double deadline;
        status = communicator_begin_call(world, &deadline);
        clock_sleep(0.001);
        if (!status) status = communicator_end_call(world, STATUS_OK);
    } while (!status);
    EXPECT_FAILURE(status, STATUS_ENVIRONMENT, "has waited 2 s");
    fake_await_all();
}
