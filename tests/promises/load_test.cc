// The golden bundles load from both golden caches, and give the fake driver what they always did.
#include <cstring>

#include "megaaot_aot.h"
#include "tests/loader/fake_fixture.h"

#define GOLDEN "tests/promises/golden/"

// The parameter says which tier holds the bundle.
class Golden : public FakeLoadingTest, public testing::WithParamInterface<std::string> {
protected:
    void ask_golden(const std::string &program) {
        if (GetParam() == "local") write("cache/data.mdb", read_file(GOLDEN "local/data.mdb"));
        megaaot_request_from_lock((GOLDEN + program + ".lock").c_str(), &request);
        megaaot_request_option(request, "cache", path("cache").c_str());
        megaaot_request_option(request, "shared", GetParam() == "shared" ? GOLDEN "shared" : "");
        megaaot_request_option(request, "trusted_keys", GOLDEN "golden.key.pub");
    }

    template <class T> static T argument(const CUgraphNode_st &node, size_t offset) {
        T value;
        EXPECT_LE(offset + sizeof value, node.arguments.size());
        std::memcpy(&value, &node.arguments.at(offset), sizeof value);
        return value;
    }
};

TEST_P(Golden, TheManifestsBundleComputesWhatItDid) {
    // The fake multiplies matrices and copies, and this does the kernel's work.
    fake.run_kernel = [&](const CUgraphNode_st &node) {
        ASSERT_EQ(node.symbol, "scale");
        ASSERT_EQ(node.kernel.blockDimX, 256U);
        const size_t length = argument<int>(node, 20);
        const auto floats = [&](size_t offset) {
            return reinterpret_cast<float *>(
                fake.bytes_at(argument<CUdeviceptr>(node, offset), 4 * length));
        };
        for (size_t i = 0; i < length; i++)
            floats(8)[i] += argument<float>(node, 16) * floats(0)[i];
    };
    ask_golden("layers");
    megaaot_communicator *alone;
    ASSERT_OK(megaaot_communicator_from_id(nullptr, 0, 1, 0, &alone));
    megaaot_request_communicator(request, "world", alone);
    megaaot_communicator_free(alone);
    ASSERT_OK(load());
    const auto all = [](float value) { return std::vector<float>(256, value); };
    put("x", all(3));
    put("blocks.0.w", all(1));
    put("blocks.1.w", all(2));
    put("loss", std::vector<float>{9});
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("blocks.0.dw"), all(0.5F * 16 * 3));
    EXPECT_EQ(get<float>("blocks.1.dw"), all(0.5F * 16 * 3 * 2));
    EXPECT_EQ(get<float>("echo"), all(3));
    EXPECT_EQ(get<float>("kept"), all(3));
    EXPECT_EQ(get<float>("loss"), std::vector<float>{0});
    EXPECT_OK(launch("accumulate"));
}

TEST_P(Golden, TheRecordingComesBackAtItsAddresses) {
    ask_golden("recorded");
    ASSERT_OK(load());
    EXPECT_EQ(address_of("w"), 0x410000000000U);
    EXPECT_STREQ(megaaot_bundle_note(bundle, "about"), "a note");
    const CUgraph_st &graph = fake.executables.front().graph;
    ASSERT_EQ(graph.nodes.size(), 5U);
    const CUgraphNode_st &first = *std::next(graph.nodes.begin(), 2);
    EXPECT_EQ(first.symbol, "forward");
    EXPECT_EQ(first.kernel.gridDimX, 6U);
    EXPECT_EQ(first.kernel.sharedMemBytes, 128U);
    EXPECT_EQ(first.attributes.at(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim.x, 2U);
    EXPECT_STREQ(reinterpret_cast<char *>(fake.bytes_at(argument<CUdeviceptr>(first, 0), 11)),
                 "a constant");
    ASSERT_EQ(graph.edges.size(), 4U);
    for (const FakeEdge &edge : graph.edges)
        EXPECT_EQ(edge.data.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, edge.from == 2);

    const std::vector<float> weights = {9, 8, 7, 6}, input = {1, 2, 3, 4};
    ASSERT_OK(megaaot_write_tensor(bundle, "w", weights.data(), 16, nullptr));
    ASSERT_OK(megaaot_write_tensor(bundle, "x", input.data(), 16, nullptr));
    megaaot_set_random(bundle, 1, 100);
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("step"), weights);
    EXPECT_EQ(get<float>("w"), input);
    EXPECT_EQ(megaaot_random_offset(bundle), 112U);
}

