// A stand-in for libnccl.so.2 over the fake driver, whose ranks are processes that share memory. It
// has the habits that matter to megaaot: calls and kernels wait for their peers without a limit,
// ending a communicator waits for its graphs, and an abort lets kernels end with nothing done.
#ifndef TESTS_FAKE_NCCL_H
#define TESTS_FAKE_NCCL_H

#include <atomic>
#include <string>

struct FakeNccl {
    // As over a network. Over NVLink a dead peer is just one that never comes.
    bool reports_dead_peers = true;
    // Calls say that they are in progress, as those on a non-blocking communicator do.
    bool is_non_blocking = false;
    // An abort leaves kernels waiting.
    bool ignores_abort = false;

    // The call with this number, counting from 1, fails. Polls and endings aren't counted.
    std::atomic<long> calls{0}, failing_call{0};
    std::string failed_function;

    std::atomic<int> live{0}, aborted{0};
    // Collectives that were paired with a different one.
    std::atomic<int> mismatches{0};
};

FakeNccl &fake_nccl();

#endif
