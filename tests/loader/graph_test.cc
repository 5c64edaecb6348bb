// What the loader asks of the driver.
#include <elf.h>

#include <cstddef>
#include <cstring>
#include <deque>

#include "tests/loader/fake_fixture.h"

using Graphs = FakeLoadingTest;

namespace {

// An argument block, laid out as a C compiler would.
template <class... Values> std::vector<uint8_t> block_of(Values... values) {
    std::vector<uint8_t> block;
    const auto add = [&](auto value) {
        block.resize((block.size() + sizeof value - 1) / sizeof value * sizeof value +
                     sizeof value);
        std::memcpy(&block[block.size() - sizeof value], &value, sizeof value);
    };
    (add(values), ...);
    return block;
}

std::vector<unsigned> shape_of(const CUgraphNode_st &node) {
    const CUDA_KERNEL_NODE_PARAMS &k = node.kernel;
    return {k.gridDimX,  k.gridDimY,  k.gridDimZ,      k.blockDimX,
            k.blockDimY, k.blockDimZ, k.sharedMemBytes};
}

std::string edges_of(const CUgraph_st &graph) {
    std::string text;
    for (const FakeEdge &edge : graph.edges)
        text += std::to_string(edge.from) + ">" + std::to_string(edge.to) +
                (edge.data.type ? "p " : " ");
    return text;
}

std::vector<CUgraphNode_st> nodes_of(const CUgraphExec_st &executable) {
    return {executable.graph.nodes.begin(), executable.graph.nodes.end()};
}

} // namespace

TEST_F(Graphs, TheRegressionStepHasTheManifestsNodesEdgesAndArgumentBytes) {
    char *x = allocate(sizeof(float) * 1797 * 64), *w = allocate(sizeof(float) * 640);
    ask("regression");
    megaaot_request_dim(request, "batch", 1797);
    megaaot_request_bind(request, "x", x, sizeof(float) * 1797 * 64);
    megaaot_request_bind(request, "w", w, sizeof(float) * 640);
    ASSERT_OK(load());
    ASSERT_EQ(fake.executables.size(), 1U);
    const auto nodes = nodes_of(fake.executables.front());
    ASSERT_EQ(nodes.size(), 4U);
    EXPECT_EQ(edges_of(fake.executables.front().graph), "0>1 1>2 2>3 ");

    EXPECT_EQ(nodes[0].type, CU_GRAPH_NODE_TYPE_MEMSET);
    EXPECT_EQ(nodes[0].fill.dst, address_of("loss"));
    EXPECT_EQ(nodes[0].fill.value, 0U);
    EXPECT_EQ(nodes[0].fill.width * nodes[0].fill.elementSize * nodes[0].fill.height, 4U);

    EXPECT_EQ(nodes[1].symbol, "_Z7forwardILi64ELi10EEvPKfPKiS1_PfS4_i");
    EXPECT_EQ(shape_of(nodes[1]), (std::vector<unsigned>{1797, 1, 1, 32, 1, 1, 0}));
    EXPECT_EQ(nodes[1].arguments, block_of(x, address_of("labels"), w, address_of("dlogits"),
                                           address_of("loss"), 1797));

    EXPECT_EQ(nodes[2].symbol, "_Z15weight_gradientILi64ELi10EEvPKfS1_Pfi");
    EXPECT_EQ(shape_of(nodes[2]), (std::vector<unsigned>{64, 10, 1, 32, 1, 1, 0}));
    EXPECT_EQ(nodes[2].arguments, block_of(x, address_of("dlogits"), address_of("dw"), 1797));

    EXPECT_EQ(nodes[3].symbol, "sgd");
    EXPECT_EQ(shape_of(nodes[3]), (std::vector<unsigned>{3, 1, 1, 256, 1, 1, 0}));
    EXPECT_EQ(nodes[3].arguments, block_of(w, address_of("dw"), address_of("rate"), 0.0001F));
}

TEST_F(Graphs, EveryTypeOfValueIsLaidOutAndIndependentStepsHaveNoEdges) {
    ask("features");
    ASSERT_OK(load());
    ASSERT_EQ(fake.executables.size(), 2U);
    const auto nodes = nodes_of(fake.executables.front());
    EXPECT_EQ(nodes[0].arguments,
              block_of(address_of("seen"), true, int8_t{-5}, int64_t{-3000000000}, uint16_t{65535},
                       0.25F, 1e-300, 0xffffffffU));
    EXPECT_EQ(nodes[1].kernel.sharedMemBytes, 65536U);
    EXPECT_EQ(nodes[1].kernel.func->attributes.at(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES),
              65536);
    EXPECT_EQ(edges_of(fake.executables.front().graph), "");
    // These two share no tensor, only their module's variable.
    EXPECT_EQ(edges_of(fake.executables.back().graph), "0>1 ");
}

TEST_F(Graphs, UnboundTensorsShareOneAllocationWithoutOverlapping) {
    ask_regression();
    megaaot_request_bind(request, "x", allocate(65536), 65536);
    ASSERT_OK(load());
    ASSERT_EQ(fake.memory.size(), 2U);
    EXPECT_EQ(fake.memory.rbegin()->second.size(), 10240U + 2560 + 1024 + 256 + 256 + 2560);
    std::map<CUdeviceptr, size_t> extents;
    for (size_t i = 0; const megaaot_tensor *held = megaaot_tensor_at(bundle, i); i++)
        extents[address_of(held->name)] = held->bytes;
    ASSERT_EQ(extents.size(), 7U);
    CUdeviceptr end = 0;
    for (const auto &[address, bytes] : extents) {
        EXPECT_GE(address, end);
        EXPECT_EQ(address % 256, 0U);
        EXPECT_NE(fake.bytes_at(address, bytes), nullptr);
        end = address + bytes;
    }
}

