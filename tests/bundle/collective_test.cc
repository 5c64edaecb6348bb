#include <functional>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "bundle/collective.h"
#include "bundle/validate.h"
}

// A plan with one region of 4 KiB, and a graph of collectives and empty nodes.
class Collectives : public PoolTest {
protected:
    static Address at(uint64_t offset) { return {ADDRESS_REGION, 0, offset}; }

    static Collective gather() {
        return {COLLECTIVE_ALL_GATHER, "data", at(0), at(1024), 256, TYPE_F32, 0, 0, 3};
    }

    Node node_of(const Collective &collective) {
        Node node = {};
        EXPECT_OK(collective_to_node(&pool, &collective, &node));
        return node;
    }

    Status validate(std::vector<Node> nodes, std::vector<Edge> edges = {}) {
        Region region = {REGION_MOVABLE, 0, "", 0, 4096};
        Graph graph = {};
        graph.name = "step";
        graph.nodes = nodes.data();
        graph.node_count = nodes.size();
        graph.edges = edges.data();
        graph.edge_count = edges.size();
        Plan plan = {};
        plan.regions = &region;
        plan.graphs = &graph;
        plan.region_count = plan.graph_count = 1;
        CubinKernel *details;
        return plan_validate(&pool, &plan, {90, TARGET_PLAIN}, &details);
    }
};

TEST_F(Collectives, ANodeGivesBackWhatItWasMadeFrom) {
    const std::pair<Collective, const char *> cases[] = {
        {gather(), "all_gather of f32[256] on 'data'"},
        {{COLLECTIVE_ALL_REDUCE, WORLD, at(8), at(8), 5, TYPE_BF16, REDUCE_AVERAGE, 0, 0},
         "all_reduce (average) of bf16[5] on 'world'"},
        {{COLLECTIVE_BROADCAST, WORLD, at(0), at(16), 2, TYPE_C64, 0, 7, 0},
         "broadcast (from rank 7) of c64[2] on 'world'"},
    };
    for (const auto &[given, shown] : cases) {
        const Node node = node_of(given);
        Collective read;
        ASSERT_TRUE(node_is_collective(&node));
        ASSERT_OK(collective_from_node(&pool, &node, &read));
        EXPECT_STREQ(collective_show(&pool, &read), shown);
        EXPECT_EQ(std::tie(read.from.offset, read.to.offset, read.ranks),
                  std::tie(given.from.offset, given.to.offset, given.ranks));
        EXPECT_OK(validate({node}));
    }
}

TEST_F(Collectives, EachRuleIsEnforced) {
#define RULE(edit, cause)                                                                          \
    {                                                                                              \
        [](Collective &it) { (edit); }, cause                                                      \
    }
    const std::pair<std::function<void(Collective &)>, const char *> rules[] = {
        RULE(it.communicator = "a b", "can't name a communicator"),
        RULE(it.communicator = "", "can't name a communicator"),
        RULE(it.ranks = 0, "add the dim data_size"),
        RULE(it.count = 0, "can't take 0 elements"),
        RULE(it.count = UINT64_MAX / 4, "can't take"),
        RULE(it.root = 3, "no such rank"),
        RULE(it.to.offset = 1020, "writes over part of what it reads"),
        RULE(it.to.offset = 0, "writes over part of what it reads"),
        RULE(it.to.offset = 1026, "inside an element"),
        RULE((it.kind = COLLECTIVE_ALL_REDUCE, it.type = TYPE_I16), "can't reduce i16"),
    };
    for (const auto &[edit, cause] : rules) {
        Collective collective = gather();
        edit(collective);
        EXPECT_FAILURE(collective_check(&collective), STATUS_INVALID, cause);
    }
}

TEST_F(Collectives, EveryRanksPieceMustFit) {
    Collective collective = gather();
    collective.ranks = 4;
    EXPECT_FAILURE(validate({node_of(collective)}), STATUS_CORRUPT, "node 0: an access");
    collective.kind = COLLECTIVE_REDUCE_SCATTER;
    std::swap(collective.from, collective.to);
    EXPECT_FAILURE(validate({node_of(collective)}), STATUS_CORRUPT, "node 0: an access");
}

TEST_F(Collectives, AMalformedArgumentIsRefused) {
    for (size_t i = 2; i < 8; i++) {
        for (const char *value : {"-1", "true", "\"?\""}) {
            const Node node = node_of(gather());
            node.call.arguments[i].value = value;
            EXPECT_EQ(validate({node}), STATUS_CORRUPT) << i << " " << value;
        }
    }
}

TEST_F(Collectives, EdgesMustPutThemInOneOrder) {
    Node empty = {};
    empty.kind = NODE_EMPTY;
    const Node call = node_of(gather());
    EXPECT_OK(validate({call, empty, call, call}, {{0, 1, 0}, {1, 2, 0}, {2, 3, 0}}));
    EXPECT_FAILURE(validate({empty, call, call}, {{0, 1, 0}, {0, 2, 0}}), STATUS_CORRUPT,
                   "no edge orders the collectives at nodes 1 and 2");
    EXPECT_FAILURE(validate({call, empty, call, call}, {{0, 1, 0}, {1, 2, 0}, {1, 3, 0}}),
                   STATUS_CORRUPT, "nodes 2 and 3");
}
