#include "aot/manifest/lower/zeroing.h"

#include "aot/manifest/lower/gradient_uses.h"

// One piece of a gradient, as far as one graph has been read.
typedef struct {
    const GradientUse *zeroed;  // the zero step, while the piece holds nothing else
    const GradientUse *carried; // the first to add to what the last launch left, until it is reset
    bool will_be_made;          // anywhere in the graph
    bool is_made, is_reset, is_updated;
    bool may_be_zero; // a change may have zeroed it, and nothing has used it since
} Course;

// One piece, over all the graphs.
typedef struct {
    const GradientUse *carried;
    const GradientUse *stale;     // a graph carries it, updates from it, and leaves it as it is
    const GradientUse *discarded; // the zero step that ends a graph which makes it
    bool is_made, is_read, is_reset;
    bool is_restarted; // reset by a graph that hasn't made it first
    bool is_left;      // a graph makes it, and doesn't end by zeroing it
} Fate;

typedef struct {
    const Lowering *lowering;
    GradientGraph *graphs;
    size_t piece_count;
    Course *courses;
    Fate *fates;
    // For each tensor: the last use to make it in this graph, until something reads it; and how
    // many elements all the graphs reset, which tells what the pieces can't of slices with gaps.
    const GradientUse **unread;
    uint64_t *reset_counts;
} Zeroing;

static const Tensor *tensor_of(const Zeroing *zeroing, const GradientUse *use) {
    return &zeroing->lowering->program->tensors[use->argument->tensor];
}

static Status zeroed_early(const Zeroing *zeroing, const GradientUse *zero,
                           const GradientUse *reader) {
    return step_explain(zero->step,
                        MISTAKE(zero->argument->place,
                                "this zeroes '%s' before the step on line %u has used it, so "
                                "nothing would be learnt; zero it after the update",
                                tensor_of(zeroing, zero)->name, reader->step->place.line));
}

// A graph may leave one gradient at zero while it makes the others, for a branch that it skips.
static Status check_read(const Zeroing *zeroing, const GradientGraph *graph,
                         const GradientUse *use) {
    if (!use->is_update && !use->is_synced && (graph->is_backward || !step_computes(use->step)))
        return STATUS_OK;
    const GradientUse *zero = NULL;
    for (uint64_t p = use->pieces.first; p < use->pieces.end; p++) {
        const Course course = zeroing->courses[p];
        if (!course.zeroed) return STATUS_OK;
        if (graph->is_backward ? course.will_be_made : zeroing->fates[p].is_made)
            zero = course.zeroed;
    }
    return zero ? zeroed_early(zeroing, zero, use) : STATUS_OK;
}

// Zeroing only some of what a step made is a way to freeze those weights.
static Status check_discard(const Zeroing *zeroing, const GradientUse *use) {
    const GradientUse *maker = zeroing->unread[use->argument->tensor];
    if (!maker || maker->step == use->step || !zeroing->fates[maker->pieces.first].is_read ||
        !view_is_dense(use->argument->view) || maker->pieces.first < use->pieces.first ||
        maker->pieces.end > use->pieces.end)
        return STATUS_OK;
    return step_explain(use->step,
                        MISTAKE(use->argument->place,
                                "this %s '%s' before any step has used what line %u made of it, so "
                                "that would never be learnt; move this after the update",
                                use->action == GRADIENT_ZEROED ? "zeroes" : "overwrites",
                                tensor_of(zeroing, use)->name, maker->step->place.line));
}

static void note_reset(const GradientGraph *graph, const Course *course, Fate *fate) {
    fate->is_reset |= !graph->is_setup;
    fate->is_restarted |= !graph->is_setup && !course->is_made;
}

static void note_use(const Zeroing *zeroing, const GradientGraph *graph, const GradientUse *use) {
    const bool resets = use->action <= GRADIENT_REPLACED;
    const bool zeroes = use->action == GRADIENT_ZEROED && view_is_dense(use->argument->view);
    for (uint64_t p = use->pieces.first; p < use->pieces.end; p++) {
        Course *course = &zeroing->courses[p];
        Fate *fate = &zeroing->fates[p];
        // After the graph has made the gradient, such a kernel is taken to set just a part of it.
        if (resets || (use->may_start && !course->is_made)) {
            note_reset(graph, course, fate);
            course->carried = NULL;
            course->is_reset = true;
        } else if (use->action == GRADIENT_ADDED_TO) {
            if (!course->is_reset && !course->carried) course->carried = use;
            if (!fate->carried) fate->carried = course->carried;
        } else {
            course->is_updated |= use->is_update;
        }
        if (zeroes || use->action == GRADIENT_REPLACED || use->action == GRADIENT_ADDED_TO)
            course->zeroed = zeroes ? use : NULL;
        course->is_made |= makes_gradient(use);
        course->may_be_zero = use->may_zero;
    }
    const size_t tensor = use->argument->tensor;
    if (((resets || use->may_start) && !graph->is_setup) || use->may_zero)
        zeroing->reset_counts[tensor] += view_count(use->argument->view);
    if (use->action != GRADIENT_ZEROED) zeroing->unread[tensor] = makes_gradient(use) ? use : NULL;
}