TEST_F(Graphs, ALaunchGoesToTheTrainersStreamAndContextAndAllocatesNothing) {
    CUstream_st stream = {};
    ask_regression();
    ASSERT_OK(load());
    fail_allocation(0);
    ASSERT_OK(launch(nullptr, &stream));
    EXPECT_EQ(allocations_made(), 0);
    ASSERT_EQ(fake.launches.size(), 1U);
    EXPECT_EQ(fake.launches[0].stream, &stream);
    EXPECT_EQ(fake.launches[0].context, device.context);
}

TEST_F(Graphs, EdgesKeepTheirKindAndNodesTheirAttributes) {
    ask_edited("regression", [&](Plan &plan) {
        plan.graphs[0].edges[1].kind = EDGE_PROGRAMMATIC;
        Launch &launch = plan.graphs[0].nodes[2].launch;
        launch.attributes = in_pool<LaunchAttribute>(
            {{LAUNCH_CLUSTER, {16, 2, 1}}, {LAUNCH_PRIORITY, {~0U, 0, 0}}});
        launch.attribute_count = 2;
        plan.graphs[0].nodes[1].launch.attributes =
            in_pool<LaunchAttribute>({{LAUNCH_COOPERATIVE, {1, 0, 0}}});
        plan.graphs[0].nodes[1].launch.attribute_count = 1;
        plan.kernels[launch.kernel].flags = KERNEL_LARGE_CLUSTERS;
        plan.kernels[launch.kernel].carveout = 51;
    });
    ASSERT_OK(load());
    EXPECT_EQ(edges_of(fake.executables.front().graph), "0>1 2>3 1>2p ");
    const CUgraphNode_st node = nodes_of(fake.executables.front())[2];
    EXPECT_EQ(node.attributes.at(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim.x, 16U);
    EXPECT_EQ(node.attributes.at(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim.y, 2U);
    EXPECT_EQ(node.attributes.at(CU_LAUNCH_ATTRIBUTE_PRIORITY).priority, -1);
    EXPECT_EQ(node.kernel.func->attributes.at(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED),
              1);
    EXPECT_EQ(node.kernel.func->attributes.at(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT),
              50);
}

TEST_F(Graphs, TheTargetIsTheBestThatRunsOnTheDevice) {
    const std::pair<int, const char *> choices[] = {{80, "sm_80"},   {86, "sm_86"},
                                                    {89, "sm_86"},   {90, "sm_90a"},
                                                    {103, "sm_100"}, {121, "sm_120"}};
    for (const auto &[sm, target] : choices) {
        fake.sm = sm;
        ask("features");
        ASSERT_OK(load());
        Digest key;
        ASSERT_TRUE(digest_parse(megaaot_bundle_key(bundle), &key));
        EXPECT_STREQ(target_name(lock_find(request->lock, key)->identity.target).text, target);
    }
    fake.sm = 87;
    EXPECT_FAILURE(load(), MEGAAOT_MISS, "differs in target (wanted sm_87, found");
    fake.sm = 75;
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "this GPU is sm_75");
}

TEST_F(Graphs, ADeviceThatCannotRunTheBundleIsRefusedBeforeAnythingIsMade) {
    const std::pair<std::function<void()>, const char *> cases[] = {
        {[&] { fake.version = 12080; }, "needs a driver for CUDA 13.0, and this one is for 12.8"},
        {[&] { fake.total_memory = 1024; }, "of GPU memory"},
        {[&] { fake.shared_limit = 65536; }, "kernel 'reverse' needs 65936 bytes of shared memory"},
        {[&] { ask_edited("features", [](Plan &plan) { plan.needs.sm_count = 114; }); },
         "114 multiprocessors, and this one has 132"},
    };
    for (const auto &[arrange, cause] : cases) {
        fake = {};
        ask("features");
        arrange();
        EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, cause);
        EXPECT_EQ(fake.live_objects(), 0U);
    }
}

TEST_F(Graphs, CodeForOneArchitectureUnderAPlainTargetIsRefusedOnAnother) {
    std::deque<std::vector<uint8_t>> images;
    // Marks each module as code for sm_100a.
    const auto make_specific = [&](Plan &plan) {
        for (Module *one = plan.modules; one < plan.modules + plan.module_count; one++) {
            auto &image = images.emplace_back(one->image.data, one->image.data + one->size);
            image[offsetof(Elf64_Ehdr, e_flags)] |= 0x8;
            image[offsetof(Elf64_Ehdr, e_flags) + 1] = 100;
            const Bytes changed = {image.data(), image.size()};
            *one = {digest_of(changed), changed.size, changed};
        }
    };
    fake.sm = 103;
    ask_edited("regression", make_specific, 100);
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "it has code for sm_100a, and this GPU is sm_103");
}

TEST_F(Graphs, AModuleThatTheDriverWouldCompileNeverReachesIt) {
    ask_edited("regression", [](Plan &plan) {
        const Bytes ptx = bytes_of_string(
            ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry sgd() { ret; }\n");
        plan.modules[1] = {digest_of(ptx), ptx.size, ptx};
    });
    EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "not a linked cubin");
}

TEST_F(Graphs, ACallThatThisVersionCannotMakeIsRefusedByName) {
    ask_edited("regression", [](Plan &plan) {
        plan.graphs[0].nodes[0].kind = NODE_CALL;
        plan.graphs[0].nodes[0].call = {"future.call", nullptr, 0};
    });
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT,
                   "it uses future.call, which this megaaot can't load; upgrade");
}
