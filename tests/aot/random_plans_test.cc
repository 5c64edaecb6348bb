// What must hold of any schedule, checked on seeded random plans without the passes' own accounts.
#include <algorithm>
#include <random>
#include <set>

#include "tests/aot/schedule_fixture.h"

extern "C" {
#include "bundle/lanes.h"
}

namespace {

using Steps = std::vector<SketchStep>;
using Random = std::mt19937;

// Steps mostly use recent tensors, as a model's layers do.
Steps random_steps(Random &random, const std::vector<SketchTensor> &tensors) {
    Steps steps(1 + random() % 60);
    std::vector<bool> is_written(tensors.size());
    const uint32_t spread = 2 + random() % tensors.size(), rarity = 2 + random() % 8;
    for (size_t i = 0; i < steps.size(); i++) {
        const auto pick = [&] {
            return (i * tensors.size() / steps.size() + random() % spread) % tensors.size();
        };
        SketchStep &step = steps[i];
        step.is_collective = random() % rarity == 0;
        step.microseconds = 2 + static_cast<int>(random() % (random() % 4 ? 20 : 200));
        for (size_t n = random() % 4; n > 0; n--) {
            const uint32_t tensor = pick();
            if (is_written[tensor] || !tensors[tensor].is_scratch) step.reads.push_back(tensor);
        }
        for (size_t n = 1 + random() % 2; n > 0; n--) step.writes.push_back(pick());
        for (uint32_t tensor : step.writes) is_written[tensor] = true;
    }
    return steps;
}

Sketch random_sketch(Random &random) {
    Sketch sketch;
    for (size_t n = 2 + random() % 60; n > 0; n--) {
        const bool is_scratch = random() % 4 != 0;
        sketch.tensors.push_back({is_scratch ? 256 * (1 + random() % 40) : 16, is_scratch});
    }
    for (size_t n = random() % 3 ? 1 : 3; n > 0; n--)
        sketch.graphs.push_back(random_steps(random, sketch.tensors));
    return sketch;
}

ScheduleOptions random_options(Random &random) {
    const double budgets[] = {0, 0.05, 0.2, 0.2, 1};
    ScheduleOptions options = plain_options();
    options.overlap.memory_budget = budgets[random() % LENGTH(budgets)];
    options.overlap.extra_cover = 0.5 * static_cast<double>(random() % 4);
    options.overlap.reorder_collectives = random() % 2;
    options.overlap.group_collectives = random() % 2;
    options.overlap.sink_past_collectives = random() % 2;
    options.overlap.recheck = random() % 2;
    return options;
}

bool has(const std::vector<uint32_t> &tensors, uint32_t tensor) {
    return std::find(tensors.begin(), tensors.end(), tensor) != tensors.end();
}

bool uses(const SketchStep &step, uint32_t tensor) {
    return has(step.reads, tensor) || has(step.writes, tensor);
}

bool conflict(const SketchStep &a, const SketchStep &b) {
    return std::any_of(a.writes.begin(), a.writes.end(), [&](auto t) { return uses(b, t); }) ||
           std::any_of(b.writes.begin(), b.writes.end(), [&](auto t) { return uses(a, t); });
}

// One graph of a result, by the sketch's step numbers.
struct View {
    View(const Sketch &sketch, const Scheduled &result, size_t g)
        : steps(sketch.graphs[g]), order(result.steps[g]), graph(result.plan.graphs[g]),
          ancestors(ancestors_of(graph)) {
        for (int i = 0; i < static_cast<int>(steps.size()); i++)
            nodes.push_back(std::find(order.begin(), order.end(), i) - order.begin());
    }
    bool precedes(size_t a, size_t b) const { return ancestors.at(nodes[b]).at(nodes[a]); }
    bool all_uses_precede(uint32_t one, uint32_t other) const {
        for (size_t a = 0; a < steps.size(); a++)
            for (size_t b = 0; b < steps.size() && uses(steps[a], one); b++)
                if (uses(steps[b], other) && !precedes(a, b)) return false;
        return true;
    }
    // If compute ran one node at a time, in order, and all else as soon as the edges let it.
    int64_t exposed() const {
        std::vector<int64_t> ends(graph.node_count);
        int64_t compute_end = 0, work = 0;
        for (size_t node = 0, e = 0; node < graph.node_count; node++) {
            for (; e < graph.edge_count && graph.edges[e].to == node; e++)
                ends[node] = std::max(ends[node], ends[graph.edges[e].from]);
            if (order[node] < 0) continue;
            const SketchStep &step = steps[order[node]];
            if (!step.is_collective) ends[node] = std::max(ends[node], compute_end);
            ends[node] += step.microseconds;
            if (step.is_collective) continue;
            compute_end = ends[node];
            work += step.microseconds;
        }
        return 1000 * (*std::max_element(ends.begin(), ends.end()) - work);
    }

