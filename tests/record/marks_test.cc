// Buckets, marks and splicing. tests/ranks records a marked step from start to end.
#include <dlfcn.h>

#include <numeric>
#include <random>
#include <set>

#include "tests/loader/fake_fixture.h"

extern "C" {
#include "aot/record/collectives/marks.h"
#include "bundle/lanes.h"
}

TEST(PackBuckets, FollowsEitherRule) {
    const auto pack = [](std::vector<megaaot_gradient> gradients, size_t alignment,
                         int close_after) {
        std::string places;
        EXPECT_OK(megaaot_pack_buckets(gradients.data(), gradients.size(), sizeof(megaaot_gradient),
                                       64, alignment, close_after));
        for (const megaaot_gradient &gradient : gradients)
            places += std::to_string(gradient.bucket) + "+" + std::to_string(gradient.offset) + " ";
        return places;
    };
    const megaaot_gradient large = {"f32", 48, 9, 9}, small = {"f32", 4, 9, 9},
                           half = {"bf16", 2, 9, 9};
    EXPECT_EQ(pack({large, large, large}, 0, false), "0+0 1+0 2+0 ");
    EXPECT_EQ(pack({large, large, large}, 0, true), "0+0 0+48 1+0 ");
    EXPECT_EQ(pack({small, half, small}, 16, false), "1+0 0+0 1+16 ");
    megaaot_gradient wrong = {"f33", 4, 0, 0};
    EXPECT_FAILURE(megaaot_pack_buckets(&wrong, 1, sizeof wrong, 0, 0, 0), MEGAAOT_INVALID,
                   "there is no type 'f33'");
    EXPECT_FAILURE(megaaot_pack_buckets(&wrong, 1, sizeof wrong, 0, 3, 0), MEGAAOT_INVALID,
                   "a power of two");
}

// Each letter is a node: k a kernel, r a mark of readiness, j a join. a and b are collectives in
// their streams, on groups of those names, and A is a mark of readiness on the first.
class Splicing : public PoolTest {
protected:
    static constexpr CUdeviceptr WORD = 0x1000;

    static Mark mark_of(char letter, uint64_t count) {
        Mark mark = {letter == 'j'                    ? MARK_JOIN
                     : letter == 'r' || letter == 'A' ? MARK_BESIDE
                                                      : MARK_IN_STREAM,
                     {0, WORLD, {}, {}, count, TYPE_F32},
                     "it"};
        if (letter == 'j' || letter == 'r') return mark;
        mark.collective.ranks = 2;
        mark.collective.group = {letter == 'b' ? "b" : "a", 2, 1, {{2, 1}}};
        return mark;
    }

    // A kernel, or a collective's count, is labelled with its first place plus one.
    void splice(const std::string &letters, std::vector<Edge> edges) {
        std::vector<Node> nodes(letters.size());
        std::vector<Mark> made;
        for (uint32_t i = 0; i < letters.size(); i++) {
            nodes[i].launch.kernel = i + 1;
            if (letters[i] == 'k') continue;
            made.push_back(mark_of(letters[i], i + 1));
            nodes[i].kind = NODE_MEMSET;
            nodes[i].memset = {
                {ADDRESS_NULL, 0, WORD}, static_cast<uint32_t>(made.size()), 4, 1, 1, 0};
        }
        Marks marks = {};
        marks.word = WORD;
        marks.items = made.data();
        marks.count = made.size();
        graph = {};
        graph.name = "step";
        graph.nodes = nodes.data();
        graph.node_count = nodes.size();
        graph.edges = edges.data();
        graph.edge_count = edges.size();
        plan = {};
        plan.graphs = &graph;
        plan.graph_count = 1;
        ASSERT_OK(marks_splice(&marks, &pool, &plan));
        PlanLanes lanes = {};
        ASSERT_OK(lanes_check_order(&pool, &lanes, &graph));
        for (size_t i = 0; i < letters.size(); i++) {
            Collective collective = {};
            const bool is_collective = letters[i] != 'k' && letters[i] != 'j';
            if (is_collective) {
                ASSERT_OK(collective_from_node(&pool, &graph.nodes[i], &collective));
            }
            ASSERT_EQ(is_collective       ? collective.count
                      : letters[i] == 'k' ? graph.nodes[i].launch.kernel
                                          : (graph.nodes[i].kind == NODE_EMPTY) * (i + 1),
                      i + 1);
        }
        spliced.assign(graph.edges, graph.edges + graph.edge_count);
    }

