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

// Where the values of a step's operand come from. Its result counts as coming from whichever of its
// operands' sources is latest in this list.
// INPUT is what the trainer fills, and LOCAL is made from this rank's batch. OTHER and the SAME
// ones have the result's size, so that a gradient outranks the rates and factors that it meets.
typedef enum { NOTHING, INPUT, OTHER, SHARED, SAME_INPUT, LOCAL, SAME_SHARED, SAME_LOCAL } Source;

static bool is_input(Source source) { return source == INPUT || source == SAME_INPUT; }

// What a tensor holds, as the graphs are followed.
typedef struct {
    const Argument *local; // where its values were made from this rank's data, or NULL
    bool is_shared;        // it was last made from what the ranks have shared
    bool is_exchanged;     // a collective shares it
    bool is_written;       // by any step; the trainer fills the others
} Flow;

// What one graph has done with a tensor so far.
typedef struct {
    bool is_used;
    bool is_fresh; // it has started this gradient, or added this rank's data to it
    bool is_reset; // it has replaced all of it, so the Flow holds only for the other graphs
    bool is_input; // it has made it from inputs alone, as with rates, masks and checkpoints
} Visit;

typedef struct {
    const Lowering *lowering;
    const Unrolled *program;
    GradientSummary *summaries;
    Flow *flows; // for each tensor
    // The rest is for one graph, as far as it has been read.
    const Step **syncs;     // for each group, or NULL
    Visit *visits;          // for each tensor
    const Argument **early; // for each tensor: its last write from an unsynced gradient, or NULL
    bool trains;            // if not, whatever it makes from its inputs is taken for a checkpoint
} Walk;

// Notes what the graph's steps write and its collectives share. A broadcast that follows no use of
// a gradient only gives the ranks the same start.
static void note_writes(const Walk *walk, const GraphSpec *graph) {
    bool has_trained = false;
    for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
        const bool shares = step->kind == STEP_COLLECTIVE &&
                            (has_trained || step->collective.kind != COLLECTIVE_BROADCAST);
        EACH_TENSOR (one, step) {
            const bool is_weight = walk->program->tensors[one->tensor].role == ROLE_PARAMETER;
            has_trained |= step_computes(step) && walk->program->specs[one->tensor]->group;
            walk->flows[one->tensor].is_written |= one->use != USE_IN;
            walk->flows[one->tensor].is_exchanged |= shares && (is_weight || one->use != USE_IN);
        }
    }
}

// What `one` brings to `result`. `local` gets the place where its unshared values were made.
static Source source_of(const Walk *walk, const Step *step, const Argument *one,
                        const Argument *result, const Argument **local) {
    const TensorSpec *spec = walk->program->specs[one->tensor];
    const Step *sync = spec->group ? walk->syncs[spec->group - 1] : NULL;
    const Visit visit = walk->visits[one->tensor];
    const Flow flow = visit.is_reset ? (Flow){.is_written = true} : walk->flows[one->tensor];
    const bool is_same = view_count(one->view) == view_count(result->view) && !one->is_only_written,
               is_self = one->tensor == result->tensor,
               adds = adds_to(walk->lowering, step, result),
               is_scalar = view_count(one->view) == 1 && !spec->group;
    *local = flow.is_exchanged ? NULL : flow.local;
    if (spec->group) *local = (sync ? sync > step : visit.is_fresh) ? one : NULL;
    if (one->use == USE_OUT || (is_scalar && !is_same)) return NOTHING;
    // A weight counts only in a running average of it, where it outranks the rates.
    if (spec->role == ROLE_PARAMETER)
        return is_same && is_inout(step, result) && !adds ? OTHER : NOTHING;
    if (*local) return is_same || spec->group || step->kind == STEP_MATMUL ? SAME_LOCAL : LOCAL;
    // What is added to a gradient decides, even if it was shared before.
    if (spec->group && is_self && adds) return NOTHING;
    if (spec->group || flow.is_shared || flow.local) return is_same ? SAME_SHARED : SHARED;
    if (visit.is_input && !is_scalar)
        return is_same || step->kind == STEP_MATMUL ? SAME_INPUT : INPUT;
    if (spec->role == ROLE_INPUT || !flow.is_written) return is_scalar ? NOTHING : INPUT;
    return is_same && !is_self && step->kind == STEP_LAUNCH ? OTHER : NOTHING;
}