TEST_P(Golden, AReaderFindsTheRecordingThatHasAReadList) {
    if (GetParam() == "local") write("cache/data.mdb", read_file(GOLDEN "reads/local/data.mdb"));
    Lock lock;
    ASSERT_OK(lock_read(&pool, GOLDEN "reads/recorded.lock", &lock));
    const Identity &locked = lock.bundles[0].identity;
    megaaot_request_from_revision("recorded", digest_hex(lock.revision).text, &request);
    megaaot_request_option(request, "cache", path("cache").c_str());
    megaaot_request_option(request, "shared", GetParam() == "shared" ? GOLDEN "reads/shared" : "");
    megaaot_request_option(request, "trusted_keys", GOLDEN "reads/golden.key.pub");
    megaaot_request_dim(request, "batch", 4);
    megaaot_request_int(request, "gpu.multiprocessors", device.sm_count);
    megaaot_request_int(request, "arena.slot", 1);
    megaaot_request_string(
        request, LAYOUT_FIELD,
        field_find(locked.fields, locked.field_count, LAYOUT_FIELD)->value.string);
    const auto read = [](const char *list, megaaot_request *candidate, void *) {
        EXPECT_STREQ(list, "RATE MODE");
        megaaot_request_string(candidate, "read:RATE", "0.5");
        megaaot_request_string(candidate, "read:MODE", "a \"quoted\"\nline");
        return 0;
    };
    megaaot_request_reader(request, read, nullptr);
    ASSERT_OK(load());
    EXPECT_STREQ(megaaot_bundle_key(bundle), digest_hex(lock.bundles[0].key).text);
}

TEST_P(Golden, TheRecordingThatHasStopsMissesUndoesAndPauses) {
    if (GetParam() == "local") write("cache/data.mdb", read_file(GOLDEN "stops/local/data.mdb"));
    megaaot_request_from_lock(GOLDEN "stops/recorded.lock", &request);
    megaaot_request_option(request, "cache", path("cache").c_str());
    megaaot_request_option(request, "shared", GetParam() == "shared" ? GOLDEN "stops/shared" : "");
    megaaot_request_option(request, "trusted_keys", GOLDEN "stops/golden.key.pub");
    ASSERT_OK(load());
    megaaot_graph *graph;
    ASSERT_OK(megaaot_find_graph(bundle, "step", &graph));
    const std::vector<float> weights = {9, 8, 7, 6}, assumed = {1, 2, 3, 4}, other = {1, 2, 3, 5};
    ASSERT_OK(megaaot_write_tensor(bundle, "w", weights.data(), 16, nullptr));
    ASSERT_OK(megaaot_write_tensor(bundle, "x", other.data(), 16, nullptr));
    megaaot_set_random(bundle, 1, 100);
    EXPECT_FAILURE(megaaot_launch_part(graph, 0, nullptr), MEGAAOT_MISS, "model.py:7");
    EXPECT_EQ(get<float>("w"), weights);
    ASSERT_OK(megaaot_write_tensor(bundle, "x", assumed.data(), 16, nullptr));
    ASSERT_OK(megaaot_launch_part(graph, 0, nullptr));
    EXPECT_STREQ(megaaot_pause_name(graph, 0), "the optimizer");
    ASSERT_OK(megaaot_launch_part(graph, 1, nullptr));
    EXPECT_EQ(get<float>("w"), assumed);
    EXPECT_EQ(megaaot_random_offset(bundle), 112U);
}

INSTANTIATE_TEST_SUITE_P(Tiers, Golden, testing::Values("local", "shared"),
                         [](const auto &info) { return info.param; });
