#include <bitset>
#include <random>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "aot/passes/edges.h"
}

// A step is a word, in which a small letter reads a resource and its capital writes it.
using Steps = std::vector<std::string>;

class Edges : public PoolTest {
protected:
    Graph infer(const Steps &steps) {
        std::vector<Access> items;
        for (uint32_t node = 0; node < steps.size(); node++)
            for (char letter : steps[node])
                items.push_back(
                    {node, static_cast<uint32_t>(tolower(letter) - 'a'), letter < 'a', 0});
        const Accesses accesses = {items.data(), items.size(), 26};
        Graph graph = {};
        graph.node_count = steps.size();
        EXPECT_OK(edges_infer(&pool, &accesses, &graph));
        return graph;
    }
    std::string shown(const Steps &steps) {
        const Graph graph = infer(steps);
        std::string text;
        for (size_t i = 0; i < graph.edge_count; i++)
            text +=
                pool_format(&pool, "%s%u>%u", i ? " " : "", graph.edges[i].from, graph.edges[i].to);
        return text;
    }
};

TEST_F(Edges, FollowReadsAndWrites) {
    EXPECT_EQ(shown({"A", "a"}), "0>1");
    EXPECT_EQ(shown({"a", "A"}), "0>1");
    EXPECT_EQ(shown({"A", "A"}), "0>1");
    EXPECT_EQ(shown({"a", "a", "B", ""}), "");
    EXPECT_EQ(shown({"A", "a", "a", "A"}), "0>1 0>2 1>3 2>3");
    EXPECT_EQ(shown({"aA", "Aa", "aa", "AA"}), "0>1 1>2 2>3");
    EXPECT_EQ(shown({"A", "aB", "abC"}), "0>1 1>2") << "0>2 is implied";
}

static bool conflict(const std::string &one, const std::string &other) {
    for (char a : one)
        for (char b : other)
            if (tolower(a) == tolower(b) && (a < 'a' || b < 'a')) return true;
    return false;
}

TEST_F(Edges, OrderEveryHazardAndNothingElse) {
    enum { MOST = 700, SMALL = 40 };
    std::mt19937 random(2);
    for (int round = 0; round < 300; round++) {
        // The large graphs outrun the search for implied edges.
        Steps steps(round < 3 ? size_t{MOST} : 1 + random() % SMALL);
        const size_t resources = round < 3 ? 26 : 1 + random() % 12;
        for (std::string &step : steps)
            for (size_t n = random() % 5; n > 0; n--)
                step += static_cast<char>((random() % 3 ? 'a' : 'A') + random() % resources);
        const Graph graph = infer(steps);
        std::vector<std::bitset<MOST>> needed(steps.size()), given(steps.size()),
            implied(steps.size());
        for (size_t to = 0; to < steps.size(); to++)
            for (size_t from = 0; from < to; from++)
                if (conflict(steps[from], steps[to])) (needed[to] |= needed[from]).set(from);
        for (size_t i = 0; i < graph.edge_count; i++) {
            const Edge edge = graph.edges[i], last = graph.edges[i ? i - 1 : 0];
            ASSERT_TRUE(i == 0 || std::pair(last.to, last.from) < std::pair(edge.to, edge.from));
            implied[edge.to] |= given[edge.from];
            (given[edge.to] |= given[edge.from]).set(edge.from);
        }
        ASSERT_TRUE(given == needed) << "round " << round;
        for (size_t i = 0; i < graph.edge_count && steps.size() <= SMALL; i++)
            ASSERT_FALSE(implied[graph.edges[i].to][graph.edges[i].from]) << "round " << round;
    }
}
