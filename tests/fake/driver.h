// A stand-in for libcuda.so.1 that keeps what it is given, so that tests can look at it. It shows
// what megaaot asks of the driver, and nothing of what a real one does with it.
#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "aot/record/capture/cupti.h"

struct CUctx_st {
    CUdevice device;
    unsigned sm_count; // of a green context, or 0 for all
};

struct CUfunc_st {
    CUmodule module;
    std::string symbol;
    std::map<int, int> attributes;
};

struct CUmod_st {
    std::string image;
    std::map<std::string, CUfunc_st> functions;
};

// Work on a stream. It is called until it returns true, and what follows it waits.
using FakeWork = std::function<bool()>;

struct CUgraphNode_st {
    CUgraphNodeType type;
    size_t index;
    CUDA_KERNEL_NODE_PARAMS kernel;
    std::string symbol;
    std::vector<uint8_t> arguments;
    std::map<int, CUlaunchAttributeValue> attributes;
    CUDA_MEMSET_NODE_PARAMS fill;
    CUDA_MEMCPY3D copy;
    FakeWork work; // of a node that a library has captured
};

struct FakeEdge {
    size_t from, to;
    CUgraphEdgeData data;
};

struct CUgraph_st {
    std::list<CUgraphNode_st> nodes;
    std::vector<FakeEdge> edges;
};

struct CUgraphExec_st {
    CUgraph_st graph;
    unsigned long long flags;
};

struct CUstream_st {
    CUgraph graph; // that it is capturing into
    std::vector<CUgraphNode> dependencies;
};

struct FakeLaunch {
    CUgraphExec graph;
    CUstream stream;
    CUcontext context;
};

struct FakeDriver {
    // The GPU. FAKE_CUDA_SM sets the first for a whole program.
    int sm = 90, sm_count = 132, version = 13000, shared_limit = 227 << 10;
    size_t total_memory = size_t{80} << 30, taken_by_others = 0;
    // The variables that every module has, by size. FAKE_CUDA_VARIABLE names one of 8 bytes.
    std::map<std::string, size_t> variables;
    // Launch attributes that no release has yet, with their defaults.
    std::map<int, CUlaunchAttributeValue> later_attributes;
    // What a kernel does when its graph is launched. Memsets and copies really happen.
    std::function<void(const CUgraphNode_st &)> run_kernel;
    // Is told of all that runs, in a graph or not, and again at each poll of work that waits.
    std::function<void(const CUgraphNode_st &)> watch;
    // Of the nodes that a graph's edges allow, the one added last runs next, and not the first.
    bool runs_backwards = false;
    // If this isn't 0, a graph's nodes run side by side, in a random order that its edges allow.
    // The GPU then has this many places, and a kernel holds one for as long as it waits.
    size_t places = 0;
    unsigned order_seed = 0;
    bool ignores_launch_order = false; // those edges then hold nothing back
    size_t most_places_taken = 0;
    // For a kernel whose arguments come one by one: the size of each. Others' aren't kept.
    std::map<std::string, std::vector<size_t>> parameter_sizes;
    // A kernel has faulted, and so every wait for a stream fails.
    bool has_faulted = false;
    // A kernel has failed an assert. Queued work is dropped, and nearly every call fails.
    bool has_asserted = false;
    // The one context keeps its handle when it is destroyed and made again, and gets a new id.
    unsigned long long context_id = 1;
    // What is mapped at a fixed address is the host's memory at that address, so that the program
    // can use it directly. FAKE_CUDA_HOST_MEMORY sets this.
    bool maps_host_memory = false, reaches_heap = false;
    // The kinds of handle, and GPUDirect: whether the device has them, and which of the kinds
    // cuMemCreate refuses all the same.
    bool shares_memory = true;
    unsigned refused_handle_types = 0;
    CUmemAllocationProp last_created = {};
    CUdeviceptr next_address = 0x7e0000000000;

    // The call with this number, counting from 1, fails.
    long calls = 0, failing_call = 0;
    std::string failing_function; // so does the next call of this one
    std::string failed_function;

    std::map<CUdeviceptr, std::vector<uint8_t>> memory;
    std::map<std::string, CUdeviceptr> variable_addresses;
    std::set<CUdeviceptr> reserved;
    std::map<CUdeviceptr, size_t> mapped;
    int unreleased_handles = 0;
    std::vector<CUdeviceptr> unmapped;
    CuptiCallback *subscriber = nullptr;
    bool reports_handles = true; // as cuModuleLoadData does, and the runtime's loading doesn't
    std::list<CUmod_st> modules;
    std::list<CUgraph_st> graphs;
    std::list<CUgraphExec_st> executables;
    std::list<CUstream_st> streams;
    std::map<CUstream, std::deque<FakeWork>> queues; // of the streams that are busy
    std::list<std::vector<uint8_t>> pinned;
    std::vector<FakeLaunch> launches;
    // Handles that were freed twice or never existed, and accesses outside all memory.
    int misuses = 0;

    size_t live_objects() const;
    // NULL, and a misuse, unless one allocation holds all of the range.
    uint8_t *bytes_at(CUdeviceptr address, size_t size);
};

FakeDriver &fake_driver();
// Tells CUPTI's subscriber, if there is one.
void fake_report_module(CUmodule module, bool gives_handle);

// Makes the node that launch, with a copy of its arguments.
void fake_take_kernel(const CUDA_KERNEL_NODE_PARAMS &parameters, CUgraphNode node);
// Does what a kernel of runtime/confirm.ptx does, if the node is one.
void fake_run_confirmation(const CUgraphNode_st &node);
// Returns false if the node's work has to wait.
bool fake_run(const CUgraphNode_st &node);
// One launch of a graph on a GPU that has `places`.
FakeWork fake_side_by_side(const CUgraph_st &graph);

// Does the work now if the stream is idle and it needn't wait, and otherwise on a thread.
void fake_enqueue(CUstream stream, const FakeWork &work);
void fake_await(CUstream stream);
void fake_await_all();
// Adds the node to the stream's capture. Returns false if there is none.
bool fake_capture(CUstream stream, CUgraphNode_st node);

class FakeLock {
public:
    FakeLock();

private:
    std::lock_guard<std::recursive_mutex> lock;
};

// For the parts of the fake: holds its lock, counts the call, and says whether it is to fail.
class FakeCall {
public:
    explicit FakeCall(const char *function);
    bool fails = false;
    CUresult error = CUDA_ERROR_UNKNOWN;

private:
    FakeLock lock;
};

#define FAKE_CALL()                                                                                \
    const FakeCall call(__func__);                                                                 \
    if (call.fails) return call.error

// A call that frees something does so even when it is made to fail.
template <class Object>
CUresult fake_destroy(const char *function, std::list<Object> &objects, const Object *object) {
    const FakeCall call(function);
    const size_t before = objects.size();
    objects.remove_if([object](const Object &held) { return &held == object; });
    fake_driver().misuses += objects.size() == before;
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}
