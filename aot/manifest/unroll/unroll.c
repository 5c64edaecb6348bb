#include "aot/manifest/unroll/unroll.h"

#include <stdlib.h>
#include <string.h>

#include "aot/manifest/unroll/no_sync.h"
#include "aot/manifest/unroll/parts.h"

// The passes keep something for each tensor in each graph.
enum { GRAPH_TENSORS_MAX = 1 << 24 };

typedef struct {
    Pool *pool;
    Unrolled *program;
    Instance root;
    GraphSpec *graph;
} Unroller;

// One run of a routine, or a graph's own steps.
typedef struct {
    Instance *instance;
    const Argument *actuals; // for each formal
    size_t *locals;          // as the instance's tensors, and then the run's number
    Field *fields;
    size_t field_count;
    const char *within, *block;
    int depth;
} Frame;

static Status find_tensor(Unroller *unroller, const Frame *frame, const Reference *reference,
                          size_t *tensor) {
    Instance *instance = reference->origin == ORIGIN_MANIFEST ? &unroller->root : frame->instance;
    TRY(instance_follow(&reference->path, frame->fields, &instance));
    const TensorSpec *spec = reference->tensor;
    size_t *tensor_number =
        &(spec->is_local ? frame->locals : instance->tensors)[spec - instance->layer->tensors];
    size_t run = 0;
    if (spec->is_local) {
        size_t *number = &frame->locals[instance->layer->tensor_count];
        if (!*number) *number = ++instance->runs;
        run = *number;
    }
    if (!*tensor_number)
        TRY(instance_add_tensor(unroller->pool, instance, spec, run, unroller->program,
                                tensor_number));
    *tensor = *tensor_number - 1;
    return STATUS_OK;
}

static Status resolve(Unroller *unroller, const Frame *frame, Argument *argument) {
    const Reference *reference = argument->reference;
    if (!is_tensor(argument) || reference->origin == ORIGIN_HOOK) return STATUS_OK;
    if (reference->origin == ORIGIN_FORMAL) {
        const Argument *actual = &frame->actuals[reference->formal];
        if (actual->use == USE_NULL) {
            argument->use = USE_NULL;
            return STATUS_OK;
        }
        argument->tensor = actual->tensor;
        argument->view = actual->view;
    } else {
        TRY(find_tensor(unroller, frame, reference, &argument->tensor));
        argument->view = view_of(&unroller->program->tensors[argument->tensor]);
    }
    return view_slice(unroller->pool, reference->name, reference->subscripts,
                      reference->subscript_count, frame->fields, &argument->view);
}

// Gives the step arguments of its own.
static Status resolve_all(Unroller *unroller, const Frame *frame, Step *step) {
    if (step->argument_count == 0) return STATUS_OK;
    NEED(step->arguments = pool_copy(unroller->pool, step->arguments,
                                     step->argument_count * sizeof *step->arguments));
    for (size_t i = 0; i < step->argument_count; i++) {
        Argument *argument = &step->arguments[i];
        TRY(resolve(unroller, frame, argument));
        if (argument->use == USE_NULL && step->kind < STEP_GROUP &&
            (step->kind != STEP_LAUNCH || argument->map))
            return MISTAKE(argument->place, "'%s' is null here, and this needs a tensor",
                           argument->reference->name);
    }
    return STATUS_OK;
}

static Status check_collective_sides(const Tensor *tensors, const Step *step) {
    const char *name = collective_names[step->collective.kind];
    const Argument *sides = step->arguments;
    for (size_t i = 0; i < step->argument_count; i++)
        if (!view_is_dense(sides[i].view))
            return MISTAKE(sides[i].place, "this slice has gaps, and %s takes none; copy it first",
                           name);
    const Tensor *from = &tensors[sides[0].tensor];
    for (size_t i = 1; i < step->argument_count; i++) {
        const Tensor *to = &tensors[sides[i].tensor];
        // Sends may overlap. Lowering checks a send_receive's messages against each other.
        if (step->collective.kind != COLLECTIVE_SEND_RECEIVE && from == to &&
            views_overlap(sides[0].view, sides[i].view))
            return MISTAKE(sides[i].place, "'%s' is on both sides; %s takes %s", to->name, name,
                           collective_form(step->collective.kind));
        if (from->type != to->type)
            return MISTAKE(sides[i].place,
                           "'%s' is %s and '%s' is %s; a collective converts nothing", from->name,
                           type_names[from->type], to->name, type_names[to->type]);
    }
    return STATUS_OK;
}

