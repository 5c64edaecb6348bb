#include "aot/assemble.h"

#include <string.h>

#include "aot/blame.h"
#include "aot/manifest/model/schedule.h"
#include "aot/manifest/unroll/unroll.h"
#include "aot/passes/layout.h"
#include "bundle/cubin.h"

// Says which bundle a mistake was found in, since it may depend on the values.
static Status for_bundle(Pool *pool, const Assembly *assembly, Status status) {
    const Identity *identity = assembly->identity;
    if (status == STATUS_INVALID || status == STATUS_COMPILE)
        failure_append("\n  (building %s for %s%s%s)", identity->name,
                       target_name(identity->target).text, identity->field_count ? " with " : "",
                       fields_show(pool, identity->fields, identity->field_count));
    return status;
}

static Status place_kernel(Pool *pool, size_t index, DigestMap *modules, Unit *units,
                           Assembly *assembly) {
    const Recipe *recipe = assembly->recipe;
    const KernelSpec *kernel = &recipe->manifest->kernels[index];
    const Field *fields = assembly->identity->fields;
    Unit wanted = {.sources = recipe->sources[index], .target = assembly->identity->target};
    const char *entry;
    Key without_entries;
    TRY(kernel_entry(pool, kernel, fields, &entry));
    TRY(kernel_options(pool, kernel, fields, &wanted.options, &wanted.option_count));
    TRY(unit_key(pool, recipe->toolkit, &wanted, &without_entries));
    size_t module;
    TRY(digest_map_number(modules, without_entries.digest, &module));
    if (module == assembly->module_count) units[assembly->module_count++] = wanted;
    Placement *placement = &assembly->placements[index];
    placement->module = (uint32_t)module;
    Unit *unit = &units[placement->module];
    while (placement->entry < unit->entry_count &&
           strcmp(unit->entries[placement->entry], entry) != 0)
        placement->entry++;
    if (placement->entry == unit->entry_count)
        APPEND(pool, unit->entries, unit->entry_count, entry);
    return STATUS_OK;
}

Status assembly_unroll(Pool *pool, Assembly *assembly) {
    return for_bundle(pool, assembly,
                      manifest_unroll(pool, assembly->recipe->manifest, assembly->identity->fields,
                                      &assembly->program));
}

Status assembly_add_units(Batch *batch, Assembly *assembly) {
    Pool *pool = batch->pool;
    const size_t kernel_count = assembly->recipe->manifest->kernel_count;
    DigestMap modules = {.pool = pool};
    Unit *units;
    size_t *tasks;
    NEW(pool, units, kernel_count);
    NEW(pool, tasks, kernel_count);
    NEW(pool, assembly->placements, kernel_count);
    for (size_t i = 0; i < kernel_count; i++)
        TRY(for_bundle(pool, assembly, place_kernel(pool, i, &modules, units, assembly)));
    for (size_t i = 0; i < assembly->module_count; i++)
        TRY(batch_add(batch, &units[i], assembly->key.digest, &tasks[i]));
    for (size_t i = 0; i < kernel_count; i++)
        assembly->placements[i].task = tasks[assembly->placements[i].module];
    return STATUS_OK;
}

Status assembly_blame(const Batch *batch, const Assembly *assembly) {
    const Manifest *manifest = assembly->recipe->manifest;
    const Task *task = batch->failed;
    const KernelSpec *first = NULL;
    for (size_t i = 0; task && i < manifest->kernel_count; i++) {
        const Placement placement = assembly->placements[i];
        if (&batch->tasks[placement.task] != task) continue;
        const KernelSpec *kernel = &manifest->kernels[i];
        if (!first) first = kernel;
        TRY(for_bundle(
            batch->pool, assembly,
            blame_entry(batch->pool, kernel, task, task->unit.entries[placement.entry])));
    }
    return first ? for_bundle(batch->pool, assembly, blame_unit(batch, first, task)) : STATUS_OK;
}

// A cubin loads on any driver of its toolkit's major version. One that NVRTC didn't make may come
// from a later toolkit, and then the plan needs a later driver.
static Status set_module(Plan *plan, uint32_t index, Bytes image) {
    Cubin cubin;
    TRY(cubin_open(image, &cubin));
    plan->modules[index] = (Module){digest_of(image), image.size, image};
    if (plan->needs.driver < 1000 * cubin.cuda_major) plan->needs.driver = 1000 * cubin.cuda_major;
    return STATUS_OK;
}

Status assembly_lower(Pool *pool, const Batch *batch, Assembly *assembly) {
    const Manifest *manifest = assembly->recipe->manifest;
    Plan *plan = &assembly->plan;
    *plan = (Plan){.key_text = assembly->key.text,
                   .needs.driver = 1000 * (uint32_t)assembly->recipe->toolkit->major,
                   .module_count = assembly->module_count,
                   .kernel_count = manifest->kernel_count};
    CompiledEntry *kernels;
    NEW(pool, plan->modules, plan->module_count);
    NEW(pool, plan->kernels, plan->kernel_count);
    NEW(pool, kernels, plan->kernel_count);
    for (size_t i = 0; i < manifest->kernel_count; i++) {
        const Placement placement = assembly->placements[i];
        const UnitResult *result = &batch->tasks[placement.task].result;
        kernels[i] = result->entries[placement.entry];
        plan->kernels[i] = (Kernel){.name = manifest->kernels[i].name,
                                    .symbol = kernels[i].symbol,
                                    .module = placement.module};
        if (!plan->modules[placement.module].size)
            TRY(for_bundle(pool, assembly, set_module(plan, placement.module, result->cubin)));
    }
    return for_bundle(pool, assembly,
                      manifest_lower(pool, manifest, &assembly->program, assembly->identity,
                                     kernels, plan, &assembly->lowered));
}

static Status run_passes(Pool *pool, Assembly *assembly) {
    const Manifest *manifest = assembly->recipe->manifest;
    const Lowered *lowered = &assembly->lowered;
    Plan *plan = &assembly->plan;
    const Graph *unscheduled = plan->graphs;
    Schedule schedule = {0};
    for (size_t i = 0; i < plan->graph_count; i++)
        TRY(edges_infer(pool, &lowered->pieces[i], &plan->graphs[i]));
    if (manifest->has_collectives) {
        ScheduleOptions options;
        TRY(schedule_evaluate(manifest, assembly->identity->fields, &options));
        TRY(schedule_plan(pool, &options, lowered->accesses, lowered->flops, plan, &schedule));
    } else {
        TRY(schedule_only_pack(pool, lowered->accesses, plan));
    }
    TRY(layout_tensors(pool, plan));
    for (size_t i = 0; i < plan->graph_count; i++)
        TRY(marks_apply(pool, lowered->marks[i], unscheduled[i].node_count,
                        schedule.graphs ? schedule.graphs[i].numbers : NULL, &plan->graphs[i]));
    if (!manifest->has_collectives) return STATUS_OK;
    return report_add(pool, lowered->gradients, manifest->gradient_count, &schedule, plan);
}

Status assembly_schedule(Pool *pool, Assembly *assembly) {
    return for_bundle(pool, assembly, run_passes(pool, assembly));
}