    std::string shown() const {
        std::string text;
        for (const Edge &edge : spliced)
            text +=
                std::to_string(edge.from) + (edge.kind ? "~" : ">") + std::to_string(edge.to) + " ";
        return text;
    }

    static std::vector<std::set<uint32_t>> ancestors(size_t count, const std::vector<Edge> &edges) {
        std::vector<std::set<uint32_t>> of(count);
        for (const Edge &edge : edges) {
            of[edge.to].insert(edge.from);
            of[edge.to].insert(of[edge.from].begin(), of[edge.from].end());
        }
        return of;
    }

    Graph graph = {};
    Plan plan = {};
    std::vector<Edge> spliced;
};

TEST_F(Splicing, CollectivesRunBesideTheStepUntilTheJoin) {
    splice("krkrrkjk",
           {{0, 1, 0}, {1, 2, 0}, {2, 3, 0}, {3, 4, 0}, {4, 5, 0}, {5, 6, 0}, {6, 7, 0}});
    EXPECT_EQ(shown(), "0>1 0>2 1>3 2>3 2>4 3>4 2>5 4>6 5>6 6>7 ");
    EXPECT_STREQ(plan.notes[0].text, "collective 0 of step holds: it\ncollective 1 of step holds: "
                                     "it\ncollective 2 of step holds: it\n");
}

TEST_F(Splicing, ACollectiveInAStreamHasThatStreamsEdgesAndItsGroupsOrder) {
    splice("kabakk", {{0, 1, 0}, {0, 2, 0}, {0, 3, 0}, {2, 4, 0}, {1, 5, 0}, {3, 5, 0}});
    EXPECT_EQ(shown(), "0>1 0>2 0>3 1>3 2>4 1>5 3>5 ");
}

TEST_F(Splicing, AJoinWaitsForEveryGroup) {
    splice("Arjk", {{0, 1, 0}, {1, 2, 0}, {2, 3, 0}});
    EXPECT_EQ(shown(), "0>2 1>2 2>3 ");
}

TEST_F(Splicing, AProgrammaticEdgeStaysOnlyWhereNoMarkStood) {
    splice("kkrkk", {{0, 1, 1}, {1, 2, 1}, {1, 3, 1}, {2, 3, 1}, {3, 4, 1}});
    EXPECT_EQ(shown(), "0~1 1>2 1>3 3~4 ");
}

TEST_F(Splicing, AMarkMayStartOrEndTheGraph) {
    splice("rk", {{0, 1, 0}});
    EXPECT_EQ(shown(), "");
    splice("rjkr", {{0, 1, 0}, {1, 2, 0}, {2, 3, 0}});
    EXPECT_EQ(shown(), "0>1 1>2 0>3 2>3 ");
}

TEST_F(Splicing, NoOrderIsLostAndOnlyJoinsWaitForCollectives) {
    std::mt19937 random(1);
    for (int round = 0; round < 300 && !HasFailure(); round++) {
        std::string letters = "r";
        std::vector<Edge> edges;
        for (uint32_t to = 1; to < 24; to++) {
            letters += "kkkkrrj"[random() % 7];
            for (uint32_t from = to < 4 ? 0 : to - 4; from < to; from++)
                if (random() % 3 == 0) edges.push_back({from, to, EDGE_PLAIN});
        }
        splice(letters, edges);
        const auto before = ancestors(24, edges), after = ancestors(24, spliced);
        for (uint32_t to = 0; to < 24; to++) {
            for (uint32_t from = 0; from < to; from++) {
                const bool is_needed =
                    letters[from] == 'r' ? letters[to] != 'k' : before[to].count(from);
                EXPECT_TRUE(!is_needed || after[to].count(from))
                    << round << ": " << from << ">" << to;
            }
        }
        for (const Edge &edge : spliced)
            EXPECT_FALSE(letters[edge.from] == 'r' && letters[edge.to] == 'k') << round;
    }
}

