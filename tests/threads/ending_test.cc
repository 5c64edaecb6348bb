// A thread that is ending may hold a lock of the allocator, which a child forked then would never
// get. So it isn't enough that a thread's work is done: it must be gone.
#include <sys/wait.h>
#include <unistd.h>

#include <utility>

#include "tests/fake/threads.h"
#include "tests/loader/fake_fixture.h"

extern "C" {
#include "base/clock.h"
#include "cache/lease.h"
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
    const pid_t child = fork();
    if (child == 0) _exit(threads_live());
    int ended = -1;
    ASSERT_EQ(waitpid(child, &ended, 0), child);
    EXPECT_EQ(ended, 0);
}

TEST_F(NoThreadIsLeft, ByAFreedRequest) {
    prefetch_two();
    megaaot_request_free(std::exchange(request, nullptr));
    EXPECT_EQ(threads_live(), 0);
}

TEST_F(NoThreadIsLeft, ByAReleasedLease) {
    const Directory tier = {directory.c_str(), nullptr, clock_now() + 300};
    const std::string file = path("key.lease");
    Lease lease = {};
    lease.path = file.c_str();
    lease.patience = 300;
    {
        const LingeringThreads lingering;
        ASSERT_OK(lease_try(&tier, &lease));
    }
    ASSERT_EQ(threads_live(), 1);
    lease_release(&tier, &lease);
    EXPECT_EQ(threads_live(), 0);
}

} // namespace
