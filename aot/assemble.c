#include "aot/assemble.h"

#include <string.h>

#include "aot/blame.h"
#include "aot/manifest/lower.h"
#include "aot/manifest/options.h"
#include "aot/passes/layout.h"
#include "aot/stage.h"
#include "base/phase.h"
#include "bundle/bundle.h"

// Raise this when a manifest's bundle can change though nothing else in its revision does.
// The golden bundle's test fails until it is.
enum { RECIPE_VERSION = 4 };

Status recipe_make(Pool *pool, const Manifest *manifest, const Toolkit *toolkit, double time_limit,
                   Recipe *recipe) {
    *recipe = (Recipe){.manifest = manifest, .toolkit = toolkit};
    SourceReader reader = {.pool = pool, .toolkit = toolkit, .time_limit = time_limit};
    Text text = {.pool = pool};
    text_format(&text, "recipe %d\ncompiler %s\n", RECIPE_VERSION, toolkit->identity);
    NEW(pool, recipe->sources, manifest->kernel_count);
    for (size_t i = 0; i < manifest->kernel_count; i++) {
        const KernelSpec *kernel = &manifest->kernels[i];
        if (kernel->text)
            TRY(sources_from_text(&reader, kernel->source, kernel->text, &recipe->sources[i]));
        else
            TRY(at_place(kernel->source_place,
                         sources_read(&reader, kernel->source, kernel->include,
                                      kernel->include_count, &recipe->sources[i])));
        text_format(&text, "sources %s %s\n", kernel->name,
                    digest_hex(recipe->sources[i]->digest).text);
    }
    manifest_describe(&text, manifest);
    TRY(text_to_string(&text, &recipe->text));
    recipe->revision = digest_of(bytes_of_string(recipe->text));
    return STATUS_OK;
}

// Says which bundle a mistake was found in, since it may depend on the values.
static Status for_bundle(Pool *pool, const Assembly *assembly, Status status) {
    const Identity *identity = assembly->identity;
    if (status == STATUS_INVALID || status == STATUS_COMPILE)
        failure_append("\n  (building %s for %s%s%s)", identity->name,
                       target_name(identity->target).text, identity->field_count ? " with " : "",
                       fields_show(pool, identity->fields, identity->field_count));
    return status;
}

static Status announce(Pool *pool, Events *events, const char *name, const Recipe *recipe,
                       const Unrolled *program, const Plan *plan) {
    size_t node_count = 0;
    for (size_t i = 0; i < program->graph_count; i++)
        node_count += plan ? plan->graphs[i].node_count : program->graphs[i].step_count;
    return stage_announce(pool, events, name, recipe->text, node_count, plan);
}

static Status place_kernel(Pool *pool, const Recipe *recipe, size_t index, DigestMap *modules,
                           Unit *units, Assembly *assembly) {
    const KernelSpec *kernel = &recipe->manifest->kernels[index];
    const Field *fields = assembly->identity->fields;
    Unit wanted = {.sources = recipe->sources[index], .target = assembly->identity->target};
    const char *entry;
    Key without_entries;
    TRY(kernel_entry(pool, kernel, fields, &entry));
    TRY(kernel_options(pool, kernel, fields, &wanted.options, &wanted.option_count));
    TRY(unit_key(pool, recipe->toolkit, &wanted, &without_entries));
    if (!digest_map_find(modules, without_entries.digest)) {
        units[assembly->module_count] = wanted;
        TRY(digest_map_put(modules, without_entries.digest, assembly->module_count++));
    }
    Placement *placement = &assembly->placements[index];
    placement->module = (uint32_t)*digest_map_find(modules, without_entries.digest);
    Unit *unit = &units[placement->module];
    while (placement->entry < unit->entry_count &&
           strcmp(unit->entries[placement->entry], entry) != 0)
        placement->entry++;
    if (placement->entry == unit->entry_count)
        APPEND(pool, unit->entries, unit->entry_count, entry);
    return STATUS_OK;
}

