// The cache's own threads: errands that are abandoned, and the heartbeats of leases.
#include <cerrno>

#include "tests/support/support.h"
#include "tests/threads/race.h"

extern "C" {
#include "base/clock.h"
#include "cache/shared/lease.h"
}

namespace {

constexpr auto relaxed = std::memory_order_relaxed;

std::atomic<int> errands_ended;

// Sleeps for as many milliseconds as the input has bytes, and then uses all that it was given.
Status echo(TimedIo *io) {
    clock_sleep(static_cast<double>(io->input.size) / 1000);
    const char *text =
        pool_format(&io->pool, "%s %s", io->path, reinterpret_cast<const char *>(io->input.data));
    io->output = bytes_of_string(text);
    const Status status = io->flag ? FAILURE(STATUS_MISS, "%s", text) : STATUS_OK;
    errands_ended.fetch_add(1, relaxed);
    return status;
}

} // namespace

using CacheThreads = PoolTest;

TEST_F(CacheThreads, AnErrandEndsBeforeAtOrAfterItsDeadline) {
    constexpr int THREADS = 4, ROUNDS = 40;
    errands_ended = 0;
    race(THREADS, [](int thread) {
        for (int round = 0; round < ROUNDS; round++) {
            const std::string name = std::to_string(thread), input(round % 5, 'x');
            Pool own = {};
            TimedIo io = {};
            io.path = name.c_str();
            io.input = bytes_of(input);
            io.flag = round % 2;
            const bool is_patient = round % 8 < 2;
            const Status status =
                timed_io_run(&own, clock_now() + (is_patient ? 60 : 0.002), echo, &io);
            if (status == STATUS_ENVIRONMENT && !is_patient)
                EXPECT_EQ(failure_errno(), ETIMEDOUT);
            else
                EXPECT_EQ(status ? failure_message() : string_of(io.output),
                          std::string(name).append(" ").append(input));
            pool_free(&own);
        }
    });
    while (errands_ended.load(relaxed) < THREADS * ROUNDS) clock_sleep(0.001);
}

TEST_F(CacheThreads, ALeaseHasOneHolderAtATime) {
    const std::string file = path("key.lease");
    std::atomic<int> holders = 0;
    race(4, [&](int) {
        const Directory tier = {directory.c_str(), nullptr, clock_now() + 300};
        for (int round = 0; round < 5; round++) {
            Lease lease = {};
            lease.path = file.c_str();
            lease.patience = 300;
            for (; !lease.heartbeat; clock_sleep(0.001)) ASSERT_OK(lease_try(&tier, &lease));
            EXPECT_EQ(holders.fetch_add(1, relaxed), 0);
            clock_sleep(0.002);
            holders.fetch_sub(1, relaxed);
            lease_release(&tier, &lease);
        }
    });
}

TEST_F(CacheThreads, ALeaseIsReleasedWhileItsHeartBeats) {
    race(4, [&](int thread) {
        const Directory tier = {directory.c_str(), nullptr, clock_now() + 300};
        for (int round = 0; round < 10; round++) {
            const std::string file = path(std::to_string(thread) + "-" + std::to_string(round));
            Lease lease = {};
            lease.path = file.c_str();
            lease.patience = 0.002;
            ASSERT_OK(lease_try(&tier, &lease));
            ASSERT_NE(lease.heartbeat, nullptr);
            for (const std::string first = read_file(file + ".0"); read_file(file + ".0") == first;)
                clock_sleep(0.0002);
            lease_release(&tier, &lease);
        }
    });
}
