#include "aot/manifest/lower/gradient_uses.h"

const Argument *updated_weight(const Unrolled *program, const Step *step) {
    for (const Argument *one = step->arguments; one < step->arguments + step->argument_count; one++)
        if (is_tensor(one) && one->use != USE_IN && step_computes(step) &&
            program->tensors[one->tensor].role == ROLE_PARAMETER)
            return one;
    return NULL;
}

// What a tensor is to the updates.
typedef enum { PART_NONE, PART_WEIGHT, PART_GRADIENT, PART_MOMENT } Part;

// Whether the argument has an element for each of `other`'s, and is neither a weight nor an input.
static bool is_sized_like(const Unrolled *program, const Argument *one, const Argument *other) {
    if (!is_tensor(one) || one->tensor == other->tensor) return false;
    const uint32_t role = program->tensors[one->tensor].role;
    return role != ROLE_PARAMETER && role != ROLE_INPUT &&
           view_count(one->view) == view_count(other->view);
}

// Notes the parts of an update's arguments. Of those with the weight's size, one that it only reads
// is a gradient, even in no group, and one that it changes beside a gradient is a moment.
static void note_update(const Unrolled *program, const Step *step, Part *parts) {
    const Argument *weight = updated_weight(program, step),
                   *end = step->arguments + step->argument_count;
    if (!weight || weight->use != USE_INOUT) return;
    if (!parts[weight->tensor]) parts[weight->tensor] = PART_WEIGHT;
    if (step->kind != STEP_LAUNCH) return;
    bool has_gradient = false;
    for (const Argument *one = step->arguments; one < end; one++) {
        if (!is_sized_like(program, one, weight)) continue;
        const uint32_t type = program->tensors[one->tensor].type;
        const bool is_float =
            type == TYPE_F64 || type == TYPE_F32 || type == TYPE_BF16 || type == TYPE_F16;
        if (one->use == USE_IN && is_float && view_count(one->view) > 1)
            parts[one->tensor] = PART_GRADIENT;
        has_gradient |= parts[one->tensor] == PART_GRADIENT;
    }
    for (const Argument *one = step->arguments; one < end && has_gradient; one++)
        if (is_sized_like(program, one, weight) && one->use == USE_INOUT &&
            view_count(one->view) > 1 && !parts[one->tensor])
            parts[one->tensor] = PART_MOMENT;
}

static Status find_parts(const Lowering *lowering, Part **parts) {
    const Unrolled *program = lowering->program;
    const GraphSpec *graph, *end = program->graphs + program->graph_count;
    NEW(lowering->pool, *parts, program->tensor_count);
    for (size_t i = 0; i < program->tensor_count; i++)
        if (program->specs[i]->group) (*parts)[i] = PART_GRADIENT;
    for (graph = program->graphs; graph < end; graph++)
        for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++)
            note_update(program, step, *parts);
    return STATUS_OK;
}

// Whether the step belongs to the start of training: it zeroes a moment, or gives a trained weight
// values that it makes from no other, copies from an input, or takes from another rank.
static bool sets_up(const Unrolled *program, const Part *parts, const Step *step) {
    bool writes = false, reads = false, has_input = false;
    for (const Argument *one = step->arguments; one < step->arguments + step->argument_count;
         one++) {
        if (!is_tensor(one)) continue;
        if (step->kind == STEP_ZERO && parts[one->tensor] == PART_MOMENT) return true;
        has_input |= program->tensors[one->tensor].role == ROLE_INPUT;
        if (program->tensors[one->tensor].role != ROLE_PARAMETER) continue;
        writes |= one->use != USE_IN && parts[one->tensor] == PART_WEIGHT;
        reads |= one->use != USE_OUT;
    }
    if (step->kind == STEP_COLLECTIVE)
        return writes && step->collective.kind == COLLECTIVE_BROADCAST;
    return writes && !reads && (step->kind != STEP_COPY || has_input);
}

// Whether another of the step's arguments has this use of the same memory.
static bool is_also(const Step *step, const Argument *argument, Use use) {
    for (const Argument *one = step->arguments; one < step->arguments + step->argument_count; one++)
        if (one != argument && one->use == use && one->tensor == argument->tensor &&
            views_overlap(one->view, argument->view))
            return true;
    return false;
}