class Marking : public FakeLoadingTest {
protected:
    void SetUp() override {
        FakeLoadingTest::SetUp();
        setenv("MEGAAOT_CACHE", path("cache").c_str(), 1);
        ASSERT_NE(dlopen("tests/fake/libcupti.so.13", RTLD_NOW), nullptr) << dlerror();
        ASSERT_OK(megaaot_watch_modules());
        ASSERT_OK(megaaot_arena_create(0, &w, 1, sizeof w, &arena));
        megaaot_request_from_arena("marked", "source", 6, arena, &request);
    }

    void TearDown() override {
        megaaot_record_free(recording);
        megaaot_arena_free(arena);
        megaaot_stop_watching();
        FakeLoadingTest::TearDown();
    }

    void begin() {
        megaaot_record_free(recording);
        ASSERT_OK(megaaot_record_begin(request, arena, &recording));
    }

    megaaot_tensor w = {"w", "parameter", "f32", 0, nullptr, nullptr, nullptr, 0};
    megaaot_arena *arena = nullptr;
    megaaot_recording *recording = nullptr;
    CUgraph_st graph;
    CUstream_st capturing = {&graph, {}};
};

TEST_F(Marking, ABadMarkIsRefusedAndSpoilsTheRecording) {
    static const int two[] = {2, 2}, one[] = {1, 1};
    static const uint64_t counts[] = {1, 1};
    const megaaot_group pair = {"pair", 4, 1, two, one}, odd = {"odd", 3, 1, two, one},
                        twice = {"twice", 4, 2, two, one};
    const megaaot_message far = {1, 2, 0, w.data, 4};
    char *data = static_cast<char *>(w.data);
    const auto with = [&](const char *operation,
                          const std::function<void(megaaot_collective &)> &edit) {
        megaaot_collective made = {operation, "f32",     data, 16,   nullptr,
                                   nullptr,   data + 64, 16,   &pair};
        edit(made);
        return made;
    };
#define WITH(operation, edit) with(operation, [&](megaaot_collective &it) { (edit); })
    const std::pair<megaaot_collective, const char *> cases[] = {
        {{"avg", "f32", w.data, 4}, "there is no operation 'avg'"},
        {{"sum", "i16", w.data, 4}, "can't reduce i16"},
        {{"sum", "f32", w.data, 6}, "6 bytes are not a whole number of f32"},
        {{"sum", "f32", w.data, 4, "a b"}, "can't name a communicator"},
        {{"sum", "f32", w.data, 4 << 20}, "must all lie in the arena"},
        {{"sum", "f32", allocate(4), 4}, "must all lie in the arena"},
        {WITH("sum", it.source = allocate(16)), "must all lie in the arena"},
        {WITH("sum", it.source_bytes = 8), "can't read 8 bytes and write 16; give both one size"},
        {WITH("sum", it.source = data + 4), "writes over part of what it reads"},
        {WITH("sum", it.reduction = "max"), "'sum' takes no reduction"},
        {WITH("sum", it.root = 1), "takes no root"},
        {WITH("sum", it.factor = 2), "takes no factor"},
        {WITH("sum", it.ranks = 4), "is for 4 ranks, and its group 'pair' has 2"},
        {WITH("sum", it.group = &odd), "doesn't fit a mesh of 3"},
        {WITH("sum", it.group = &twice), "axes 0 and 1 of group 'twice' overlap"},
        {WITH("broadcast", it.root = -1), "no such rank"},
        {WITH("all_gather", it.group = nullptr), "give `group` or `ranks`"},
        {WITH("all_gather", it.source_bytes = 16), "the whole must be 2 times the piece"},
        {WITH("all_to_all", it.bytes = it.source_bytes = 12), "the same 2 equal pieces"},
        {WITH("all_to_all", it.send_counts = counts), "both send_counts and receive_counts"},
        {WITH("all_to_all", it.send_counts = it.receive_counts = counts),
         "add up to the 4 elements"},
        {WITH("send_receive", it.messages = &far), "takes no data or source"},
        {WITH("send_receive", (it = {"send_receive", "f32"}, it.ranks = 2, it.messages = &far,
                               it.message_count = 1)),
         "names rank 2, and there are only 2"},
    };
    for (const auto &[collective, cause] : cases) {
        begin();
        EXPECT_FAILURE(megaaot_mark_ready(recording, &collective, sizeof collective, &capturing),
                       MEGAAOT_INVALID, cause);
        EXPECT_FAILURE(megaaot_record_graph(recording, "step", &graph), MEGAAOT_INVALID, cause);
    }
}

