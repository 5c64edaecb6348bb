#include "aot/manifest/launch.h"

#include <string.h>

#include "aot/manifest/arguments.h"
#include "aot/manifest/contract_checks.h"

// Every GPU with clusters has the first, and some the second.
enum { CLUSTER_PORTABLE = 8, CLUSTER_MAX = 16 };

static Status read_call(const Scope *scope, const Item *item, Step *step) {
    const Manifest *manifest = scope->manifest;
    Cursor cursor;
    const char *name;
    TRY(scope_cursor(scope, item, "launch", &cursor));
    step->place = cursor_place(&cursor);
    TRY(cursor_name(&cursor, "a name", &name));
    TRY(at_place(step->place, named_find(NAMED(manifest->kernels, manifest->kernel_count), "kernel",
                                         name, &step->kernel)));
    TRY(cursor_expect(&cursor, '('));
    if (cursor_accept(&cursor, ')')) return cursor_expect_end(&cursor);
    do {
        TRY(scope_read_argument(scope, &cursor, step));
    } while (cursor_accept(&cursor, ','));
    TRY(cursor_expect(&cursor, ')'));
    return cursor_expect_end(&cursor);
}

typedef struct {
    const char *key;
    Extents *extents;
    size_t count;
} Sizes;

static Status read_size(const Scope *scope, Cursor *cursor, void *context) {
    Sizes *sizes = context;
    (void)scope;
    if (sizes->count == LENGTH(sizes->extents->sizes))
        return MISTAKE(cursor_place(cursor), "a %s has at most three sizes", sizes->key);
    return expression_parse(cursor, &sizes->extents->sizes[sizes->count++]);
}

static Status read_extents(const Scope *scope, const Item *step, const char *key, bool is_required,
                           Extents *extents) {
    const Item *item;
    extents->place = step->place;
    if (!is_required && !item_member(step, key)) return STATUS_OK;
    TRY(item_require(step, "a launch", key, &item));
    extents->place = item->place;
    return scope_read_list(scope, item, key, "give one to three sizes", read_size,
                           &(Sizes){key, extents, 0});
}

Status launch_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    LaunchSpec *spec;
    NEW(scope->pool, spec, 1);
    Step step = {STEP_LAUNCH, .launch = spec};
    TRY(read_call(scope, item_member(item, "launch"), &step));
    // A built-in kernel's contract has its grid and block.
    const bool is_users = !scope->manifest->kernels[step.kernel].text;
    TRY(read_extents(scope, item, "grid", is_users, &spec->grid));
    TRY(read_extents(scope, item, "block", is_users, &spec->block));
    TRY(read_extents(scope, item, "cluster", false, &spec->cluster));
    TRY(scope_optional(scope, item, "shared", &spec->shared));
    TRY(scope_optional(scope, item, "flops", &spec->flops));
    TRY(scope_flag(scope, item, "cooperative", &spec->cooperative));
    TRY(scope_flag(scope, item, "programmatic", &spec->programmatic));
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

Status launch_needs_hopper(const Lowering *lowering, Place place, const char *what) {
    if (lowering->target.sm >= 90) return STATUS_OK;
    return MISTAKE(place, "%s needs sm_90 or later; take %s out of `arch`", what,
                   target_name(lowering->target).text);
}

static Status lower_extents(const Lowering *lowering, const Extents *extents, const char *what,
                            int64_t most, uint32_t sizes[3]) {
    for (int i = 0; i < 3; i++) {
        int64_t size = 1;
        if (extents->sizes[i])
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
    TRY(launch_needs_hopper(lowering, extents->place, "a cluster"));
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
    if (given)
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
    if (spec->cooperative)
        TRY(expression_truth(spec->cooperative, fields, "cooperative", &is_cooperative));
    if (is_cooperative)
        APPEND(lowering->pool, launch->attributes, launch->attribute_count,
               (LaunchAttribute){LAUNCH_COOPERATIVE, {1}});
    if (spec->programmatic)
        TRY(expression_truth(spec->programmatic, fields, "programmatic", &mark->is_programmatic));
    if (mark->is_programmatic && lowering->manifest->kernels[step->kernel].text)
        return MISTAKE(expression_place(spec->programmatic),
                       "the library's kernels don't wait for the one before, so they can't start "
                       "early; remove `programmatic`");
    if (mark->is_programmatic)
        TRY(launch_needs_hopper(lowering, expression_place(spec->programmatic),
                                "a programmatic launch"));
    return spec->flops ? expression_real(spec->flops, fields, "flops", 0, 1e21, flops) : STATUS_OK;
}
