#include "aot/passes/schedule.h"

#include "aot/passes/enforce.h"
#include "aot/passes/layout.h"
#include "aot/passes/scratch.h"
#include "base/round.h"

typedef struct {
    Pool *pool;
    const Plan *plan;
    const Accesses *accesses;
    bool enabled;
    Costs *costs;
    uint64_t *bytes; // for each resource, if it is scratch to be packed
    uint64_t fixed_bytes;
} Problem;

typedef struct {
    GraphSchedule *schedules;
    Graph *graphs;
    Packing packing;
} Attempt;

static Status measure_memory(Problem *problem) {
    const Plan *plan = problem->plan;
    size_t resource_count = plan->tensor_count;
    for (size_t g = 0; g < plan->graph_count; g++)
        if (problem->accesses[g].resource_count > resource_count)
            resource_count = problem->accesses[g].resource_count;
    NEW(problem->pool, problem->bytes, resource_count);
    for (size_t g = 0; g < plan->graph_count; g++) {
        for (size_t i = 0; i < problem->accesses[g].count; i++) {
            const uint32_t index = problem->accesses[g].items[i].resource;
            if (index >= plan->tensor_count) continue;
            const Tensor *tensor = &plan->tensors[index];
            if (tensor->role == ROLE_SCRATCH && tensor->region == REGION_NONE)
                problem->bytes[index] = round_up(tensor_bytes(tensor), SCRATCH_ALIGNMENT);
        }
    }
    problem->fixed_bytes = plan_memory(plan);
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (!problem->bytes[i] && plan->tensors[i].region == REGION_NONE)
            problem->fixed_bytes += tensor_bytes(&plan->tensors[i]);
    return STATUS_OK;
}

// With no `options`, nothing moves.
static Status try_schedule(const Problem *problem, const OverlapOptions *options,
                           Attempt *attempt) {
    Pool *pool = problem->pool;
    const Plan *plan = problem->plan;
    Accesses *accesses;
    NEW(pool, accesses, plan->graph_count);
    NEW(pool, attempt->schedules, plan->graph_count);
    NEW(pool, attempt->graphs, plan->graph_count);
    for (size_t g = 0; g < plan->graph_count; g++) {
        GraphSchedule *schedule = &attempt->schedules[g];
        const Workload workload = {&plan->graphs[g], &problem->accesses[g], problem->costs[g].times,
                                   problem->bytes, problem->fixed_bytes};
        Enforced enforced;
        TRY(timeline_make(pool, workload, &schedule->timeline));
        if (options) TRY(overlap_schedule(pool, options, &schedule->timeline, &schedule->overlap));
        TRY(timeline_enforce(pool, &schedule->timeline, problem->enabled, &enforced));
        if (enforced.graph.node_count > PLAN_NODES_MAX)
            return FAILURE(STATUS_INVALID,
                           "graph '%s' has more than %d nodes once its buckets and joins are "
                           "added; split it",
                           enforced.graph.name, PLAN_NODES_MAX);
        schedule->costs = problem->costs[g];
        schedule->numbers = enforced.numbers;
        attempt->graphs[g] = enforced.graph;
        accesses[g] = enforced.accesses;
    }
    return scratch_pack(pool, attempt->graphs, accesses, plan->graph_count, problem->bytes,
                        plan->tensor_count, &attempt->packing);
}

// Schedules with smaller and smaller budgets until the packed memory fits the user's. The scheduler
// counts only the bytes in use, while packing adds gaps and room for parallel branches. A negative
// budget keeps moves away from the peak, and the last allows none.
static Status fit_budget(const Problem *problem, OverlapOptions options, uint64_t memory_before,
                         Attempt *attempt) {
    const double budget = options.memory_budget,
                 budgets[] = {budget, budget / 2, 0, -0.05, -0.25, -1};
    for (size_t i = 0; i < LENGTH(budgets); i++) {
        if (i && budgets[i] == budgets[i - 1]) continue;
        options.memory_budget = budgets[i];
        TRY(try_schedule(problem, &options, attempt));
        if ((double)(problem->fixed_bytes + attempt->packing.bytes) <=
            (double)memory_before * (1 + budget))
            break;
    }
    return STATUS_OK;
}

static Status place_scratch(const Problem *problem, const Packing *packing, Plan *plan) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        if (!problem->bytes[i]) continue;
        plan->tensors[i].region = (uint32_t)plan->region_count;
        plan->tensors[i].offset = packing->offsets[i];
    }
    return packing->bytes ? layout_add_region(problem->pool, plan, packing->bytes) : STATUS_OK;
}

Status schedule_plan(Pool *pool, const ScheduleOptions *options, const Accesses *accesses,
                     double *const *flops, Plan *plan, Schedule *schedule) {
    Problem problem = {
        .pool = pool, .plan = plan, .accesses = accesses, .enabled = options->enabled};
    Attempt attempt;
    NEW(pool, problem.costs, plan->graph_count);
    for (size_t g = 0; g < plan->graph_count; g++)
        TRY(costs_estimate(pool, &options->costs, plan, &plan->graphs[g], &accesses[g], flops[g],
                           &problem.costs[g]));
    TRY(measure_memory(&problem));
    TRY(try_schedule(&problem, NULL, &attempt));
    const uint64_t memory_before = problem.fixed_bytes + attempt.packing.bytes;
    if (options->enabled) TRY(fit_budget(&problem, options->overlap, memory_before, &attempt));
    *schedule = (Schedule){attempt.schedules, options->enabled, memory_before};
    plan->graphs = attempt.graphs;
    return place_scratch(&problem, &attempt.packing, plan);
}

Status schedule_only_pack(Pool *pool, const Accesses *accesses, Plan *plan) {
    Problem problem = {.pool = pool, .plan = plan, .accesses = accesses};
    Packing packing;
    TRY(measure_memory(&problem));
    TRY(scratch_pack(pool, plan->graphs, accesses, plan->graph_count, problem.bytes,
                     plan->tensor_count, &packing));
    return place_scratch(&problem, &packing, plan);
}
