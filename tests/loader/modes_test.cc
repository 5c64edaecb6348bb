// What the three graph modes ask of the driver.
#include <algorithm>
#include <sstream>
#include <utility>

#include "tests/fake/cublaslt.h"
#include "tests/loader/fake_fixture.h"

extern "C" {
#include "bundle/collective.h"
#include "loader/load.h"
}

namespace {

using Trace = std::vector<std::string>;

struct Case {
    const char *directory, *lock, *graph;
    const char *feature = nullptr;
};

const Case layered = {"tests/loader/layered", "layered", "step"};

// All that decides what a node does, or "" if it does nothing.
std::string describe(const CUgraphNode_st &node) {
    std::ostringstream text;
    const auto add = [&](auto... values) { ((text << ' ' << values), ...); };
    const CUDA_KERNEL_NODE_PARAMS &k = node.kernel;
    const CUDA_MEMSET_NODE_PARAMS &m = node.fill;
    const CUDA_MEMCPY3D &c = node.copy;
    text << node.symbol;
    if (node.type == CU_GRAPH_NODE_TYPE_KERNEL)
        add(k.gridDimX, k.gridDimY, k.gridDimZ, k.blockDimX, k.blockDimY, k.blockDimZ,
            k.sharedMemBytes);
    if (node.type == CU_GRAPH_NODE_TYPE_MEMSET)
        add("memset", m.dst, m.value, m.elementSize, m.width, m.height, m.height > 1 ? m.pitch : 0);
    if (node.type == CU_GRAPH_NODE_TYPE_MEMCPY)
        add("copy", c.dstDevice, c.srcDevice, c.WidthInBytes, c.Height, c.Depth);
    if (c.Height * c.Depth > 1) add(c.dstPitch, c.dstHeight, c.srcPitch, c.srcHeight);
    for (const auto &[id, value] : node.attributes)
        add("attribute", id, value.clusterDim.x, value.clusterDim.y, value.clusterDim.z);
    for (const uint8_t byte : node.arguments) add(int{byte});
    return text.str();
}

class Modes : public FakeLoadingTest {
protected:
    void SetUp() override {
        FakeLoadingTest::SetUp();
        ASSERT_OK(megaaot_communicator_from_id(nullptr, 0, 1, 0, &alone));
        fake_cublaslt() = {};
        fake_cublaslt().computes = false;
    }

    void TearDown() override {
        unsetenv("MEGAAOT_GRAPHS");
        megaaot_communicator_free(alone);
        FakeLoadingTest::TearDown();
        EXPECT_EQ(fake_cublaslt().live_objects, 0);
    }

    void ask_case(const Case &given, const char *mode) {
        const std::string top = given.directory;
        megaaot_request_free(request);
        megaaot_request_from_lock((top + "/" + given.lock + ".lock").c_str(), &request);
        megaaot_request_option(request, "cache", path("cache").c_str());
        megaaot_request_option(request, "shared", (top + "/shared").c_str());
        if (mode) megaaot_request_option(request, "graphs", mode);
        if (given.feature) megaaot_request_string(request, "feature", given.feature);
        if (std::string(given.lock) == "regression") megaaot_request_dim(request, "batch", 256);
        megaaot_request_communicator(request, nullptr, alone);
    }

    // Every load gets the same addresses.
    megaaot_status load_case(const Case &given, const char *mode) {
        megaaot_unload(std::exchange(bundle, nullptr));
        fake.next_address = FakeDriver().next_address + (1 << 20);
        ask_case(given, mode);
        const megaaot_status status = load();
        return status ? status : megaaot_find_graph(bundle, given.graph, &graph);
    }

    Trace trace_launch() {
        Trace trace;
        fake.watch = [&](const CUgraphNode_st &node) {
            if (!describe(node).empty()) trace.push_back(describe(node));
        };
        EXPECT_OK(megaaot_launch(graph, &stream));
        fake.watch = nullptr;
        return trace;
    }

    const Graph &planned() const { return *bundle->program.graphs[graph->index].planned; }

