// Refuses the uses of gradients that would build, run, and leave each rank training by itself.
#include <string.h>

#include "aot/manifest/lower/gradient_uses.h"
#include "aot/manifest/lower/nodes.h"

// What all the graphs do with one gradient.
typedef struct {
    bool is_made, is_made_and_synced;
    const Argument *made_unsynced; // by a graph that has no sync for it
    const Argument *read_synced;
    const Argument *changed_synced; // by a step that is neither a zero nor an update
} GradientSummary;

// One graph, as far as it has been read.
typedef struct {
    const Unrolled *program;
    GradientSummary *summaries;
    const Step **syncs;       // for each group, or NULL
    bool *is_used, *is_fresh; // for each tensor; it is fresh if this graph started it anew
} Walk;

static Status check_use(Walk *walk, const Step *step, const Argument *argument, size_t group) {
    const Unrolled *program = walk->program;
    const GradientSpec *spec = &program->gradients[group - 1];
    const char *name = program->tensors[argument->tensor].name;
    const Argument *weight = updated_weight(program, step);
    const Step *sync = walk->syncs[group - 1];
    if (step->kind == STEP_COLLECTIVE && step->collective.kind == COLLECTIVE_ALL_REDUCE &&
        argument->use == USE_INOUT && sync &&
        strcmp(step->collective.communicator, spec->reduce.collective.communicator) == 0)
        return MISTAKE(argument->place,
                       "`sync: %s` already reduces '%s' over these ranks; remove this step",
                       spec->name, name);
    if (weight && argument->use != USE_OUT && walk->is_fresh[argument->tensor] && !sync)
        return MISTAKE(argument->place,
                       "this updates '%s' from '%s', which this graph makes and never shares, so "
                       "the ranks would drift apart; add `sync: %s` above it",
                       program->tensors[weight->tensor].name, name, spec->name);
    GradientSummary *summary = &walk->summaries[argument->tensor];
    const bool makes = argument->use != USE_IN && step->kind != STEP_ZERO && !weight;
    if (!walk->is_used[argument->tensor])
        walk->is_fresh[argument->tensor] = argument->use == USE_OUT;
    walk->is_used[argument->tensor] = true;
    if (sync && sync < step) {
        if (argument->use != USE_OUT && !summary->read_synced) summary->read_synced = argument;
        if (makes && !summary->changed_synced) summary->changed_synced = argument;
    } else if (makes) {
        summary->is_made = true;
        summary->is_made_and_synced |= sync != NULL;
        if (!sync) summary->made_unsynced = argument;
    }
    return STATUS_OK;
}

static Status walk_graph(Pool *pool, Walk walk, const GraphSpec *graph) {
    const Unrolled *program = walk.program;
    const Step *end = graph->steps + graph->step_count;
    NEW(pool, walk.syncs, program->gradient_count);
    NEW(pool, walk.is_used, program->tensor_count);
    NEW(pool, walk.is_fresh, program->tensor_count);
    for (const Step *step = graph->steps; step < end; step++)
        if (step->kind == STEP_SYNC) walk.syncs[step->group] = step;
    for (const Step *step = graph->steps; step < end; step++) {
        for (size_t a = 0; a < step->argument_count; a++) {
            const Argument *argument = &step->arguments[a];
            const size_t group = is_tensor(argument) ? program->specs[argument->tensor]->group : 0;
            if (group) TRY(step_explain(step, check_use(&walk, step, argument, group)));
        }
    }
    return STATUS_OK;
}

static Status check_summary(const Tensor *tensor, GradientSummary summary) {
    if (summary.changed_synced && !summary.is_made)
        return MISTAKE(summary.changed_synced->place,
                       "nothing makes '%s' before its sync, so the ranks would never share what "
                       "this writes; move the sync to the end of the backward or, if '%s' is "
                       "unused, take it out of its group",
                       tensor->name, tensor->name);
    if (tensor->role == ROLE_SCRATCH && summary.made_unsynced && summary.read_synced &&
        !summary.is_made_and_synced)
        return MISTAKE(summary.made_unsynced->place,
                       "another graph syncs and reads '%s', and scratch doesn't last between "
                       "launches; make it state",
                       tensor->name);
    return STATUS_OK;
}

// Refuses a tensor that `before` writes for `after` to read. Every bucket's `before` has run by the
// time of the first `after`, so only the last value would be left.
static Status check_handover(const Unrolled *program, const Step *before, const GraphSpec *after) {
    for (size_t a = 0; a < before->argument_count; a++) {
        const Argument *written = &before->arguments[a];
        if (written->use != USE_OUT || written->tensor >= TENSOR_WIRE) continue;
        const Argument *read = hook_first_use(after, written->tensor);
        if (read && read->use != USE_OUT)
            return MISTAKE(read->place,
                           "there are several buckets, and each would find the last one's '%s' "
                           "here; keep that value in the wire, or raise bucket_bytes to make one",
                           program->tensors[written->tensor].name);
    }
    return STATUS_OK;
}

static bool may_set_variable(const Lowering *lowering, const Step *step, uint32_t module) {
    const Kernel *kernels = lowering->plan->kernels;
    for (const Argument *one = step->arguments; one < step->arguments + step->argument_count;
         one++) {
        if (!is_tensor(one) || one->use == USE_IN) continue;
        const GlobalSpec *global = lowering->program->specs[one->tensor]->global;
        if (global && kernels[global->kernel].module == module) return true;
    }
    return step->kind == STEP_LAUNCH && kernels[step->kernel].module == module &&
           lowering->cubins[module].has_variables;
}

// A `before` hook moves up to where its bucket fills, past whatever shares no tensor with it.
static Status check_variables(const Lowering *lowering, const Step *before) {
    const Unrolled *program = lowering->program;
    const uint32_t module = lowering->plan->kernels[before->kernel].module;
    for (size_t g = 0; g < program->graph_count; g++) {
        const GraphSpec *graph = &program->graphs[g];
        const Step *setter = NULL;
        for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
            if (may_set_variable(lowering, step, module)) setter = step;
            if (setter && step->kind == STEP_SYNC)
                return MISTAKE(
                    before->place,
                    "this hook could run before the step on line %u has set a variable "
                    "of its module; give the hook a file of its own, and pass it a tensor",
                    setter->place.line);
        }
    }
    return STATUS_OK;
}

Status sync_check(const Lowering *lowering, const PlacedGradients *groups) {
    const Unrolled *program = lowering->program;
    Walk walk = {.program = program};
    NEW(lowering->pool, walk.summaries, program->tensor_count);
    for (size_t g = 0; g < program->graph_count && program->gradient_count; g++)
        TRY(walk_graph(lowering->pool, walk, &program->graphs[g]));
    for (size_t i = 0; i < program->tensor_count; i++)
        TRY(check_summary(&program->tensors[i], walk.summaries[i]));
    for (size_t i = 0; i < program->gradient_count; i++) {
        const GradientSpec *group = &program->gradients[i];
        for (size_t s = 0; s < group->before.step_count; s++) {
            TRY(check_variables(lowering, &group->before.steps[s]));
            if (groups[i].bucket_count > 1)
                TRY(check_handover(program, &group->before.steps[s], &group->after));
        }
    }
    return STATUS_OK;
}
