// What must hold on the fake driver and on a real one alike. It is linked into both tests.
#include <numeric>
#include <thread>

#include "tests/loader/fixture.h"

using AnyDriver = LoadingTest;

constexpr size_t W_BYTES = sizeof(float) * 10 * 64, X_BYTES = sizeof(float) * 256 * 64;

TEST_F(AnyDriver, TensorsThatAreNotBoundStartAsZeros) {
    ask_regression();
    ASSERT_OK(load());
    put("w", std::vector<float>(640, 7));
    ASSERT_OK(load());
    EXPECT_EQ(get<float>("w"), std::vector<float>(640, 0));
}

TEST_F(AnyDriver, NeitherNvrtcNorTheDriversCompilerIsMapped) {
    ask_regression();
    ASSERT_OK(load());
    ASSERT_OK(launch("step"));
    const std::string maps = read_file("/proc/self/maps");
    EXPECT_NE(maps.find("libcuda.so"), std::string::npos);
    EXPECT_EQ(maps.find("nvrtc"), std::string::npos);
    EXPECT_EQ(maps.find("ptxjitcompiler"), std::string::npos);
}

TEST_F(AnyDriver, ABindingIsChecked) {
    char *memory = allocate(X_BYTES + W_BYTES);
    std::vector<float> on_host(640);
    const struct {
        const char *name;
        void *pointer;
        size_t bytes;
        const char *cause;
    } cases[] = {
        {"w", memory, W_BYTES - 4, "it is f32[10, 64], which is 2560 bytes, not 2556"},
        {"w", memory, W_BYTES + 4, "2560 bytes, not 2564"},
        {"w", memory + 4, W_BYTES, "must be a multiple of 16"},
        {"w", on_host.data(), W_BYTES, "CUDA doesn't know this pointer"},
        {"w", memory + X_BYTES + 16, W_BYTES, "its allocation ends after 2544 of its 2560 bytes"},
        {"w", nullptr, W_BYTES, "the pointer is NULL"},
        {"label", memory, 1024, "did you mean 'labels'?"},
    };
    for (const auto &wrong : cases) {
        ask_regression();
        megaaot_request_bind(request, wrong.name, wrong.pointer, wrong.bytes);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, wrong.cause);
        EXPECT_EQ(bundle, nullptr);
    }
}

TEST_F(AnyDriver, OnlyTensorsThatNothingWritesMayOverlap) {
    char *memory = allocate(X_BYTES + W_BYTES);
    ask_regression();
    megaaot_request_bind(request, "x", memory, X_BYTES);
    megaaot_request_bind(request, "rate", memory + 4, sizeof(float));
    megaaot_request_bind(request, "w", memory + X_BYTES, W_BYTES);
    EXPECT_OK(load());
    megaaot_request_bind(request, "w", memory + X_BYTES - 16, W_BYTES);
    EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                   "'x' and 'w': they overlap, and the program writes 'w'");
    megaaot_request_bind(request, "w", memory + X_BYTES, W_BYTES);
    megaaot_request_bind(request, "rate", memory + X_BYTES + W_BYTES - 4, sizeof(float));
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "'w' and 'rate': they overlap");
}

TEST_F(AnyDriver, AThreadWithNoContextCanLaunchAndUnloadButNotLoad) {
    ask_regression();
    ASSERT_OK(load());
    std::thread([this] {
        EXPECT_OK(launch("step"));
        EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                       "this thread has no CUDA context; call cudaSetDevice");
    }).join();
}

TEST_F(AnyDriver, ThreadsLoadOneRequestTogether) {
    ask_regression();
    std::vector<std::thread> threads(8);
    for (std::thread &thread : threads) {
        thread = std::thread([this] {
            ASSERT_EQ(device.driver.cuCtxSetCurrent(device.context), CUDA_SUCCESS);
            for (int i = 0; i < 5; i++) {
                megaaot_bundle *own;
                EXPECT_OK(megaaot_load(request, &own));
                megaaot_unload(own);
            }
        });
    }
    for (std::thread &thread : threads) thread.join();
}

TEST_F(AnyDriver, CopiesMemsetsAndConstantsLandWhereThePlanSays) {
    const std::vector<float> constant = {1, 2, 3, 4};
    ask_edited("regression", [&](Plan &plan) {
        std::vector<Region> regions(plan.regions, plan.regions + plan.region_count);
        regions.push_back({REGION_MOVABLE, 0, "", 0, 16});
        const Address stored = {ADDRESS_REGION, static_cast<uint32_t>(plan.region_count++), 0};
        plan.regions = in_pool(regions);
        plan.constants =
            in_pool<Constant>({{stored, {reinterpret_cast<const uint8_t *>(constant.data()), 16}}});
        plan.constant_count = 1;
        std::vector<Node> nodes(3);
        nodes[0].kind = NODE_MEMSET;
        nodes[0].memset = {tensor_address(plan, "w", 4), 0x41000000, 4, 3, 2, 256};
        nodes[1].kind = NODE_EMPTY;
        nodes[2].kind = NODE_COPY;
        nodes[2].copy = {{tensor_address(plan, "w", 8), 256, 2}, {stored, 8, 2}, 8, 2, 1};
        Graph &graph = plan.graphs[0] = {};
        graph.name = "step";
        graph.nodes = in_pool(nodes);
        graph.node_count = 3;
        graph.edges = in_pool<Edge>({{0, 1, 0}, {1, 2, 0}});
        graph.edge_count = 2;
    });
    ASSERT_OK(load());
    ASSERT_OK(launch("step"));
    std::vector<float> expected(640);
    expected[1] = expected[65] = 8;
    std::iota(&expected[2], &expected[4], 1);
    std::iota(&expected[66], &expected[68], 3);
    EXPECT_EQ(get<float>("w"), expected);
}