    // `in_order` is a trace of the plan's nodes in their order.
    void expect_edges_kept(const Trace &in_order, const Trace &trace) const {
        ASSERT_TRUE(
            std::is_permutation(trace.begin(), trace.end(), in_order.begin(), in_order.end()));
        std::vector<long> done(planned().node_count, -1); // when all up to each node has run
        std::map<std::string, long> last_seen;
        const Edge *edge = planned().edges, *end = edge + planned().edge_count;
        for (size_t i = 0, next = 0; i < planned().node_count; i++) {
            for (; edge < end && edge->to == i; edge++)
                done[i] = std::max(done[i], done[edge->from]);
            if (does_nothing(planned().nodes[i])) continue;
            const std::string &own = in_order.at(next++);
            long &at = last_seen.try_emplace(own, -1).first->second;
            at = std::find(trace.begin() + at + 1, trace.end(), own) - trace.begin();
            EXPECT_GT(at, done[i]) << "node " << i;
            done[i] = at;
        }
    }

    bool does_nothing(const Node &node) const {
        if (!node_is_collective(&node)) return node.kind == NODE_EMPTY;
        Pool own = {};
        Collective collective;
        EXPECT_OK(collective_from_node(&own, &node, &collective));
        pool_free(&own);
        const Memory *memory = &bundle->program.memory;
        return memory_address(memory, collective.from) == memory_address(memory, collective.to);
    }

    void expect_same_work(const Case &given) {
        SCOPED_TRACE(std::string(given.lock) + " " + (given.feature ? given.feature : given.graph));
        fake.runs_backwards = false;
        fake.launches.clear();
        ASSERT_OK(load_case(given, "off"));
        const Trace plain = trace_launch();
        EXPECT_FALSE(plain.empty());
        EXPECT_EQ(fake.executables.size() + fake.launches.size(), 0U);
        for (const char *mode : {"whole", "block"}) {
            SCOPED_TRACE(mode);
            ASSERT_OK(load_case(given, mode));
            fake.runs_backwards = false;
            EXPECT_EQ(trace_launch(), plain);
            fake.runs_backwards = true;
            const Trace backwards = trace_launch();
            expect_edges_kept(plain, backwards);
            reordered += backwards != plain;
        }
    }

    Trace block_names() const {
        Trace names;
        while (const char *name = megaaot_block_name(graph, names.size())) names.emplace_back(name);
        return names;
    }

    // Ends with everything given back, whatever happens on the way.
    int train(const char *mode, std::string &message) {
        int status = load_case(layered, mode);
        if (!status) status = megaaot_launch(graph, &stream);
        message = status ? megaaot_last_error() : "";
        megaaot_unload(std::exchange(bundle, nullptr));
        megaaot_request_free(std::exchange(request, nullptr));
        EXPECT_EQ(fake.live_objects(), 0U);
        EXPECT_EQ(fake_cublaslt().live_objects, 0);
        return status;
    }

