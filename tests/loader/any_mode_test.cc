// What the graph modes must do on the fake driver and on a real one alike.
#include <algorithm>

#include "tests/loader/matmul_fixture.h"

namespace {

class AnyMode : public LoadingTest, public testing::WithParamInterface<const char *> {
protected:
    static Node memset_node(const Memset &fill) {
        Node node = {};
        node.kind = NODE_MEMSET;
        node.memset = fill;
        return node;
    }

    static Node copy_node(const Copy &copy) {
        Node node = {};
        node.kind = NODE_COPY;
        node.copy = copy;
        return node;
    }

    // Each node follows the one before.
    void make_chain(Plan &plan, const std::vector<Node> &nodes, const std::vector<Block> &blocks) {
        std::vector<Edge> edges;
        for (uint32_t i = 1; i < nodes.size(); i++) edges.push_back({i - 1, i, EDGE_PLAIN});
        Graph &graph = plan.graphs[0] = {};
        graph.name = "step";
        graph.nodes = in_pool(nodes);
        graph.node_count = nodes.size();
        graph.edges = in_pool(edges);
        graph.edge_count = edges.size();
        graph.blocks = in_pool(blocks);
        graph.block_count = blocks.size();
    }

    megaaot_status load_in_mode() {
        megaaot_request_option(request, "graphs", GetParam());
        return load();
    }
};

TEST_P(AnyMode, EveryShapeOfMemsetAndCopyLandsWhereThePlanSays) {
    std::vector<uint8_t> expected(2560);
    ask_edited("regression", [&](Plan &plan) {
        std::vector<Node> nodes;
        size_t at = 4;
        for (const uint32_t size : {1, 2, 4}) {
            for (const uint64_t height : {1, 3}) {
                const uint32_t value = 0x04030201U >> (32 - 8 * size);
                nodes.push_back(
                    memset_node({tensor_address(plan, "w", at), value, size, 5, height, 32}));
                for (size_t i = 0; i < height * 5 * size; i++)
                    expected[at + i / 5 / size * 32 + i % (size_t{5} * size)] =
                        static_cast<uint8_t>(value >> (8 * (i % size)));
                at += 128;
            }
        }
        const Address first = tensor_address(plan, "w");
        nodes.push_back(
            copy_node({{tensor_address(plan, "w", 768), 768, 1}, {first, 768, 1}, 768, 1, 1}));
        std::copy_n(expected.begin(), 768, expected.begin() + 768);
        nodes.push_back(
            copy_node({{tensor_address(plan, "w", 1600), 16, 3}, {first, 32, 4}, 12, 2, 6}));
        for (size_t row = 0; row < 12; row++)
            std::copy_n(&expected[(row / 2 * 4 + row % 2) * 32], 12,
                        &expected[1600 + (row / 2 * 3 + row % 2) * 16]);
        make_chain(plan, nodes, {{"first", 1, 2}, {"second", 5, 2}});
    });
    ASSERT_OK(load_in_mode());
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<uint8_t>("w"), expected);
}

TEST_P(AnyMode, AMatmulUsesTheResultOfOneInAnEarlierBlock) {
    const Matmul first =
        with_parts({8, 8, 8, 1, TYPE_F32, TYPE_F32, {}, ACTIVATION_NONE, 1, {}}, {});
    Matmul second = first;
    second.operands[MATMUL_A] = first.operands[MATMUL_RESULT];
    second.operands[MATMUL_RESULT] = first.operands[MATMUL_A];
    ask_edited("regression", [&](Plan &plan) {
        fill_with_matmuls(&pool, plan, {first, second});
        make_chain(plan, {plan.graphs[0].nodes, plan.graphs[0].nodes + 2}, {{"second", 1, 1}});
    });
    ASSERT_OK(load_in_mode());
    std::vector<float> values(matmul_tensor_bytes / 4, 1);
    for (const int part : {MATMUL_A, MATMUL_B}) put(tensor_for(part).c_str(), values);
    ASSERT_OK(launch("step"));
    std::fill_n(values.begin(), 64, 64);
    EXPECT_EQ(get<float>(tensor_for(MATMUL_A).c_str()), values);
}

TEST_P(AnyMode, TheTrainersWorkComesBetweenTheBlocks) {
    // Each block moves the first word along.
    ask_edited("regression", [&](Plan &plan) {
        const auto move_to = [&](uint64_t at) {
            return copy_node({{tensor_address(plan, "w", at), 4, 1},
                              {tensor_address(plan, "w"), 4, 1},
                              4,
                              1,
                              1});
        };
        make_chain(plan, {move_to(4), move_to(8), move_to(12)}, {{"middle", 1, 1}});
    });
    ASSERT_OK(load_in_mode());
    megaaot_graph *step;
    ASSERT_OK(megaaot_find_graph(bundle, "step", &step));
    if (std::string(GetParam()) == "whole") {
        EXPECT_STREQ(megaaot_block_name(step, 0), "");
        EXPECT_FAILURE(megaaot_launch_block(step, 0, nullptr), MEGAAOT_INVALID,
                       "'step' was loaded whole");
        return;
    }
    std::vector<std::string> names;
    for (unsigned i = 0; const char *name = megaaot_block_name(step, i); i++) {
        names.emplace_back(name);
        ASSERT_EQ(device.driver.cuMemsetD32Async(address_of("w"), 10 + i, 1, nullptr), 0);
        ASSERT_OK(megaaot_launch_block(step, i, nullptr));
    }
    EXPECT_EQ(names, (std::vector<std::string>{"", "middle", ""}));
    std::vector<int> expected = {12, 10, 11, 12};
    expected.resize(640);
    EXPECT_EQ(get<int>("w"), expected);
}

INSTANTIATE_TEST_SUITE_P(Graphs, AnyMode, testing::Values("whole", "block", "off"),
                         [](const auto &given) { return std::string(given.param); });

} // namespace
