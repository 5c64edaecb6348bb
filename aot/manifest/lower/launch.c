// Makes the node of a `launch` step, and checks it against the kernel's machine code.
#include <string.h>

#include "aot/manifest/lower/launch_parts.h"
#include "aot/manifest/lower/nodes.h"

// Every GPU with clusters has the first, and some the second.
enum { CLUSTER_PORTABLE = 8, CLUSTER_MAX = 16 };

static Status lower_extents(const Lowering *lowering, const Extents *extents, const char *what,
                            int64_t most, uint32_t sizes[3]) {
    for (int i = 0; i < 3; i++) {
        int64_t size = 1;
        TRY(expression_integer(extents->sizes[i], lowering->fields, what, 1, most, &size));
        sizes[i] = (uint32_t)size;
    }
    return STATUS_OK;
}

static Status lower_cluster(const Lowering *lowering, const Extents *extents, Launch *launch) {
    const uint32_t *declared = lowering->details[launch->kernel].cluster;
    LaunchAttribute cluster = {.kind = LAUNCH_CLUSTER};
    uint32_t *sizes = cluster.values;
    TRY(lower_extents(lowering, extents, "a cluster's size", CLUSTER_MAX, sizes));
    if (declared[0] && extents->sizes[0] && memcmp(declared, sizes, sizeof cluster.values) != 0)
        return MISTAKE(extents->place,
                       "the kernel's __cluster_dims__ are %u, %u, %u; leave this out", declared[0],
                       declared[1], declared[2]);
    if (declared[0]) memcpy(sizes, declared, sizeof cluster.values);
    const uint32_t blocks = sizes[0] * sizes[1] * sizes[2];
    if (blocks > CLUSTER_PORTABLE)
        lowering->plan->kernels[launch->kernel].flags |= KERNEL_LARGE_CLUSTERS;
    if (declared[0] || blocks == 1) return STATUS_OK;
    TRY(lowering_needs_hopper(lowering, extents->place, "a cluster"));
    if (blocks > CLUSTER_MAX)
        return MISTAKE(extents->place, "the cluster has %u blocks; the most is %d", blocks,
                       CLUSTER_MAX);
    for (int i = 0; i < 3; i++)
        if (launch->grid[i] % sizes[i])
            return MISTAKE(extents->place,
                           "the grid's %c size is %u; this cluster needs a multiple of %u", 'x' + i,
                           launch->grid[i], sizes[i]);
    APPEND(lowering->pool, launch->attributes, launch->attribute_count, cluster);
    return STATUS_OK;
}

static Status lower_shared(const Lowering *lowering, const Step *step, Launch *launch) {
    const Expression *given = step->launch->shared;
    int64_t shared = lowering->kernels[step->kernel].shared;
    TRY(expression_integer(given, lowering->fields, "shared", shared, UINT32_MAX, &shared));
    launch->shared = (uint32_t)shared;
    TRY(at_place(
        given ? expression_place(given) : step->place,
        kernel_check_shared(&lowering->details[step->kernel], lowering->target, launch->shared)));
    Kernel *kernel = &lowering->plan->kernels[step->kernel];
    if (launch->shared > kernel->shared_limit) kernel->shared_limit = launch->shared;
    return STATUS_OK;
}

Status launch_lower(const Lowering *lowering, const Step *step, Launch *launch, double *flops,
                    NodeMark *mark) {
    const CubinKernel *details = &lowering->details[step->kernel];
    const LaunchSpec *spec = step->launch;
    const Field *fields = lowering->fields;
    bool is_cooperative = false;
    *launch = (Launch){.kernel = (uint32_t)step->kernel};
    TRY(arguments_lower(lowering, step, launch));
    TRY(lower_extents(lowering, &spec->grid, "a grid's size", INT32_MAX, launch->grid));
    TRY(lower_extents(lowering, &spec->block, "a block's size", INT32_MAX, launch->block));
    if (lowering->contracts[step->kernel]) TRY(contract_apply(lowering, step, launch));
    TRY(at_place(spec->grid.place, kernel_check_grid(details, launch->grid)));
    TRY(at_place(spec->block.place, kernel_check_block(details, launch->block)));
    TRY(lower_shared(lowering, step, launch));
    TRY(lower_cluster(lowering, &spec->cluster, launch));
    TRY(expression_truth(spec->cooperative, fields, "cooperative", &is_cooperative));
    if (is_cooperative)
        APPEND(lowering->pool, launch->attributes, launch->attribute_count,
               (LaunchAttribute){LAUNCH_COOPERATIVE, {1}});
    TRY(expression_truth(spec->programmatic, fields, "programmatic", &mark->is_programmatic));
    if (mark->is_programmatic && lowering->manifest->kernels[step->kernel].text)
        return MISTAKE(expression_place(spec->programmatic),
                       "the library's kernels don't wait for the one before, so they can't start "
                       "early; remove `programmatic`");
    if (mark->is_programmatic)
        TRY(lowering_needs_hopper(lowering, expression_place(spec->programmatic),
                                  "a programmatic launch"));
    return expression_real(spec->flops, fields, "flops", 0, 1e21, flops);
}