    megaaot_communicator *alone = nullptr;
    megaaot_graph *graph = nullptr;
    CUstream_st stream = {};
    int reordered = 0;
};

TEST_F(Modes, AllDoTheSameWorkInAnOrderThatTheEdgesAllow) {
    expect_same_work(layered);
    expect_same_work({BUNDLES, "regression", "step"});
    expect_same_work({BUNDLES, "features", "branches"});
    expect_same_work({BUNDLES, "features", "counting"});
    EXPECT_EQ(reordered, 4);
}

TEST_F(Modes, AllPassEveryKindOfLaunchAlike) {
    fake.variables = {{"coefficients", 12}, {"calls", 4}};
    // The fake gives a variable its address once, which would move the first load's tensors.
    for (auto [name, size] : fake.variables) {
        CUdeviceptr address;
        ASSERT_EQ(cuModuleGetGlobal(&address, &size, nullptr, name.c_str()), 0);
    }
    fake.parameter_sizes["_Z7reversePKfPfS1_"] = {8, 8, 8};
    const auto launches = [](const char *feature) {
        return Case{"tests/programs/launch_bundles", "launches", "step", feature};
    };
    for (const char *feature : {"struct", "globals", "cluster", "large_cluster", "programmatic",
                                "tma", "slices", "cooperative"})
        expect_same_work(launches(feature));
    EXPECT_EQ(fake.executables.front().graph.nodes.front().arguments.size(), 24U);
}

TEST_F(Modes, AllRunGpt2AlikeThoughItsCollectivesWereMoved) {
    expect_same_work({"tests/programs/gpt2_small", "plain", "train"});
    EXPECT_EQ(reordered, 2);
    const Trace names = block_names();
    for (const char *name : {"blocks.0.forward", "blocks.5.backward"})
        EXPECT_NE(std::find(names.begin(), names.end(), name), names.end()) << name;
}

TEST_F(Modes, EachOutermostUseOfALayerIsAGraphAndSoAreTheStepsBetween) {
    ASSERT_OK(load_case(layered, "block"));
    EXPECT_EQ(block_names(),
              (Trace{"", "stages.0.forward", "stages.1.forward", "", "head.forward", ""}));
    fail_allocation(0);
    ASSERT_OK(megaaot_launch(graph, &stream));
    EXPECT_EQ(allocations_made(), 0);
    Trace shapes;
    for (const FakeLaunch &launched : fake.launches) {
        EXPECT_EQ(launched.stream, &stream);
        std::string &shape =
            shapes.emplace_back(std::to_string(launched.graph->graph.nodes.size()));
        for (const FakeEdge &edge : launched.graph->graph.edges)
            shape += " " + std::to_string(edge.from) + (edge.data.type ? "p" : ">") +
                     std::to_string(edge.to);
    }
    // A matmul is two nodes. The collective, which is a copy here, has gone with the head.
    EXPECT_EQ(shapes, (Trace{"2", "4 1>2 2>3 0p1", "4 1>2 2>3 0p1", "1", "3 1>2", "1"}));
}

TEST_F(Modes, ABlockThatIsOutOfTurnIsRefusedAndChangesNothing) {
    for (const char *mode : {"block", "off"}) {
        ASSERT_OK(load_case(layered, mode));
        const Trace expected = trace_launch();
        Trace trace;
        fake.watch = [&](const CUgraphNode_st &node) {
            if (!describe(node).empty()) trace.push_back(describe(node));
        };
        EXPECT_FAILURE(megaaot_launch_block(graph, 1, &stream), MEGAAOT_INVALID,
                       "start with block 0");
        EXPECT_FAILURE(megaaot_launch_block(graph, 6, &stream), MEGAAOT_INVALID, "its last is 5");
        ASSERT_OK(megaaot_launch_block(graph, 0, &stream));
        const char *cause = "'step' is unfinished, and its block 1 comes next";
        EXPECT_FAILURE(megaaot_launch_block(graph, 0, &stream), MEGAAOT_INVALID, cause);
        EXPECT_FAILURE(megaaot_launch_block(graph, 2, &stream), MEGAAOT_INVALID, cause);
        EXPECT_FAILURE(launch("step", &stream), MEGAAOT_INVALID, cause);
        EXPECT_FAILURE(launch("clear", &stream), MEGAAOT_INVALID, cause);
        EXPECT_FAILURE(megaaot_launch_block(graph, 1, nullptr), MEGAAOT_INVALID, "another stream");
        for (size_t i = 1; i < 6; i++) ASSERT_OK(megaaot_launch_block(graph, i, &stream));
        fake.watch = nullptr;
        EXPECT_EQ(trace, expected);
        EXPECT_OK(launch("clear"));
    }
    EXPECT_FAILURE(megaaot_launch_block(nullptr, 0, nullptr), MEGAAOT_INVALID, "NULL");
    EXPECT_EQ(megaaot_block_name(nullptr, 0), nullptr);
}

TEST_F(Modes, WithGraphsOffAFaultNamesItsStepAndNothingRunsAfterIt) {
    ASSERT_OK(load_case(layered, "off"));
    int kernels = 0;
    fake.run_kernel = [&](const CUgraphNode_st &) { fake.has_faulted = ++kernels == 4; };
    EXPECT_FAILURE(megaaot_launch(graph, &stream), MEGAAOT_ENVIRONMENT,
                   "cannot launch 'step': block 'stages.1.forward': node 5 (shift): its work on "
                   "the GPU failed with CUDA_ERROR_FAKE");
    EXPECT_FAILURE(megaaot_launch(graph, &stream), MEGAAOT_ENVIRONMENT,
                   "cannot launch 'step': work that was queued before this launch failed");
    EXPECT_EQ(kernels, 4);
}

TEST_F(Modes, AGraphThatFailsOnTheWayCanOnlyBeStartedAgain) {
    ASSERT_OK(load_case(layered, "block"));
    ASSERT_OK(megaaot_launch_block(graph, 0, &stream));
    fake.failing_call = fake.calls + 2;
    EXPECT_FAILURE(megaaot_launch_block(graph, 1, &stream), MEGAAOT_ENVIRONMENT, "run in part");
    EXPECT_FAILURE(megaaot_launch_block(graph, 1, &stream), MEGAAOT_INVALID, "start with block 0");
    EXPECT_OK(megaaot_launch(graph, &stream));
}

TEST_F(Modes, TheOptionOutranksTheEnvironmentAndTheEventSaysWhichIsInForce) {
    setenv("MEGAAOT_EVENTS", path("events").c_str(), 1);
    const auto in_force = [&](const char *option) {
        EXPECT_OK(load_case(layered, option));
        const std::string events = read_file(path("events")), mark = "\"graphs\": \"";
        const size_t at = events.rfind(mark) + mark.size();
        return events.substr(at, events.find('"', at) - at);
    };
    EXPECT_EQ(in_force(nullptr), "whole");
    setenv("MEGAAOT_GRAPHS", "off", 1);
    EXPECT_EQ(in_force(nullptr), "off");
    EXPECT_EQ(in_force("block"), "block");
    EXPECT_EQ(in_force(""), "whole");
    unsetenv("MEGAAOT_EVENTS");
    EXPECT_FAILURE(load_case(layered, "blocks"), MEGAAOT_INVALID,
                   "graphs: it is 'blocks', and must be whole, block or off");
    setenv("MEGAAOT_GRAPHS", "0", 1);
    EXPECT_FAILURE(load_case(layered, nullptr), MEGAAOT_INVALID, "MEGAAOT_GRAPHS: it is '0'");
}

TEST_F(Modes, EachDriverCallFailsInTurn) {
    std::set<std::string> survived;
    std::string message;
    for (const char *mode : {"block", "off"}) {
        ASSERT_EQ(train(mode, message), 0) << message;
        const long live = allocations_live();
        for (long number = 1; !HasFailure(); number++) {
            fake.calls = 0;
            fake.failing_call = number;
            const int status = train(mode, message);
            fake.failing_call = 0;
            if (fake.calls < number) break;
            SCOPED_TRACE(fake.failed_function + ": " + message);
            if (!status) survived.insert(fake.failed_function);
            EXPECT_TRUE(!status || (status == MEGAAOT_ENVIRONMENT &&
                                    message.find(" failed ") != std::string::npos));
            EXPECT_TRUE(fake.failed_function != "cuLaunchKernelEx" ||
                        message.find(" (shift): cuLaunchKernelEx") != std::string::npos);
            EXPECT_EQ(allocations_live(), live);
        }
    }
    // Only giving things back may fail in silence.
    for (const std::string &function : survived)
        EXPECT_TRUE(function.find("Destroy") != std::string::npos || function == "cuMemFree_v2" ||
                    function == "cuModuleUnload" || function == "cuCtxSynchronize" ||
                    function == "cuCtxGetCurrent")
            << function;
}

TEST_F(Modes, EachAllocationFailsInTurn) {
    std::string message;
    for (const char *mode : {"block", "off"}) {
        size_t kernels = 0;
        fake.run_kernel = [&](const CUgraphNode_st &) { kernels++; };
        ASSERT_EQ(train(mode, message), 0) << message;
        const long live = allocations_live();
        long number = 1;
        for (bool has_failed = true; has_failed && !HasFailure(); number++) {
            kernels = 0;
            fail_allocation(number);
            const int status = train(mode, message);
            has_failed = allocation_has_failed();
            fail_allocation(0);
            SCOPED_TRACE("allocation " + std::to_string(number) + ": " + message);
            EXPECT_TRUE(!status || (has_failed && message.find("memory") != std::string::npos));
            EXPECT_EQ(kernels, status ? 0U : 5U);
            EXPECT_EQ(allocations_live(), live);
        }
        EXPECT_GT(number, 200);
    }
}

} // namespace