static Status walk_graph(const Zeroing *zeroing, const GradientGraph *graph) {
    for (const GradientUse *use = graph->uses; use < graph->end; use++) {
        zeroing->unread[use->argument->tensor] = NULL;
        for (uint64_t p = use->pieces.first; p < use->pieces.end; p++)
            zeroing->courses[p] = (Course){0};
    }
    for (const GradientUse *use = graph->uses; use < graph->end; use++)
        for (uint64_t p = use->pieces.first; p < use->pieces.end; p++)
            zeroing->courses[p].will_be_made |= makes_gradient(use);
    for (const GradientUse *use = graph->uses; use < graph->end; use++) {
        if (use->action >= GRADIENT_CHANGED)
            TRY(check_read(zeroing, graph, use));
        else if (!makes_gradient(use))
            TRY(check_discard(zeroing, use));
        note_use(zeroing, graph, use);
    }
    for (const GradientUse *use = graph->uses; use < graph->end; use++) {
        for (uint64_t p = use->pieces.first; p < use->pieces.end; p++) {
            const Course *course = &zeroing->courses[p];
            Fate *fate = &zeroing->fates[p];
            if (course->may_be_zero)
                note_reset(graph, course, fate);
            else if (course->is_updated && course->carried)
                fate->stale = course->carried;
            if (course->is_made && course->zeroed) fate->discarded = course->zeroed;
            fate->is_left |= course->is_made && !course->zeroed;
        }
    }
    return STATUS_OK;
}

// For an update in a graph of its own.
static Status check_left(const Zeroing *zeroing, const GradientUse *update) {
    for (uint64_t p = update->pieces.first; p < update->pieces.end; p++)
        if (!zeroing->fates[p].discarded || zeroing->fates[p].is_left) return STATUS_OK;
    return zeroed_early(zeroing, zeroing->fates[update->pieces.first].discarded, update);
}

// One that no step reads is the trainer's to use, and so to zero.
static Status check_zeroed(const Zeroing *zeroing, Fate fate) {
    const GradientUse *adder = fate.stale ? fate.stale : fate.carried;
    if (!adder || !fate.is_read || tensor_of(zeroing, adder)->role == ROLE_SCRATCH)
        return STATUS_OK;
    const uint64_t reset_count = zeroing->reset_counts[adder->argument->tensor];
    if ((fate.stale ? fate.is_restarted : fate.is_reset) &&
        reset_count >= view_count(adder->argument->view))
        return STATUS_OK;
    const char *name = tensor_of(zeroing, adder)->name;
    return step_explain(
        adder->step, MISTAKE(adder->argument->place,
                             "this adds to '%s', and %s is never zeroed between updates, so each "
                             "would also apply all the gradients before it; add `zero: %s` "
                             "after the update or, if this step replaces it, mark it `out`",
                             name, reset_count && !fate.is_reset ? "part of it" : "it",
                             adder->argument->reference->name));
}

static void note_fate(const Zeroing *zeroing, const GradientUse *use) {
    const bool reads =
        use->action == GRADIENT_READ || (use->action == GRADIENT_CHANGED && use->is_update);
    for (uint64_t p = use->pieces.first; p < use->pieces.end; p++) {
        zeroing->fates[p].is_made |= makes_gradient(use);
        zeroing->fates[p].is_read |= reads;
    }
}

Status zeroing_check(const Lowering *lowering) {
    const Unrolled *program = lowering->program;
    Zeroing zeroing = {.lowering = lowering};
    if (program->gradient_count == 0) return STATUS_OK;
    TRY(gradient_uses_list(lowering, &zeroing.graphs, &zeroing.piece_count));
    NEW(lowering->pool, zeroing.courses, zeroing.piece_count);
    NEW(lowering->pool, zeroing.fates, zeroing.piece_count);
    NEW(lowering->pool, zeroing.unread, program->tensor_count);
    NEW(lowering->pool, zeroing.reset_counts, program->tensor_count);
    const GradientGraph *graph, *end = zeroing.graphs + program->graph_count;
    for (graph = zeroing.graphs; graph < end; graph++)
        for (const GradientUse *use = graph->uses; use < graph->end; use++)
            note_fate(&zeroing, use);
    for (graph = zeroing.graphs; graph < end; graph++) TRY(walk_graph(&zeroing, graph));
    for (graph = zeroing.graphs; graph < end; graph++)
        for (const GradientUse *use = graph->uses; use < graph->end && !graph->is_backward; use++)
            if (use->is_update && use->action >= GRADIENT_CHANGED) TRY(check_left(&zeroing, use));
    for (size_t p = 0; p < zeroing.piece_count; p++) TRY(check_zeroed(&zeroing, zeroing.fates[p]));
    return STATUS_OK;
}
