// Reads the steps that call routines: `run` for one, and `each` for that of every part.
#include "aot/manifest/read/step_kinds.h"

Status counter_read(Scope *scope, const Item *item, Control *control) {
    const Item *name = item_member(item, "as");
    if (!name) return STATUS_OK;
    TRY(item_expect(name, ITEM_SCALAR, "as"));
    control->counter = name->text;
    return scope_add_value(scope, name->place, name->text);
}

static Status explain_routine(const Routine *routine, Status status) {
    if (status != STATUS_INVALID) return status;
    failure_append(" (the routine is %s(", routine->name);
    for (size_t i = 0; i < routine->formal_count; i++) {
        const Formal formal = routine->formals[i];
        const bool is_value = formal.use == USE_VALUE;
        failure_append("%s%s%s%s", i ? ", " : "", is_value ? "" : use_names[formal.use],
                       is_value ? "" : " ", formal.name);
    }
    failure_append("), on line %u)", routine->place.line);
    return status;
}

static Status read_call_argument(const Scope *scope, Cursor *cursor, Use use, Step *step) {
    Argument argument = {cursor_place(cursor), .use = use};
    if (use == USE_VALUE)
        TRY(condition_parse(cursor, &argument.value));
    else if (cursor_accept_word(cursor, "null"))
        argument.use = USE_NULL;
    else if (cursor_accept_word(cursor, use_names[use]))
        return scope_read_tensor(scope, cursor, argument.place, use, step);
    else
        return MISTAKE(argument.place, "expected `%s` and a tensor", use_names[use]);
    APPEND(scope->pool, step->arguments, step->argument_count, argument);
    return STATUS_OK;
}

// A routine that takes nothing needs no parentheses.
static Status read_call_arguments(const Scope *scope, Cursor *cursor, Step *step) {
    const Routine *routine = step->control->routine;
    const bool is_open = cursor_accept(cursor, '(');
    for (size_t i = 0; i < routine->formal_count; i++) {
        if (!is_open || cursor_is_at(cursor, ')'))
            return MISTAKE(cursor_place(cursor), "'%s' is missing", routine->formals[i].name);
        if (i) TRY(cursor_expect(cursor, ','));
        TRY(read_call_argument(scope, cursor, routine->formals[i].use, step));
    }
    if (is_open) TRY(cursor_expect(cursor, ')'));
    return cursor_expect_end(cursor);
}

static Status add_call(const Scope *scope, Cursor *cursor, Step step, GraphSpec *graph) {
    TRY(explain_routine(step.control->routine, read_call_arguments(scope, cursor, &step)));
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

Status run_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    Cursor cursor;
    Control *control;
    const Layer *layer;
    Place place;
    const char *name;
    size_t index;
    NEW(scope->pool, control, 1);
    TRY(scope_cursor(scope, item_member(item, "run"), "run", &cursor));
    TRY(scope_read_path(scope, &cursor, &control->path, &layer, &place, &name));
    TRY(at_place(
        place, named_find(NAMED(layer->routines, layer->routine_count), "routine", name, &index)));
    control->routine = &layer->routines[index];
    return add_call(scope, &cursor, (Step){STEP_RUN, place, .control = control}, graph);
}

static bool take_the_same(const Routine *a, const Routine *b) {
    for (size_t i = 0; i < a->formal_count && i < b->formal_count; i++)
        if (a->formals[i].use != b->formals[i].use) return false;
    return a->formal_count == b->formal_count;
}

// Finds a routine that `each` would run below the scope's layer, and checks that all of them take
// the same arguments. `is_seen` marks the layers that it visits.
static Status search_layers(Pool *pool, const Scope *scope, Place place, const char *name,
                            bool *is_seen, const Routine **found) {
    const Layer **queue = NULL;
    size_t count = 0;
    APPEND(pool, queue, count, scope->layer);
    for (size_t next = 0; next < count; next++) {
        for (size_t p = 0; p < queue[next]->part_count; p++) {
            const Layer *layer = queue[next]->parts[p].layer;
            if (is_seen[layer - scope->manifest->layers]) continue;
            is_seen[layer - scope->manifest->layers] = true;
            const Routine *routine = layer_routine(layer, name);
            if (routine && *found && !take_the_same(routine, *found))
                return MISTAKE(place,
                               "the routines '%s' on lines %u and %u take different arguments; "
                               "make them alike, or rename one",
                               name, (*found)->place.line, routine->place.line);
            if (routine)
                *found = routine;
            else
                APPEND(pool, queue, count, layer);
        }
    }
    return STATUS_OK;
}

static Status find_each(Pool *pool, const Scope *scope, Place place, const char *name,
                        const Routine **found) {
    const Manifest *manifest = scope->manifest;
    bool *is_seen;
    NEW(pool, is_seen, manifest->layer_count);
    TRY(search_layers(pool, scope, place, name, is_seen, found));
    if (*found) return STATUS_OK;
    Suggestion suggestion = {.wanted = name};
    for (size_t i = 0; i < manifest->layer_count; i++)
        if (is_seen[i])
            suggestion_offer_all(&suggestion, NAMED(manifest->layers[i].routines,
                                                    manifest->layers[i].routine_count));
    return SUGGESTING(&suggestion, MISTAKE(place, "no part has a routine '%s'", name));
}

Status each_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    Scope inner = *scope;
    Cursor cursor;
    Control *control;
    const char *name;
    NEW(scope->pool, control, 1);
    TRY(counter_read(&inner, item, control));
    TRY(scope_cursor(&inner, item_member(item, "each"), "each", &cursor));
    const Place place = cursor_place(&cursor);
    TRY(cursor_name(&cursor, "a routine's name", &name));
    LOCAL_POOL(scratch);
    TRY(find_each(&scratch, scope, place, name, &control->routine));
    return add_call(&inner, &cursor, (Step){STEP_EACH, place, .control = control}, graph);
}