static Status add_step(Unroller *unroller, const Frame *frame, Step step) {
    GraphSpec *graph = unroller->graph;
    step.fields = frame->fields;
    step.within = frame->within;
    step.block = frame->block;
    TRY(resolve_all(unroller, frame, &step));
    if (step.kind == STEP_COLLECTIVE)
        TRY(check_collective_sides(unroller->program->tensors, &step));
    if (graph->step_count == PLAN_NODES_MAX)
        return MISTAKE(graph->place, "a graph must have from 1 to %d steps", PLAN_NODES_MAX);
    APPEND(unroller->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

// The frame, with the step's counter if it has one.
static Status count(Unroller *unroller, const Frame *frame, const Step *step, int64_t value,
                    Frame *counted) {
    *counted = *frame;
    // Repeats that add no step must end too.
    TRY(unrolled_grow(unroller->program, step->place,
                      step->control->counter ? frame->field_count + 1 : 1));
    if (!step->control->counter) return STATUS_OK;
    TRY(fields_extend(unroller->pool, frame->fields, frame->field_count, 1, &counted->fields));
    counted->fields[counted->field_count++].value = value_int(value);
    return STATUS_OK;
}

static Status unroll_steps(Unroller *unroller, const Frame *frame, const GraphSpec *steps);

static Status read_control(const Control *control, const Field *fields, int64_t *times,
                           bool *is_backwards) {
    bool holds = true;
    TRY(expression_truth(control->condition, fields, "if", &holds));
    *times = holds;
    TRY(expression_integer(control->count, fields, "repeat", 0, PLAN_NODES_MAX, times));
    return expression_truth(control->backwards, fields, "backwards", is_backwards);
}

static Status unroll_group(Unroller *unroller, const Frame *frame, const Step *step) {
    int64_t times = 0;
    bool is_backwards = false;
    TRY(routine_explain(frame->within,
                        read_control(step->control, frame->fields, &times, &is_backwards)));
    for (int64_t i = 0; i < times; i++) {
        Frame counted;
        TRY(count(unroller, frame, step, is_backwards ? times - 1 - i : i, &counted));
        TRY(unroll_steps(unroller, &counted, &step->control->body));
    }
    return STATUS_OK;
}

static Status enter(Unroller *unroller, const Frame *caller, Step step, const Routine *routine,
                    Frame *frame) {
    const Instance *instance = frame->instance;
    // The manifest's own tensors can be many, and none is local.
    const size_t local_count = instance == &unroller->root ? 0 : instance->layer->tensor_count + 1;
    TRY(unrolled_grow(unroller->program, step.place, instance->field_count + local_count));
    if (caller->depth == NESTING_MAX)
        return MISTAKE(step.place, "routines are nested more than %d deep; does '%s' run itself?",
                       NESTING_MAX, routine->name);
    TRY(resolve_all(unroller, caller, &step));
    frame->actuals = step.arguments;
    frame->depth = caller->depth + 1;
    frame->field_count = instance->field_count;
    TRY(fields_extend(unroller->pool, instance->fields, instance->field_count, step.argument_count,
                      &frame->fields));
    for (size_t i = 0; i < step.argument_count; i++)
        if (step.arguments[i].use == USE_VALUE)
            TRY(expression_evaluate(step.arguments[i].value, caller->fields, true,
                                    &frame->fields[frame->field_count++].value));
    NEW(unroller->pool, frame->locals, local_count);
    NEED(frame->within = pool_format(unroller->pool, "%s%s", instance->prefix, routine->name));
    frame->block = caller->block || instance == &unroller->root ? caller->block : frame->within;
    return STATUS_OK;
}

static Status run(Unroller *unroller, const Frame *caller, const Step *step, Instance *instance,
                  const Routine *routine) {
    Frame frame = {.instance = instance};
    TRY(routine_explain(caller->within, enter(unroller, caller, *step, routine, &frame)));
    return unroll_steps(unroller, &frame, &routine->body);
}

static Status run_each(Unroller *unroller, const Frame *frame, const Step *step,
                       const Instance *owner, int64_t *number) {
    TRY(unrolled_grow(unroller->program, step->place, owner->layer->part_count));
    for (size_t p = 0; p < owner->layer->part_count; p++) {
        const Routine *routine =
            layer_routine(owner->layer->parts[p].layer, step->control->routine->name);
        for (size_t i = 0; i < owner->rows[p].count; i++) {
            Instance *instance = &owner->rows[p].instances[i];
            const int64_t before = *number;
            Frame counted;
            if (routine) {
                TRY(unrolled_grow(unroller->program, step->place, step->argument_count));
                TRY(count(unroller, frame, step, (*number)++, &counted));
                TRY(run(unroller, &counted, step, instance, routine));
            } else {
                TRY(run_each(unroller, frame, step, instance, number));
            }
            // The parts of a row are alike, so if one has nothing to run, none has.
            if (*number == before) break;
        }
    }
    return STATUS_OK;
}

static Status unroll_step(Unroller *unroller, const Frame *frame, const Step *step) {
    TRY(unrolled_grow(unroller->program, step->place, 1 + step->argument_count));
    if (step->kind < STEP_GROUP)
        return routine_explain(frame->within, add_step(unroller, frame, *step));
    if (step->kind == STEP_GROUP) return unroll_group(unroller, frame, step);
    const Routine *routine = step->control->routine;
    if (step->kind == STEP_RUN) {
        Instance *instance = frame->instance;
        TRY(routine_explain(frame->within,
                            instance_follow(&step->control->path, frame->fields, &instance)));
        return run(unroller, frame, step, instance, routine);
    }
    Frame whole = *frame;
    int64_t number = 0;
    if (!whole.block) NEED(whole.block = pool_format(unroller->pool, "each %s", routine->name));
    return run_each(unroller, &whole, step, frame->instance, &number);
}

static Status unroll_steps(Unroller *unroller, const Frame *frame, const GraphSpec *steps) {
    for (size_t i = 0; i < steps->step_count; i++)
        TRY(unroll_step(unroller, frame, &steps->steps[i]));
    return STATUS_OK;
}

static Status unroll_hook(Unroller *unroller, const Frame *frame, GraphSpec *hook) {
    if (hook->step_count == 0) return STATUS_OK;
    NEED(hook->steps = pool_copy(unroller->pool, hook->steps, hook->step_count * sizeof(Step)));
    for (size_t i = 0; i < hook->step_count; i++)
        TRY(resolve_all(unroller, frame, &hook->steps[i]));
    return STATUS_OK;
}

static void renumber(const size_t *numbers, Argument *arguments, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (is_tensor(&arguments[i]) && arguments[i].tensor < TENSOR_WIRE)
            arguments[i].tensor = numbers[arguments[i].tensor];
}

static void renumber_steps(const size_t *numbers, const GraphSpec *graph) {
    for (size_t i = 0; i < graph->step_count; i++)
        renumber(numbers, graph->steps[i].arguments, graph->steps[i].argument_count);
}

static Status sort_tensors(Pool *pool, Unrolled *program) {
    struct {
        Tensor tensor;
        const TensorSpec *spec;
        size_t number;
    } *sorted;
    size_t *numbers;
    NEW(pool, sorted, program->tensor_count);
    NEW(pool, numbers, program->tensor_count);
    for (size_t i = 0; i < program->tensor_count; i++) {
        sorted[i].tensor = program->tensors[i];
        sorted[i].spec = program->specs[i];
        sorted[i].number = i;
    }
    qsort(sorted, program->tensor_count, sizeof *sorted, named_compare);
    for (size_t i = 0; i < program->tensor_count; i++) {
        program->tensors[i] = sorted[i].tensor;
        program->specs[i] = sorted[i].spec;
        numbers[sorted[i].number] = i;
    }
    for (size_t g = 0; g < program->graph_count; g++) renumber_steps(numbers, &program->graphs[g]);
    for (size_t i = 0; i < program->gradient_count; i++) {
        const GradientSpec *group = &program->gradients[i];
        renumber(numbers, group->tensors, group->tensor_count);
        renumber_steps(numbers, &group->before);
        renumber_steps(numbers, &group->after);
    }
    return STATUS_OK;
}

Status manifest_unroll(Pool *pool, const Manifest *manifest, const Field *fields,
                       Unrolled *program) {
    *program = (Unrolled){.compression = manifest->compression};
    Unroller unroller = {.pool = pool, .program = program};
    for (size_t i = 0; i < manifest->gradient_count; i++)
        APPEND(pool, program->gradients, program->gradient_count, manifest->gradients[i]);
    TRY(parts_make(pool, manifest, fields, program, &unroller.root));
    Frame frame = {&unroller.root, .fields = unroller.root.fields,
                   .field_count = manifest->field_count};
    NEW(pool, frame.actuals, 0);
    NEW(pool, frame.locals, 0);
    for (size_t i = 0; i < program->gradient_count; i++) {
        TRY(unroll_hook(&unroller, &frame, &program->gradients[i].before));
        TRY(unroll_hook(&unroller, &frame, &program->gradients[i].after));
    }
    for (size_t g = 0; g < manifest->graph_count; g++) {
        const GraphSpec *written = &manifest->graphs[g];
        APPEND(pool, program->graphs, program->graph_count,
               (GraphSpec){written->name, .place = written->place});
        unroller.graph = &program->graphs[g];
        TRY(unroll_steps(&unroller, &frame, written));
        if (unroller.graph->step_count == 0)
            return MISTAKE(written->place, "a graph must have from 1 to %d steps", PLAN_NODES_MAX);
    }
    if (program->graph_count * program->tensor_count > GRAPH_TENSORS_MAX)
        return MISTAKE(manifest->graphs[0].place,
                       "there are %zu graphs and %zu tensors, and their product can be at most %d; "
                       "split the program",
                       program->graph_count, program->tensor_count, GRAPH_TENSORS_MAX);
    TRY(sort_tensors(pool, program));
    TRY(no_sync_add_graphs(pool, program));
    qsort(program->graphs, program->graph_count, sizeof(GraphSpec), named_compare);
    return STATUS_OK;
}