TEST_F(Marking, TheFirstVersionOfTheStructIsStillTaken) {
    megaaot_collective sum = {"sum", "f32", w.data, 4};
    sum.root = 7; // which such a caller doesn't have
    begin();
    EXPECT_OK(
        megaaot_mark_ready(recording, &sum, offsetof(megaaot_collective, source), &capturing));
    EXPECT_FAILURE(megaaot_mark_ready(recording, &sum, sizeof sum - 1, &capturing), MEGAAOT_INVALID,
                   "collective_size must be");
}

TEST_F(Marking, AStandInWritesAllOfTheResultFromTheSource) {
    using Bytes = std::vector<uint8_t>;
    auto *data = static_cast<uint8_t *>(w.data);
    const auto after = [&](megaaot_collective collective) {
        uint8_t *held = fake.bytes_at(reinterpret_cast<CUdeviceptr>(data), 10);
        std::iota(held, held + 10, 10);
        collective.ranks = 3;
        EXPECT_OK(megaaot_stand_in(&collective, sizeof collective, nullptr));
        return Bytes(held, held + 10);
    };
    const auto passing = [](const std::vector<megaaot_message> &messages) {
        megaaot_collective collective = {"send_receive", "u8"};
        collective.messages = messages.data();
        collective.message_count = messages.size();
        return collective;
    };
    EXPECT_EQ(after({"average", "u8", data, 2, nullptr, nullptr, data + 8, 2}),
              (Bytes{18, 19, 12, 13, 14, 15, 16, 17, 18, 19}));
    EXPECT_EQ(after({"all_gather", "u8", data, 6, nullptr, nullptr, data + 4, 2}),
              (Bytes{14, 15, 14, 15, 14, 15, 16, 17, 18, 19}));
    EXPECT_EQ(after({"reduce_scatter", "u8", data, 2, nullptr, nullptr, data + 4, 6}),
              (Bytes{14, 15, 12, 13, 14, 15, 16, 17, 18, 19}));
    EXPECT_EQ(after(passing({{0, 1, 0, data, 5},
                             {0, 2, 0, data + 5, 1},
                             {0, 2, 0, data + 6, 1},
                             {1, 1, 0, data + 7, 2},
                             {1, -1, 1, data + 9, 1}})),
              (Bytes{17, 18, 17, 18, 17, 19, 17, 17, 18, 19}));
    EXPECT_EQ(after(passing({{0, 1, 0, data + 1, 2}})),
              (Bytes{10, 0, 0, 13, 14, 15, 16, 17, 18, 19}));
}

TEST_F(Marking, TheArenaIsSharedAsFarAsTheDeviceLets) {
    const auto created = [this] {
        begin();
        EXPECT_OK(megaaot_arena_release_scratch(arena));
        EXPECT_NE(megaaot_scratch_alloc(1, 0, nullptr), nullptr) << megaaot_last_error();
        return std::pair<int, int>(fake.last_created.requestedHandleTypes,
                                   fake.last_created.allocFlags.gpuDirectRDMACapable);
    };
    const int file = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, fabric = CU_MEM_HANDLE_TYPE_FABRIC;
    EXPECT_EQ(created(), std::pair(file | fabric, 1));
    fake.refused_handle_types = fabric;
    EXPECT_EQ(created(), std::pair(file, 1));
    fake.refused_handle_types = file | fabric;
    EXPECT_EQ(created(), std::pair(0, 0));
    fake.refused_handle_types = 0;
    fake.shares_memory = false;
    EXPECT_EQ(created(), std::pair(0, 0));
}

TEST_F(Marking, NcclsOwnNodesAreRefusedWithAdvice) {
    CUfunc_st function = {nullptr, "_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL", {}};
    graph.nodes.emplace_back().type = CU_GRAPH_NODE_TYPE_WAIT_EVENT;
    graph.nodes.emplace_back().type = CU_GRAPH_NODE_TYPE_KERNEL;
    graph.nodes.back().kernel.func = &function;
    begin();
    EXPECT_FAILURE(megaaot_record_graph(recording, "step", &graph), MEGAAOT_INVALID,
                   "pass data_parallel=True; in C, use megaaot_mark_collective");
}