static Status unshared(const Walk *walk, const Argument *weight, const Argument *local) {
    const Unrolled *program = walk->program;
    const size_t group = program->specs[local->tensor]->group;
    if (!group && walk->flows[weight->tensor].is_exchanged) return STATUS_OK;
    const Status status =
        MISTAKE(weight->place, "this updates '%s' from '%s'", program->tensors[weight->tensor].name,
                program->tensors[local->tensor].name);
    if (!group)
        failure_append(", which line %u makes from this rank's data and nothing shares, so the "
                       "ranks would drift apart; list the gradient under `gradients`, in a group "
                       "with `hook: none` if each rank has a weight of its own; or make '%s' "
                       "state, if it is a statistic of the batches",
                       local->place.line, program->tensors[weight->tensor].name);
    else if (walk->syncs[group - 1])
        failure_append(
            " before its sync, so the ranks would drift apart; move the sync above line %u",
            local->place.line);
    else
        failure_append(", which this graph makes and never shares, so the ranks would drift apart; "
                       "add `sync: %s` above line %u",
                       program->gradients[group - 1].name, local->place.line);
    return status;
}

// Follows this rank's own data into a tensor that the step writes, and refuses that for a weight.
static Status follow(const Walk *walk, const Step *step, const Argument *result) {
    const Tensor *tensors = walk->program->tensors, *tensor = &tensors[result->tensor];
    const Argument *local = NULL, *its;
    Source source = NOTHING;
    // Inputs become this rank's data in a product, in a gradient, or where they meet other tensors.
    bool mixes = step->kind == STEP_MATMUL || walk->program->specs[result->tensor]->group;
    EACH_TENSOR (one, step) {
        const Source next = source_of(walk, step, one, result, &its);
        if (next > source) source = next, local = its;
        if (one->use == USE_OUT || one->is_only_written || is_input(next)) continue;
        mixes |= view_count(one->view) > 1 || tensors[one->tensor].role == ROLE_PARAMETER;
    }
    if (tensor->role == ROLE_PARAMETER)
        return local && step->kind != STEP_COLLECTIVE ? unshared(walk, result, local) : STATUS_OK;
    Visit *visit = &walk->visits[result->tensor];
    Flow *flow = &walk->flows[result->tensor];
    if (source == NOTHING || (is_input(source) && !(mixes && walk->trains))) {
        const bool is_whole = view_count(result->view) == view_count(view_of(tensor));
        visit->is_reset |= is_whole;
        visit->is_input = is_input(source) ? !flow->is_exchanged : visit->is_input && !is_whole;
        return STATUS_OK;
    }
    // An error names the tensor where the gradient starts: where the size changes, at a product
    // such as dy^T @ x, or beside another gradient that the same kernel makes.
    bool starts = local && (view_count(local->view) != view_count(result->view) ||
                            (step->kind == STEP_MATMUL && step->matmul->is_transposed[0]));
    EACH_TENSOR (one, step) starts |= one == local && is_written(one);
    flow->local = starts || is_input(source) ? result : local;
    flow->is_shared = source == SHARED || source == SAME_SHARED;
    *visit = (Visit){visit->is_used, .is_fresh = visit->is_fresh || flow->local};
    return STATUS_OK;
}

// Follows what is made from a gradient before its sync, such as its norm, and refuses to scale a
// weight or a synced gradient by it. `follow` passes over single numbers, since most are rates.
static Status follow_early(const Walk *walk, const Step *step, const Argument *result) {
    const Unrolled *program = walk->program;
    const TensorSpec *spec = program->specs[result->tensor];
    const Step *sync = spec->group ? walk->syncs[spec->group - 1] : NULL;
    const bool must_agree = (spec->role == ROLE_PARAMETER || (sync && sync < step)) &&
                            !walk->flows[result->tensor].is_exchanged;
    bool is_early = false;
    EACH_TENSOR (one, step) {
        const size_t group = program->specs[one->tensor]->group;
        const Argument *made = walk->early[one->tensor];
        const Step *its_sync = group ? walk->syncs[group - 1] : NULL;
        if (its_sync && its_sync > step && one->use == USE_IN)
            is_early |= program->gradients[group - 1].hook != HOOK_NONE;
        if (!made || one->use == USE_OUT || !views_overlap(one->view, made->view)) continue;
        is_early = true;
        if (must_agree && view_count(one->view) == 1)
            return MISTAKE(
                one->place,
                "'%s' was made on line %u from a gradient before its sync, so it differs "
                "between ranks and they would drift apart; make it after the sync, or "
                "all_reduce it",
                program->tensors[one->tensor].name, made->place.line);
    }
    const Argument **early = &walk->early[result->tensor];
    if (is_early && !spec->group && step->kind != STEP_COLLECTIVE)
        *early = result;
    else if (*early && views_overlap(result->view, (*early)->view))
        *early = NULL;
    return STATUS_OK;
}

