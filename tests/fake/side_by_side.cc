// Runs a graph as a GPU may: any node whose edges allow it can start next, and a kernel that waits
// keeps its place. So ranks that start their collectives in different orders really deadlock.
#include <algorithm>
#include <random>
#include <utility>

#include "tests/fake/driver.h"

namespace {

class Run {
public:
    explicit Run(const CUgraph_st &graph) : waits(graph.nodes.size()) {
        for (const FakeEdge &edge : graph.edges) {
            const bool is_on_start = edge.data.from_port == CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER;
            if (is_on_start && fake_driver().ignores_launch_order) continue;
            (is_on_start ? after_start : after_end).emplace(edge.from, edge.to);
            waits[edge.to]++;
        }
        for (const CUgraphNode_st &node : graph.nodes) {
            nodes.push_back(&node);
            if (!waits[node.index]) ready.push_back(node.index);
        }
    }

    // Returns whether all has run.
    bool poll() {
        for (const size_t node : std::exchange(waiting, {})) advance(node);
        while (!ready.empty() && waiting.size() < fake_driver().places) {
            std::swap(ready[random() % ready.size()], ready.back());
            const size_t node = ready.back();
            ready.pop_back();
            release(after_start, node);
            advance(node);
        }
        fake_driver().most_places_taken = std::max(fake_driver().most_places_taken, waiting.size());
        return ended == nodes.size();
    }

private:
    using Followers = std::multimap<size_t, size_t>;

    void release(const Followers &followers, size_t node) {
        for (auto [at, end] = followers.equal_range(node); at != end; ++at)
            if (--waits[at->second] == 0) ready.push_back(at->second);
    }

    void advance(size_t node) {
        if (!fake_run(*nodes[node])) return waiting.push_back(node);
        ended++;
        release(after_end, node);
    }

    std::vector<const CUgraphNode_st *> nodes;
    std::vector<size_t> waits, ready, waiting;
    Followers after_start, after_end;
    size_t ended = 0;
    std::mt19937 random{fake_driver().order_seed++};
};

} // namespace

FakeWork fake_side_by_side(const CUgraph_st &graph) {
    return [run = std::make_shared<Run>(graph)] { return run->poll(); };
}

// For a test that also runs on a real driver, and so isn't linked with this one.
extern "C" void fake_give_places(size_t places) { fake_driver().places = places; }
