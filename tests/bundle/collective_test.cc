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

    static Collective on(const char *group, uint32_t stride = 1) {
        Collective collective = gather();
        collective.group = {group, 6, 1, {{3, stride}}};
        return collective;
    }

    static Collective passing(std::vector<Message> &messages, uint32_t ranks = 2) {
        Collective collective = {COLLECTIVE_SEND_RECEIVE, WORLD, {}, {}, 0, TYPE_U8, 0, 0, ranks};
        collective.messages = messages.data();
        collective.message_count = messages.size();
        return collective;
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
        RULE(it.from.offset = 1028, "writes over part of what it reads"),
        RULE((it.kind = COLLECTIVE_ALL_TO_ALL, it.to = it.from), "writes over part"),
        RULE((it.group = {"a b", 3, 1, {{3, 1}}}), "can't name a group"),
        RULE((it.group = {"g", 6, 1, {{2, 1}}}), "is for 3 ranks, and its group 'g' has 2"),
        RULE((it.group = {"g", 6, 1, {{3, 0}}}), "doesn't fit a mesh of 6"),
        RULE((it.group = {"g", 6, 0}), "must have from 1 to 8 axes"),
        RULE((it.kind = COLLECTIVE_ALL_REDUCE, it.type = TYPE_BOOL, it.reduction = REDUCE_AVERAGE),
             "can't average bool"),
        RULE((it.kind = COLLECTIVE_ALL_REDUCE, it.type = TYPE_I32,
              it.reduction = REDUCE_PREMULTIPLIED_SUM),
             "can't be of i32"),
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

TEST_F(Collectives, OnlyThoseOfOneGroupNeedAnOrder) {
    const Node a = node_of(on("a")), b = node_of(on("b")), all = node_of(gather());
    EXPECT_OK(validate({a, b, all, a}, {{0, 3, 0}}));
    EXPECT_FAILURE(validate({a, b, a}, {{1, 2, 0}}), STATUS_CORRUPT, "nodes 0 and 2");
    EXPECT_FAILURE(validate({a, node_of(on("a", 2))}, {{0, 1, 0}}), STATUS_CORRUPT,
                   "two different groups are named 'a'");
    std::vector<Node> many(RANK_GROUPS_MAX + 1);
    for (size_t i = 0; i < many.size(); i++) many[i] = node_of(on(pool_format(&pool, "g%zu", i)));
    EXPECT_FAILURE(validate(many), STATUS_CORRUPT, "at most 32 groups");
}

// A loader that knows only the first prefix takes the second for a call that needs an upgrade.
TEST_F(Collectives, WhatTheFirstLoadersCouldNotRunHasANameThatTheyDontKnow) {
    const Collective sum = {COLLECTIVE_ALL_REDUCE, WORLD, at(0), at(2048), 1, TYPE_F32, 0, 0, 3};
    std::vector<Collective> later(6, sum);
    later[0] = on("a");
    later[1] = gather(), later[1].from = at(2048);
    later[2].kind = COLLECTIVE_ALL_TO_ALL;
    later[3].type = TYPE_BOOL;
    later[4].type = TYPE_F8E5M2;
    later[5].reduction = REDUCE_PREMULTIPLIED_SUM;
    EXPECT_STREQ(node_of(sum).call.function, "collective.all_reduce");
    EXPECT_EQ(node_of(sum).call.argument_count, 8U);
    for (const Collective &collective : later) {
        Node node = node_of(collective);
        const std::string name = collective_names[collective.kind], first = "collective." + name;
        EXPECT_EQ(node.call.function, "collective2." + name);
        EXPECT_OK(validate({node}));
        node.call.function = first.c_str();
        EXPECT_FAILURE(validate({node}), STATUS_CORRUPT, "has the arguments of collective2.");
    }
}

TEST_F(Collectives, MessagesMustFitAndOnlySendsMayShareMemory) {
    const auto check = [this](std::vector<Message> messages, uint32_t ranks = 2) {
        const Collective collective = passing(messages, ranks);
        const Status status = collective_check(&collective);
        return status ? status : validate({node_of(collective)});
    };
    const Message send = {true, false, 0, at(0), 64}, within = {true, true, 0, at(8), 8};
    EXPECT_OK(check({}));
    EXPECT_OK(check({{false, false, 1, at(64), 8}, within, send}));
    EXPECT_FAILURE(check({{false, false, 1, at(63), 8}, within, send}), STATUS_INVALID,
                   "writes over");
    EXPECT_FAILURE(check({{false, false, 1, at(4090), 8}}), STATUS_CORRUPT, "reaches past");
    EXPECT_FAILURE(check({{false, false, 1, at(0), 0}}), STATUS_INVALID, "can't be 0 bytes");
    EXPECT_OK(check({within, {false, false, 0, at(64), 8}}, 1));
    EXPECT_FAILURE(check({send, {false, false, 0, at(64), 8}}, 1), STATUS_INVALID, "of its size");
    EXPECT_FAILURE(check({send}, 1), STATUS_INVALID, "needs a receive");
}

TEST_F(Collectives, ALaterArgumentThatIsMalformedOrMissingIsRefused) {
    std::vector<Message> messages = {{true, true, 1, at(0), 8}};
    Collective collective = passing(messages, 3);
    collective.group = on("a").group;
    for (size_t i = 0; i < node_of(collective).call.argument_count; i++) {
        Node node = node_of(collective);
        node.call.arguments[i].value = "-1";
        EXPECT_EQ(validate({node}), STATUS_CORRUPT) << i;
        node = node_of(collective);
        node.call.argument_count = i;
        // It is whole before its group, and before its message.
        EXPECT_EQ(validate({node}), i == 6 || i == 10 ? STATUS_OK : STATUS_CORRUPT) << i;
    }
}
