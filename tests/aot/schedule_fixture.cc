#include "tests/aot/schedule_fixture.h"

extern "C" {
#include "aot/passes/layout.h"
}

ScheduleOptions plain_options() {

    return {true,
            {0.2, 0.5, false, false, false, false, PLAN_NODES_MAX, PLAN_NODES_MAX},
            {1, 1, 8, 300e9, 50e9, 1e18, 1e6, nullptr}};
}

template <class T> static T *array(Pool *pool, size_t count) {
    return static_cast<T *>(pool_alloc(pool, count, sizeof(T)));
}

// A node carries its step's number. A collective is timed by the profile, at a microsecond a byte.
static Status make_node(Pool *pool, const SketchStep &step, uint32_t number, Node *node) {
    node->kind = NODE_MEMSET;
    node->memset.value = number;
    if (!step.is_collective) return STATUS_OK;
    const Address anywhere = {ADDRESS_TENSOR, 0, 0};
    const Collective collective = {COLLECTIVE_BROADCAST,
                                   number % 2 ? "odd" : "even",
                                   anywhere,
                                   anywhere,
                                   static_cast<uint64_t>(step.microseconds),
                                   TYPE_U8,
                                   REDUCE_SUM,
                                   number,
                                   0};
    return collective_to_node(pool, &collective, node);
}

static Status make_graph(Pool *pool, const std::vector<SketchStep> &steps, Graph *graph,
                         Accesses *accesses, double *flops) {
    std::vector<Access> items;
    graph->name = "sketch";
    graph->node_count = steps.size();
    graph->nodes = array<Node>(pool, steps.size());
    for (uint32_t i = 0; i < steps.size(); i++) {
        TRY(make_node(pool, steps[i], i, &graph->nodes[i]));
        // The model adds 2 us to each node.
        flops[i] = steps[i].microseconds - 2;
        for (uint32_t tensor : steps[i].reads) items.push_back({i, tensor, false, 0});
        for (uint32_t tensor : steps[i].writes) items.push_back({i, tensor, true, 0});
    }
    accesses->count = items.size();
    accesses->items =
        static_cast<Access *>(pool_copy(pool, items.data(), items.size() * sizeof(Access)));
    return edges_infer(pool, accesses, graph);
}

Status schedule_sketch(Pool *pool, const Sketch &sketch, ScheduleOptions options,
                       Scheduled *result) {
    *result = {};
    Plan &plan = result->plan;
    plan.tensor_count = sketch.tensors.size();
    plan.tensors = array<Tensor>(pool, plan.tensor_count);
    for (size_t i = 0; i < plan.tensor_count; i++) {
        Axis *axis = array<Axis>(pool, 1);
        *axis = {sketch.tensors[i].bytes, 1};
        const Role role = sketch.tensors[i].is_scratch ? ROLE_SCRATCH : ROLE_STATE;
        plan.tensors[i] = {"", role, TYPE_U8, 0, 1, REGION_NONE, 0, axis, 1};
    }
    plan.graph_count = sketch.graphs.size();
    plan.graphs = array<Graph>(pool, plan.graph_count);
    auto *accesses = array<Accesses>(pool, plan.graph_count);
    std::vector<double *> flops;
    for (size_t g = 0; g < plan.graph_count; g++) {
        accesses[g].resource_count = plan.tensor_count;
        flops.push_back(array<double>(pool, sketch.graphs[g].size()));
        TRY(make_graph(pool, sketch.graphs[g], &plan.graphs[g], &accesses[g], flops[g]));
    }
    CollectiveTiming timing = {"", COLLECTIVE_BROADCAST, 8, 1, 1};
    const Profile profile = {nullptr, 0, &timing, 1};
    options.costs.profile = &profile;
    TRY(schedule_plan(pool, &options, accesses, flops.data(), &plan, &result->schedule));
    for (const Graph *graph = plan.graphs; graph < plan.graphs + plan.graph_count; graph++) {
        std::vector<int> &steps = result->steps.emplace_back();
        for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
            Collective collective = {};
            if (node->kind == NODE_CALL) TRY(collective_from_node(pool, node, &collective));
            const uint32_t step = node->kind == NODE_CALL ? collective.root : node->memset.value;
            steps.push_back(node->kind == NODE_EMPTY ? -1 : static_cast<int>(step));
        }
    }
    return layout_tensors(pool, &plan);
}

std::vector<std::vector<bool>> ancestors_of(const Graph &graph) {
    std::vector ancestors(graph.node_count, std::vector<bool>(graph.node_count));
    for (const Edge *edge = graph.edges; edge < graph.edges + graph.edge_count; edge++) {
        ancestors[edge->to][edge->from] = true;
        for (size_t i = 0; i < edge->from; i++)
            if (ancestors[edge->from][i]) ancestors[edge->to][i] = true;
    }
    return ancestors;
}
