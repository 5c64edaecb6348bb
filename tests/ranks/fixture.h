// Ranks as child processes, and small bundles of copies and collectives for them to load. It works
// on the fake driver and NCCL, and on real ones with all the ranks on one GPU.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "megaaot_aot.h"
#include "tests/support/support.h"

extern "C" {
#include "base/clock.h"
#include "bundle/collective.h"
#include "loader/lookup.h"
#include "loader/request.h"
}

// A program that sums `x` over the ranks into `total` (graph "step"), or just copies it ("local").
struct Recipe {
    int64_t batch = 8; // a dim, which changes nothing in the plan
    double rate = 0.5; // a config value, likewise
    uint64_t count = 4;
    const char *communicator = WORLD;
    std::vector<Field> more_fields = {};
    std::function<void(Plan &)> edit = [](Plan &) {};
};

class RanksTest : public PoolTest {
    friend class MeshPlan;

protected:
    // Runs `body` in each of that many processes, which then give everything back. Returns how many
    // were killed. The test's own process never starts CUDA, so that it can fork.
    int run(int ranks, const std::function<void()> &body);

    // The rest is for the body.
    void line_up() const;
    void join(double timeout = 60);
    // Long enough for ranks that are on time.
    static double short_timeout() { return is_fake() ? 2 : 20; }
    static bool is_fake();

    // Stores the bundle in this rank's own cache. Returns its entry.
    Entry store(const Recipe &recipe, const char *signing_key = nullptr);
    // Starts `request` afresh, with `world` if there is one.
    void ask(const Recipe &recipe);
    megaaot_status load();
    void give_back();
    megaaot_status launch(const char *graph = "step") const;
    // Launches a loaded Recipe, and checks the sum.
    void expect_sum() const;

    void put(const char *name, const std::vector<float> &values) const;
    std::vector<float> get(const char *name) const;

    Identity identity_of(const Recipe &recipe);
    // Adds a tensor of f32 in a region of its own. Add them in order of name.
    Address add_tensor(Plan &plan, const char *name, uint64_t count);
    static Node copy_node(Address to, Address from, uint64_t count);
    Node node_of(const Collective &collective);
    // Each node follows the one before.
    Graph chain(const char *name, const std::vector<Node> &nodes);

    template <class T> T *in_pool(const std::vector<T> &items) {
        return static_cast<T *>(pool_copy(&pool, items.data(), items.size() * sizeof(T)));
    }

    int rank = 0, size = 0;
    Device device = {};
    CUstream stream = nullptr;
    megaaot_communicator *world = nullptr;
    megaaot_request *request = nullptr;
    megaaot_bundle *bundle = nullptr;
    std::vector<std::string> events; // of the last load
    std::function<void()> at_the_end = [] {};

private:
    [[noreturn]] void be_rank(const std::function<void()> &body);

    std::atomic<int> *arrivals = nullptr;
    int joins = 0;
};