static void classify(const Lowering *lowering, bool is_after_backward, GradientUse *use) {
    const Step *step = use->step;
    const Argument *argument = use->argument;
    if (step->kind == STEP_ZERO)
        use->action = GRADIENT_ZEROED;
    else if (argument->use == USE_IN)
        use->action = GRADIENT_READ;
    else if (argument->use == USE_OUT && !is_also(step, argument, USE_IN))
        use->action = GRADIENT_REPLACED;
    else
        use->action =
            is_after_backward || !step_computes(step) ? GRADIENT_CHANGED : GRADIENT_ADDED_TO;
    // No built-in kernel zeroes a gradient.
    use->may_zero = use->action == GRADIENT_CHANGED && argument->declaration &&
                    !lowering->manifest->kernels[step->kernel].text &&
                    declaration_may_write(argument->declaration) &&
                    !(argument->declaration->flags & DECLARED_ACCUMULATES);
    use->may_start = use->action == GRADIENT_ADDED_TO && argument->is_only_written &&
                     !is_also(step, argument, USE_IN);
}

static Status list_graph(const Lowering *lowering, const Part *parts, const GraphSpec *spec,
                         GradientGraph *graph) {
    const Unrolled *program = lowering->program;
    const Step *end = spec->steps + spec->step_count;
    bool *is_synced, has_sync = false, has_updated = false, reads = false;
    size_t count = 0;
    NEW(lowering->pool, is_synced, program->gradient_count + 1);
    for (const Step *step = spec->steps; step < end; step++) has_sync |= step->kind == STEP_SYNC;
    for (const Step *step = spec->steps; step < end; step++) {
        if (step->kind == STEP_SYNC) is_synced[step->group + 1] = true;
        graph->is_setup |= sets_up(program, parts, step);
        for (const Argument *one = step->arguments; one < step->arguments + step->argument_count;
             one++) {
            if (!is_tensor(one) || parts[one->tensor] != PART_GRADIENT) continue;
            // `in g, out g` is one use, like `inout g`.
            if (one->use == USE_IN && is_also(step, one, USE_OUT)) continue;
            GradientUse use = {step, one, &program->tensors[one->tensor],
                               .is_update = updated_weight(program, step) != NULL,
                               .is_synced = is_synced[program->specs[one->tensor]->group]};
            has_updated |= use.is_update;
            classify(lowering, use.is_synced || use.is_update || (has_updated && !has_sync), &use);
            graph->is_backward |= makes_gradient(&use);
            reads |= use.action >= GRADIENT_ADDED_TO;
            APPEND(lowering->pool, graph->uses, count, use);
        }
    }
    if (!count) NEW(lowering->pool, graph->uses, 0);
    graph->end = graph->uses + count;
    graph->is_setup &= !reads && !has_sync;
    return STATUS_OK;
}

Status gradient_uses_list(const Lowering *lowering, GradientGraph **graphs, size_t *piece_count) {
    const Unrolled *program = lowering->program;
    Range *ranges = NULL;
    size_t count = 0;
    Part *parts;
    TRY(find_parts(lowering, &parts));
    NEW(lowering->pool, *graphs, program->graph_count);
    const GradientGraph *end = *graphs + program->graph_count;
    for (GradientGraph *graph = *graphs; graph < end; graph++) {
        TRY(list_graph(lowering, parts, &program->graphs[graph - *graphs], graph));
        for (const GradientUse *use = graph->uses; use < graph->end; use++) {
            const Argument *argument = use->argument;
            APPEND(lowering->pool, ranges, count,
                   (Range){(uint32_t)argument->tensor, argument->view.offset,
                           view_end(argument->view)});
        }
    }
    TRY(ranges_cut(lowering->pool, ranges, count, piece_count));
    for (const GradientGraph *graph = *graphs; graph < end && count; graph++)
        for (GradientUse *use = graph->uses; use < graph->end; use++) use->pieces = *ranges++;
    return STATUS_OK;
}
