// Buckets, marks and splicing. tests/ranks records a marked step from start to end.
#include <dlfcn.h>

#include <random>
#include <set>

#include "tests/loader/fake_fixture.h"

extern "C" {
#include "aot/record/collectives/marks.h"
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

// Each letter is a node: k a kernel, r a mark of readiness, j a join.
class Splicing : public PoolTest {
protected:
    static constexpr CUdeviceptr WORD = 0x1000;

    // A kernel, or a collective's count, is labelled with its first place plus one.
    void splice(const std::string &letters, std::vector<Edge> edges) {
        std::vector<Node> nodes(letters.size());
        std::vector<Mark> made;
        for (uint32_t i = 0; i < letters.size(); i++) {
            nodes[i].launch.kernel = i + 1;
            if (letters[i] == 'k') continue;
            made.push_back({letters[i] == 'j', {0, WORLD, {}, {}, i + 1, TYPE_F32, 0, 0, 0}, "it"});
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
        ASSERT_OK(collectives_check_order(&pool, &graph));
        for (size_t i = 0; i < letters.size(); i++) {
            Collective collective = {};
            if (letters[i] == 'r') {
                ASSERT_OK(collective_from_node(&pool, &graph.nodes[i], &collective));
            }
            ASSERT_EQ(letters[i] == 'r'   ? collective.count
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
    const std::pair<megaaot_collective, const char *> cases[] = {
        {{"avg", "f32", w.data, 4, nullptr, nullptr}, "there is no operation 'avg'"},
        {{"sum", "bool", w.data, 4, nullptr, nullptr}, "can't reduce bool"},
        {{"sum", "f32", w.data, 6, nullptr, nullptr}, "6 bytes are not a whole number of f32"},
        {{"sum", "f32", w.data, 4, "a b", nullptr}, "can't name a communicator"},
        {{"sum", "f32", w.data, 4 << 20, nullptr, nullptr}, "must all lie in the arena"},
        {{"sum", "f32", allocate(4), 4, nullptr, nullptr}, "must all lie in the arena"},
    };
    for (const auto &[collective, cause] : cases) {
        begin();
        EXPECT_OK(megaaot_mark_ready(recording, &collective, sizeof collective, nullptr));
        EXPECT_FAILURE(megaaot_mark_ready(recording, &collective, sizeof collective, &capturing),
                       MEGAAOT_INVALID, cause);
        EXPECT_FAILURE(megaaot_record_graph(recording, "step", &graph), MEGAAOT_INVALID, cause);
    }
}

TEST_F(Marking, NcclsOwnNodesAreRefusedWithAdvice) {
    CUfunc_st function = {nullptr, "_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL", {}};
    graph.nodes.emplace_back().type = CU_GRAPH_NODE_TYPE_WAIT_EVENT;
    graph.nodes.emplace_back().type = CU_GRAPH_NODE_TYPE_KERNEL;
    graph.nodes.back().kernel.func = &function;
    begin();
    EXPECT_FAILURE(megaaot_record_graph(recording, "step", &graph), MEGAAOT_INVALID,
                   "pass data_parallel=True; in C, use megaaot_mark_ready");
}
