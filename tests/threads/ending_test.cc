// A thread that is ending may hold a lock of the allocator, which a child forked then would never
// get. So it isn't enough that a thread's work is done: it must be gone.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "tests/fake/threads.h"
#include "tests/loader/fake_fixture.h"

extern "C" {
#include "base/clock.h"
#include "cache/shared/lease.h"
}

namespace {

class NoThreadIsLeft : public FakeLoadingTest {
protected:
    void prefetch_two() {
        ask_regression();
        const LingeringThreads lingering;
        ASSERT_OK(megaaot_prefetch(request, "sm_80"));
        ASSERT_OK(megaaot_prefetch(request, "sm_90"));
    }
};

TEST_F(NoThreadIsLeft, AtAFork) {
    prefetch_two();
    EXPECT_EQ(in_child(threads_live), 0);
}

TEST_F(NoThreadIsLeft, ByAFreedRequest) {
    prefetch_two();
    megaaot_request_free(std::exchange(request, nullptr));
    EXPECT_EQ(threads_live(), 0);
}

class ReleasedLease : public FakeLoadingTest {
protected:
    void take(double patience) {
        lease.path = file.c_str();
        lease.patience = patience;
        const LingeringThreads lingering;
        ASSERT_OK(lease_try(&tier, &lease));
        ASSERT_EQ(threads_live(), 1);
    }

    // Patient enough that a test which waits it out is stopped first.
    const Directory tier = {directory.c_str(), nullptr, clock_now() + 86400};
    const std::string file = path("key.lease"), held = file + ".0";
    Lease lease = {};
};

TEST_F(ReleasedLease, LeavesNoThread) {
    take(300);
    lease_release(&tier, &lease);
    EXPECT_EQ(threads_live(), 0);
    EXPECT_FALSE(std::filesystem::exists(held));
}

TEST_F(ReleasedLease, StaysTheParentsIfAChildReleasesIt) {
    take(300);
    const auto release = [this] {
        lease_release(&tier, &lease);
        return lease.heartbeat != nullptr;
    };
    EXPECT_EQ(in_child(release), 0);
    EXPECT_TRUE(std::filesystem::exists(held));
    lease_release(&tier, &lease);
}

TEST_F(ReleasedLease, DoesNotWaitForAHeartbeatThatIsStuck) {
    take(0.01);
    // To open a FIFO for writing waits for a reader, as if the mount hung.
    const std::string fifo = path("fifo");
    ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
    std::filesystem::create_hard_link(fifo, path("link"));
    std::filesystem::rename(path("link"), held);
    clock_sleep(0.1);
    lease_release(&tier, &lease);
    EXPECT_FALSE(std::filesystem::exists(held));
    const int reader = open(fifo.c_str(), O_RDONLY | O_NONBLOCK);
    while (threads_live()) clock_sleep(0.001);
    close(reader);
}

} // namespace