    const Steps &steps;
    const std::vector<int> &order;
    const Graph &graph;
    std::vector<std::vector<bool>> ancestors;
    std::vector<size_t> nodes;
};

void check_order(const View &view, bool may_reorder) {
    const Steps &steps = view.steps;
    for (size_t b = 0; b < steps.size(); b++) {
        for (size_t a = 0; a < b; a++) {
            ASSERT_TRUE(view.precedes(a, b) || !conflict(steps[a], steps[b])) << a << ", " << b;
            if (!steps[a].is_collective || !steps[b].is_collective) continue;
            ASSERT_TRUE(view.precedes(a, b) || (may_reorder && view.precedes(b, a)));
        }
    }
}

// Returns how many pairs share memory.
size_t check_sharing(const Plan &plan, const View &view) {
    size_t pairs = 0;
    for (uint32_t a = 0; a < plan.tensor_count; a++) {
        for (uint32_t b = 0; b < a; b++) {
            const Tensor &one = plan.tensors[a], &other = plan.tensors[b];
            if (one.region != other.region || one.offset >= other.offset + tensor_bytes(&other) ||
                other.offset >= one.offset + tensor_bytes(&one))
                continue;
            pairs++;
            EXPECT_TRUE(view.all_uses_precede(a, b) || view.all_uses_precede(b, a))
                << a << ", " << b;
        }
        const Tensor &tensor = plan.tensors[a];
        EXPECT_LE(tensor.offset + tensor_bytes(&tensor), plan.regions[tensor.region].size);
    }
    return pairs;
}

// A collective's tensors are in use at its wait too.
uint64_t peak_of(const Sketch &sketch, const Steps &steps, const GraphSchedule &schedule) {
    const Timeline &timeline = schedule.timeline;
    std::vector<uint64_t> live(timeline.count);
    for (uint32_t tensor = 0; tensor < sketch.tensors.size(); tensor++) {
        size_t first = SIZE_MAX, last = 0;
        for (size_t p = 0; p < timeline.count; p++) {
            const uint32_t entry = timeline.order[p];
            if (!uses(steps[entry < steps.size() ? entry : timeline.slots[entry].partner], tensor))
                continue;
            first = std::min(first, p);
            last = p;
        }
        for (size_t p = first; p <= last && sketch.tensors[tensor].is_scratch; p++)
            live[p] += sketch.tensors[tensor].bytes;
    }
    return timeline.workload.fixed_bytes + *std::max_element(live.begin(), live.end());
}

} // namespace

class RandomPlans : public PoolTest {
protected:
    void check_graph(const Sketch &sketch, const ScheduleOptions &options, const Scheduled &before,
                     const Scheduled &after, size_t g) {
        const View old_view(sketch, before, g), view(sketch, after, g);
        const Overlap &overlap = after.schedule.graphs[g].overlap;
        check_order(view, options.overlap.reorder_collectives);
        PlanLanes lanes = {};
        EXPECT_OK(lanes_check_order(&pool, &lanes, &view.graph));
        shared += check_sharing(after.plan, view);
        // The edges make the graph behave just as the estimates say.
        EXPECT_EQ(old_view.exposed(), overlap.before.exposed);
        EXPECT_EQ(view.exposed(), overlap.after.exposed);
        EXPECT_LE(view.exposed(), old_view.exposed());
        EXPECT_LE(overlap.after.peak_bytes, static_cast<double>(overlap.before.peak_bytes) *
                                                (1 + options.overlap.memory_budget));
        EXPECT_EQ(overlap.after.peak_bytes, peak_of(sketch, view.steps, after.schedule.graphs[g]));
        improved += view.exposed() < old_view.exposed();
        for (size_t i = 0; i < view.steps.size(); i++)
            if (view.steps[i].is_collective)
                stops.insert({overlap.moves[i].launch.stop, overlap.moves[i].wait.stop});
    }
    size_t improved = 0, shared = 0;
    std::set<MoveStop> stops;
};

TEST_F(RandomPlans, KeepTheirDependenciesAndBudgetsAndAreNeverSlower) {
    enum { SEEDS = 1500 };
    for (uint32_t seed = 0; seed < SEEDS && !HasFailure(); seed++) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Random random(seed);
        const Sketch sketch = random_sketch(random);
        const ScheduleOptions options = random_options(random);
        ScheduleOptions frozen = options;
        frozen.overlap.move_limit = frozen.overlap.sink_limit = 0;
        Scheduled before, after;
        ASSERT_OK(schedule_sketch(&pool, sketch, frozen, &before));
        ASSERT_OK(schedule_sketch(&pool, sketch, options, &after));
        EXPECT_EQ(after.schedule.memory_before, plan_memory(&before.plan));
        EXPECT_LE(plan_memory(&after.plan), static_cast<double>(plan_memory(&before.plan)) *
                                                (1 + options.overlap.memory_budget));
        for (size_t g = 0; g < sketch.graphs.size(); g++)
            check_graph(sketch, options, before, after, g);
        pool_free(&pool);
    }
    // Doing nothing would pass all the rest.
    EXPECT_GT(improved, SEEDS / 2U);
    EXPECT_GT(shared, size_t{SEEDS});
    EXPECT_EQ(stops, (std::set{STOP_COVERED, STOP_COLLECTIVE, STOP_DEPENDENCY, STOP_END,
                               STOP_MEMORY, STOP_DELAY}));
}

TEST_F(RandomPlans, AreOnlyOrderedAndPackedWhenSchedulingIsOff) {
    ScheduleOptions options = plain_options();
    options.enabled = false;
    for (uint32_t seed = 0; seed < 200 && !HasFailure(); seed++) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Random random(seed);
        const Sketch sketch = random_sketch(random);
        Scheduled result;
        ASSERT_OK(schedule_sketch(&pool, sketch, options, &result));
        for (size_t g = 0; g < sketch.graphs.size(); g++) {
            const View view(sketch, result, g);
            check_order(view, false);
            shared += check_sharing(result.plan, view);
            // Packing has joined no branches: each edge is a hazard, or orders two collectives.
            for (size_t e = 0; e < view.graph.edge_count; e++) {
                const SketchStep &a = view.steps[view.graph.edges[e].from],
                                 &b = view.steps[view.graph.edges[e].to];
                EXPECT_TRUE(conflict(a, b) || (a.is_collective && b.is_collective));
            }
        }
        pool_free(&pool);
    }
    EXPECT_GT(shared, 200U);
}
