#include "aot/passes/costs.h"

#include <math.h>
#include <string.h>

// A ring of more ranks than this leaves its machine.
enum { RANKS_PER_MACHINE = 8 };

// In microseconds. The collectives' are those of NCCL's own model of a ring.
static const double node_latency = 2, ring_latency = 6.6, bus_hop = 0.6, network_hop = 2.7;
// No sum over a graph's nodes can overflow.
static const double nanoseconds_max = 1e12;

static double ring_time(const CostOptions *options, CollectiveTiming collective) {
    const double ranks = collective.ranks;
    const bool is_local = collective.ranks <= RANKS_PER_MACHINE;
    const double hops = (collective.kind == COLLECTIVE_ALL_REDUCE ? 2 : 1) * (ranks - 1);
    // A broadcast streams all its bytes over each link. The others send one piece with each hop.
    const double share = collective.kind == COLLECTIVE_BROADCAST ? fmin(hops, 1) : hops / ranks;
    return ring_latency + hops * (is_local ? bus_hop : network_hop) +
           1e6 * (double)collective.bytes * share /
               (is_local ? options->bus_bandwidth : options->network_bandwidth);
}

static int64_t nanoseconds(double microseconds) {
    return (int64_t)(fmin(1000 * microseconds, nanoseconds_max) + 0.5);
}

static Status estimate_collective(Pool *pool, const CostOptions *options, const Node *node,
                                  size_t index, Costs *costs) {
    Collective collective;
    TRY(collective_from_node(pool, node, &collective));
    const uint64_t from = collective_from_bytes(&collective), to = collective_to_bytes(&collective);
    const CollectiveTiming wanted = {
        .communicator = collective.group.name ? collective.group.name : collective.communicator,
        .kind = collective.kind,
        .ranks = collective.ranks ? collective.ranks : (uint32_t)options->ranks,
        .bytes = from > to ? from : to,
    };
    double time = ring_time(options, wanted);
    costs->is_from_profile[index] = profile_collective(options->profile, wanted, &time);
    // With the size left open, such a profile would be ignored for no reason that the user chose.
    const Profile *profile = options->profile;
    for (size_t i = 0; i < profile->collective_count; i++) {
        const CollectiveTiming *other = &profile->collectives[i];
        if (!collective.ranks && !costs->is_from_profile[index] && other->kind == wanted.kind &&
            (!other->communicator[0] || strcmp(other->communicator, wanted.communicator) == 0))
            return FAILURE(STATUS_INVALID,
                           "the profile times %s on %u ranks, and the schedule is for %u; set "
                           "`ranks: %u` under `schedule`, or add the dim %s" SIZE_DIM_SUFFIX,
                           collective_names[wanted.kind], other->ranks, wanted.ranks, other->ranks,
                           wanted.communicator);
    }
    costs->ranks[index] = wanted.ranks;
    costs->times[index] = nanoseconds(time * options->collective_multiplier);
    return STATUS_OK;
}

Status costs_estimate(Pool *pool, const CostOptions *options, const Plan *plan, const Graph *graph,
                      const Accesses *accesses, const double *flops, Costs *costs) {
    NEW(pool, costs->times, graph->node_count);
    NEW(pool, costs->ranks, graph->node_count);
    NEW(pool, costs->is_from_profile, graph->node_count);
    for (size_t i = 0, next = 0; i < graph->node_count; i++) {
        const Node *node = &graph->nodes[i];
        double bytes = 0;
        for (; next < accesses->count && accesses->items[next].node == i; next++)
            bytes += (double)accesses->items[next].bytes;
        if (node_is_collective(node)) {
            TRY(estimate_collective(pool, options, node, i, costs));
            continue;
        }
        double time = node_latency +
                      1e6 * fmax(bytes / options->memory_bandwidth, flops[i] / options->flop_rate);
        costs->is_from_profile[i] =
            node->kind == NODE_KERNEL &&
            profile_kernel(options->profile, plan->kernels[node->launch.kernel].name,
                           node->launch.grid, &time);
        costs->times[i] = nanoseconds(time * options->compute_multiplier);
    }
    return STATUS_OK;
}