static bool have_same_ranks(const CollectiveSpec *a, const CollectiveSpec *b) {
    return strcmp(a->communicator, b->communicator) == 0 &&
           strcmp(a->group ? a->group : "", b->group ? b->group : "") == 0;
}

static Status check_use(Walk *walk, const Step *step, const Argument *argument, size_t group) {
    const Unrolled *program = walk->program;
    const GradientSpec *spec = &program->gradients[group - 1];
    const Step *sync = walk->syncs[group - 1];
    if (step->kind == STEP_COLLECTIVE && step->collective.kind == COLLECTIVE_ALL_REDUCE &&
        argument->use == USE_INOUT && sync && spec->hook != HOOK_NONE &&
        have_same_ranks(&step->collective, &spec->reduce.collective))
        return MISTAKE(argument->place,
                       "`sync: %s` already reduces '%s' over these ranks; remove this step",
                       spec->name, program->tensors[argument->tensor].name);
    GradientSummary *summary = &walk->summaries[argument->tensor];
    const bool makes =
        argument->use != USE_IN && step->kind != STEP_ZERO && !updates_weight(program, step);
    Visit *visit = &walk->visits[argument->tensor];
    visit->is_fresh |= !visit->is_used && argument->use == USE_OUT && !is_inout(step, argument);
    visit->is_used = true;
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
    NEW(pool, walk.visits, program->tensor_count);
    NEW(pool, walk.early, program->tensor_count);
    for (const Step *step = graph->steps; step < end; step++) {
        if (step->kind == STEP_SYNC) walk.syncs[step->group] = step;
        EACH_TENSOR (one, step)
            walk.trains |= step_computes(step) &&
                           (one->use == USE_INOUT || program->specs[one->tensor]->group);
    }
    for (const Step *step = graph->steps; step < end; step++)
        EACH_TENSOR (one, step) {
            const size_t group = program->specs[one->tensor]->group;
            if (is_written(one)) TRY(step_explain(step, follow(&walk, step, one)));
            if (is_written(one)) TRY(step_explain(step, follow_early(&walk, step, one)));
            if (group) TRY(step_explain(step, check_use(&walk, step, one, group)));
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
    EACH_TENSOR (written, before) {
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
    EACH_TENSOR (one, step) {
        const GlobalSpec *global = lowering->program->specs[one->tensor]->global;
        if (one->use != USE_IN && global && kernels[global->kernel].module == module) return true;
    }
    return step->kind == STEP_LAUNCH && kernels[step->kernel].module == module &&
           lowering->cubins[module].has_variables;
}

// A `before` hook moves up to where its bucket fills, past whatever shares no tensor with it.
static Status check_variables(const Lowering *lowering, const Step *before) {
    const uint32_t module = lowering->plan->kernels[before->kernel].module;
    for (size_t g = 0; g < lowering->program->graph_count; g++) {
        const GraphSpec *graph = &lowering->program->graphs[g];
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
    Walk walk = {.lowering = lowering, .program = program};
    if (!program->gradient_count) return STATUS_OK;
    NEW(lowering->pool, walk.summaries, program->tensor_count);
    NEW(lowering->pool, walk.flows, program->tensor_count);
    for (size_t g = 0; g < program->graph_count; g++) note_writes(&walk, &program->graphs[g]);
    for (int round = 0; round < FLOW_ROUNDS; round++) {
        for (size_t g = 0; g < program->graph_count; g++) {
            TRY(walk_graph(lowering->step_pool, walk, &program->graphs[g]));
            pool_free(lowering->step_pool);
        }
    }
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