Status assembly_begin(const Recipe *recipe, Batch *batch, Assembly *assembly) {
    Pool *pool = batch->pool;
    const size_t kernel_count = recipe->manifest->kernel_count;
    DigestMap modules = {.pool = pool};
    Unit *units;
    size_t *tasks;
    events_scope(batch->cache->events, assembly->identity->name, assembly->key.digest);
    TRY(for_bundle(
        pool, assembly,
        manifest_unroll(pool, recipe->manifest, assembly->identity->fields, &assembly->program)));
    TRY(announce(pool, batch->cache->events, "before_build", recipe, &assembly->program, NULL));
    NEW(pool, units, kernel_count);
    NEW(pool, tasks, kernel_count);
    NEW(pool, assembly->placements, kernel_count);
    for (size_t i = 0; i < kernel_count; i++)
        TRY(for_bundle(pool, assembly, place_kernel(pool, recipe, i, &modules, units, assembly)));
    for (size_t i = 0; i < assembly->module_count; i++)
        TRY(batch_add(batch, &units[i], assembly->key.digest, &tasks[i]));
    for (size_t i = 0; i < kernel_count; i++)
        assembly->placements[i].task = tasks[assembly->placements[i].module];
    return STATUS_OK;
}

Status assembly_blame(const Recipe *recipe, const Batch *batch, const Assembly *assembly) {
    const Task *task = batch->failed;
    const KernelSpec *first = NULL;
    for (size_t i = 0; task && i < recipe->manifest->kernel_count; i++) {
        const Placement placement = assembly->placements[i];
        if (&batch->tasks[placement.task] != task) continue;
        const KernelSpec *kernel = &recipe->manifest->kernels[i];
        if (!first) first = kernel;
        TRY(for_bundle(
            batch->pool, assembly,
            blame_entry(batch->pool, kernel, task, task->unit.entries[placement.entry])));
    }
    return first ? for_bundle(batch->pool, assembly, blame_unit(batch, first, task)) : STATUS_OK;
}

static Status run_passes(Pool *pool, const Manifest *manifest, const Field *fields,
                         const Lowered *lowered, Plan *plan) {
    const Graph *unscheduled = plan->graphs;
    Schedule schedule = {0};
    for (size_t i = 0; i < plan->graph_count; i++)
        TRY(edges_infer(pool, &lowered->pieces[i], &plan->graphs[i]));
    if (manifest->has_collectives) {
        ScheduleOptions options;
        TRY(options_evaluate(manifest, fields, &options));
        TRY(schedule_plan(pool, &options, lowered->accesses, lowered->flops, plan, &schedule));
    } else {
        TRY(schedule_only_pack(pool, lowered->accesses, plan));
    }
    TRY(layout_tensors(pool, plan));
    for (size_t i = 0; i < plan->graph_count; i++)
        TRY(marks_apply(pool, lowered->marks[i], unscheduled[i].node_count,
                        schedule.numbers ? schedule.numbers[i] : NULL, &plan->graphs[i]));
    if (!manifest->has_collectives) return STATUS_OK;
    return report_add(pool, lowered->gradients, manifest->gradient_count, &schedule, plan);
}

Status assembly_finish(Pool *pool, const Recipe *recipe, const Batch *batch,
                       const Assembly *assembly, Bytes **parts, size_t *count) {
    const Manifest *manifest = recipe->manifest;
    Events *events = batch->cache->events;
    events_scope(events, manifest->name, assembly->key.digest);
    // A cubin loads on any driver of its toolkit's major version.
    Plan plan = {.key_text = assembly->key.text,
                 .needs.driver = 1000 * (uint32_t)recipe->toolkit->major,
                 .module_count = assembly->module_count};
    CompiledKernel *kernels;
    NEW(pool, plan.modules, plan.module_count);
    NEW(pool, kernels, manifest->kernel_count);
    for (size_t i = 0; i < manifest->kernel_count; i++) {
        const Placement placement = assembly->placements[i];
        const UnitResult *result = &batch->tasks[placement.task].result;
        kernels[i] = (CompiledKernel){placement.module, result->entries[placement.entry].symbol,
                                      result->entries[placement.entry].prototype,
                                      result->entries[placement.entry].shared};
        if (!plan.modules[placement.module].size)
            plan.modules[placement.module] =
                (Module){digest_of(result->cubin), result->cubin.size, result->cubin};
    }
    Lowered lowered;
    TRY(for_bundle(pool, assembly,
                   PHASE("lower", manifest_lower(pool, manifest, &assembly->program,
                                                 assembly->identity, kernels, &plan, &lowered))));
    TRY(announce(pool, events, "after_capture", recipe, &assembly->program, &plan));
    TRY(for_bundle(pool, assembly,
                   PHASE("schedule",
                         run_passes(pool, manifest, assembly->identity->fields, &lowered, &plan))));
    TRY(announce(pool, events, "after_schedule", recipe, &assembly->program, &plan));
    TRY(bundle_parts(pool, &plan, parts, count));
    return announce(pool, events, "after_backend_done", recipe, &assembly->program, &plan);
}
