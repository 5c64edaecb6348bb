// A launch's attributes and context are kept, dropped as hints, or refused.
#include <utility>

#include "tests/record/recorder_fixture.h"

namespace {

class Attributes : public Recorder {
protected:
    // Begins a recording that has one kernel. An arena asks for the driver's version as it is made.
    CUgraphNode launch_on(int driver) {
        fake.version = driver;
        megaaot_unload(std::exchange(bundle, nullptr));
        megaaot_arena_free(arena);
        w = vector_of("w", "parameter");
        EXPECT_OK(megaaot_arena_create(MEGAAOT_ANY_SLOT, &w, 1, sizeof w, &arena));
        std::memcpy(floats(w.data), start, BYTES);
        source += " again";
        CUmodule module = load_module(cubin);
        EXPECT_OK(begin());
        return add_kernel(module, arguments);
    }

    const CUgraphNode_st &loaded() { return fake.executables.back().graph.nodes.back(); }

    void *pointer = nullptr;
    void *arguments[3] = {static_cast<void *>(&pointer), static_cast<void *>(&pointer),
                          static_cast<void *>(&pointer)};
};

// As the first word of the union.
CUlaunchAttributeValue word(int value) {
    CUlaunchAttributeValue made = {};
    made.priority = value;
    return made;
}

TEST_F(Attributes, APriorityIsKeptAndUsed) {
    launch_on(13000)->attributes[CU_LAUNCH_ATTRIBUTE_PRIORITY].priority = -3;
    ASSERT_OK(finish());
    ASSERT_OK(load());
    EXPECT_EQ(loaded().attributes.at(CU_LAUNCH_ATTRIBUTE_PRIORITY).priority, -3);
    EXPECT_EQ(fake.executables.back().flags, CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
}

TEST_F(Attributes, HintsAreDroppedAndTheGraphTakesItsStreamsPriority) {
    CUgraphNode node = launch_on(13000);
    node->attributes[CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW].accessPolicyWindow.num_bytes = 64;
    node->attributes[CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = word(50);
    node->attributes[CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING] = word(1);
    ASSERT_OK(finish());
    ASSERT_OK(load());
    EXPECT_TRUE(loaded().attributes.empty());
    EXPECT_EQ(fake.executables.back().flags, 0U);
}

TEST_F(Attributes, AClusterSizeThatTheFunctionWasGivenGoesWithTheLaunch) {
    launch_on(13000)->kernel.func->attributes = {{CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 2},
                                                 {CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT, 1},
                                                 {CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH, 1}};
    ASSERT_OK(finish());
    ASSERT_OK(load());
    const auto size = loaded().attributes.at(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim;
    EXPECT_EQ((std::vector<unsigned>{size.x, size.y, size.z}), (std::vector<unsigned>{2, 1, 1}));
}

TEST_F(Attributes, WhatAModeAllowsALaunchItsKernelIsAllowed) {
    launch_on(13020)->attributes = {{17, word(2)}, {18, word(2)}};
    ASSERT_OK(finish());
    ASSERT_OK(load());
    const std::map<int, int> &allowed = loaded().kernel.func->attributes;
    EXPECT_EQ(allowed.at(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED), 1);
    EXPECT_EQ(allowed.at(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES), 128);
    launch_on(13050)->attributes[18] = word(3);
    expect_refused("node 2: it has the shared memory mode 3");
}

TEST_F(Attributes, ANodeThatTheGpuCanUpdateIsRefused) {
    launch_on(13000)->attributes[CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE] = word(1);
    expect_refused("it is device-updatable");
}

TEST_F(Attributes, OneOfALaterDriverIsRefusedUnlessItIsAtItsDefault) {
    fake.later_attributes[23] = word(7);
    launch_on(13060);
    ASSERT_OK(finish());
    launch_on(13060)->attributes[23] = word(0);
    expect_refused("launch attribute 23, which this megaaot doesn't know");
}

TEST_F(Attributes, AnotherContextIsRefusedUnlessItHasTheSameMultiprocessors) {
    CUctx_st whole = {}, green = {0, 16}, elsewhere = {1, 0};
    launch_on(13000)->kernel.ctx = &whole;
    ASSERT_OK(finish());
    launch_on(13000)->kernel.ctx = &green;
    expect_refused(
        "a context with 16 multiprocessors, such as a green one, and the step's has 132");
    launch_on(13000)->kernel.ctx = &elsewhere;
    expect_refused("it runs on GPU 1, and the state is on GPU 0");
}

TEST_F(Attributes, AStateInAGreenContextIsRefused) {
    CUcontext own = nullptr;
    ASSERT_EQ(cuCtxGetCurrent(&own), CUDA_SUCCESS);
    own->sm_count = 16;
    launch_on(13000)->kernel.ctx = own;
    expect_refused("the state is in a context with 16 of the GPU's 132 multiprocessors");
    own->sm_count = 0;
}

} // namespace
