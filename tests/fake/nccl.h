// A stand-in for libnccl.so.2 over the fake driver, whose ranks are processes that share memory. It
// has the habits that matter to megaaot: calls and kernels wait for their peers without a limit,
// ending a communicator waits for its graphs, and an abort lets kernels end with nothing done, and
// pass on whatever is at hand.
#pragma once

#include <cuda.h>

#include <atomic>
#include <string>

struct FakeNccl {
    int version = 22800;
    // What a captured call becomes.
    CUgraphNodeType node_type = CU_GRAPH_NODE_TYPE_KERNEL;
    // As over a network. Over NVLink a dead peer is just one that never comes.
    bool reports_dead_peers = true;
    // An abort leaves kernels waiting.
    bool ignores_abort = false;
    // Collectives end without writing their results, as when a peer has passed on stale data.
    std::atomic<bool> loses_results{false};

    // The call with this number, counting from 1, fails. Polls and endings aren't counted.
    std::atomic<long> calls{0}, failing_call{0};
    std::string failed_function;

    std::atomic<int> live{0}, aborted{0};
    // Collectives that were paired with a different one.
    std::atomic<int> mismatches{0};
    // Calls, polls and aborts that came while another thread was inside the same communicator.
    std::atomic<int> overlaps{0};
};

FakeNccl &fake_nccl();
