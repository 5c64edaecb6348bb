#include "aot/manifest/lower/gradient_uses.h"

const Argument *updated_weight(const Unrolled *program, const Step *step) {
    for (const Argument *one = step->arguments; one < step->arguments + step->argument_count; one++)
        if (is_tensor(one) && one->use != USE_IN && step_computes(step) &&
            program->tensors[one->tensor].role == ROLE_PARAMETER)
            return one;
    return NULL;
}

// Whether the step writes a weight that it makes from no other, or takes one from another rank.
static bool sets_weight(const Unrolled *program, const Step *step) {
    bool writes = false, reads = false;
    for (const Argument *one = step->arguments; one < step->arguments + step->argument_count;
         one++) {
        if (!is_tensor(one) || program->tensors[one->tensor].role != ROLE_PARAMETER) continue;
        writes |= one->use != USE_IN;
        reads |= one->use != USE_OUT;
    }
    if (step->kind == STEP_COLLECTIVE)
        return writes && step->collective.kind == COLLECTIVE_BROADCAST;
    return writes && !reads && step->kind != STEP_COPY;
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

static Status list_graph(const Lowering *lowering, const GraphSpec *spec, GradientGraph *graph) {
    const Unrolled *program = lowering->program;
    const Step *end = spec->steps + spec->step_count;
    bool *is_synced, has_sync = false, has_updated = false, reads = false;
    size_t count = 0;
    NEW(lowering->pool, is_synced, program->gradient_count + 1);
    for (const Step *step = spec->steps; step < end; step++) has_sync |= step->kind == STEP_SYNC;
    for (const Step *step = spec->steps; step < end; step++) {
        if (step->kind == STEP_SYNC) is_synced[step->group + 1] = true;
        graph->is_setup |= sets_weight(program, step);
        for (const Argument *one = step->arguments; one < step->arguments + step->argument_count;
             one++) {
            const size_t group = is_tensor(one) ? program->specs[one->tensor]->group : 0;
            // `in g, out g` is one use, like `inout g`.
            if (!group || (one->use == USE_IN && is_also(step, one, USE_OUT))) continue;
            GradientUse use = {step, one, .is_update = updated_weight(program, step) != NULL,
                               .is_synced = is_synced[group]};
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
    NEW(lowering->pool, *graphs, program->graph_count);
    const GradientGraph *end = *graphs + program->graph_count;
    for (GradientGraph *graph = *graphs; graph < end; graph++) {
        TRY(list_graph(lowering, &program->graphs[graph - *graphs], graph));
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
