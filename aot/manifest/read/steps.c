// Reads the steps of a manifest's `graphs` and routines. The table `forms` lists every
// kind of step, with its keys and its reader.
#include <string.h>

#include "aot/manifest/read/sections.h"
#include "aot/manifest/read/step_kinds.h"

enum { GRAPHS_MAX = 1024 };

// Adds a step for each tensor that is named.
static Status read_zeroed(const Scope *scope, Cursor *cursor, void *context) {
    GraphSpec *graph = context;
    Step step = {STEP_ZERO, .place = cursor_place(cursor)};
    TRY(scope_read_tensor(scope, cursor, step.place, USE_OUT, &step));
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

static Status read_zero(const Scope *scope, const Item *item, GraphSpec *graph) {
    return scope_read_list(scope, item_member(item, "zero"), "zero", "name a tensor", read_zeroed,
                           graph);
}

static Status read_copy(const Scope *scope, const Item *item, GraphSpec *graph) {
    const Item *sides = item_member(item, "copy");
    Step step = {STEP_COPY, .place = sides->place};
    TRY(scope_read_sides(scope, sides, "copy", "`in a, out b`", false, &step));
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

// Adds a step for each group of gradients that is named.
static Status read_synced(const Scope *scope, Cursor *cursor, void *context) {
    Manifest *manifest = scope->manifest;
    GraphSpec *graph = context;
    Step step = {STEP_SYNC, .place = cursor_place(cursor)};
    const char *name;
    TRY(cursor_name(cursor, "a name", &name));
    TRY(at_place(step.place, named_find(NAMED(manifest->gradients, manifest->gradient_count),
                                        "group of gradients", name, &step.group)));
    manifest->has_collectives = manifest->gradients[step.group].is_synced = true;
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

static Status read_sync(const Scope *scope, const Item *item, GraphSpec *graph) {
    const Item *sync = item_member(item, "sync"), *name = item_member(item, "no_sync");
    const size_t first = graph->step_count;
    if (scope->manifest->gradient_count == 0)
        return MISTAKE(sync->place, "sync takes a group of gradients, and there is none; list the "
                                    "tensors in one under `gradients`");
    TRY(scope_read_list(scope, sync, "sync", "name a group of gradients", read_synced, graph));
    if (!name) return STATUS_OK;
    TRY(item_expect(name, ITEM_SCALAR, "no_sync"));
    TRY(manifest_check_name(name, "a graph"));
    Value value;
    TRY(value_parse(name->text, &value));
    if (value.type == VALUE_BOOL || is_old_boolean(name, &value))
        return MISTAKE(name->place, "no_sync takes a name for the new graph, such as accumulate");
    graph->steps[first].no_sync = name;
    return STATUS_OK;
}

static Status read_steps(const Scope *scope, const Item *list, const char *what, GraphSpec *graph);

// A step with `steps`, and perhaps `repeat`.
static Status read_group(const Scope *scope, const Item *item, GraphSpec *graph) {
    Scope inner = *scope;
    Control *control;
    const Item *steps;
    NEW(scope->pool, control, 1);
    TRY(item_require(item, "a repeat", "steps", &steps));
    TRY(scope_optional(scope, item, "repeat", &control->count));
    TRY(scope_flag(scope, item, "backwards", &control->backwards));
    TRY(counter_read(&inner, item, control));
    TRY(read_steps(&inner, steps, "steps", &control->body));
    APPEND(scope->pool, graph->steps, graph->step_count,
           (Step){STEP_GROUP, item->place, .control = control});
    return STATUS_OK;
}

// The first key says which kind of step it is. Any may also have `if`.
static const struct {
    const char *keys[12];
    Status (*read)(const Scope *scope, const Item *item, GraphSpec *graph);
} forms[] = {
    {{"zero"}, read_zero},
    {{LAUNCH_KEYS}, launch_read},
    {{"copy"}, read_copy},
    {{"matmul", "scale", "add", "bias", "activation", "pre_activation", "bias_gradient"},
     matmul_read},
    {{"all_reduce", "communicator", "along", "reduction", "factor"}, collective_read},
    {{"reduce_scatter", "communicator", "along", "reduction", "factor"}, collective_read},
    {{"all_gather", "communicator", "along"}, collective_read},
    {{"broadcast", "communicator", "along", "root"}, collective_read},
    {{"all_to_all", "communicator", "along", "send_counts", "receive_counts"}, collective_read},
    {{"send_receive", "communicator", "along", "peers", "shifts"}, collective_read},
    {{"sync", "no_sync"}, read_sync},
    {{"run"}, run_read},
    {{"each", "as"}, each_read},
    {{"repeat", "as", "backwards", "steps"}, read_group},
    {{"steps"}, read_group},
};

static Status check_keys(const Item *item, const char *const *keys) {
    for (size_t i = 0; i < item->count; i++) {
        const Item *key = item->members[i].name;
        if (name_index(keys, key->text) >= 0 || strcmp(key->text, "if") == 0) continue;
        if (!keys[1])
            return MISTAKE(item->place,
                           "a %s step has no other keys; start the next step with '- '", keys[0]);
        const Status status =
            MISTAKE(key->place, "'%s' doesn't go with %s, which takes only", key->text, keys[0]);
        for (size_t k = 1; keys[k]; k++) failure_append("%s %s", k > 1 ? "," : "", keys[k]);
        failure_append("; remove it, or start the next step with '- '");
        return status;
    }
    return STATUS_OK;
}

// A step with a condition becomes a group of one.
static Status read_form(const Scope *scope, const Item *item, size_t form, GraphSpec *graph) {
    TRY(check_keys(item, forms[form].keys));
    if (!item_member(item, "if")) return forms[form].read(scope, item, graph);
    Control *control;
    NEW(scope->pool, control, 1);
    TRY(scope_flag(scope, item, "if", &control->condition));
    TRY(forms[form].read(scope, item, &control->body));
    APPEND(scope->pool, graph->steps, graph->step_count,
           (Step){STEP_GROUP, item->place, .control = control});
    return STATUS_OK;
}

static Status read_step(const Scope *scope, const Item *item, GraphSpec *graph) {
    const char *known[LENGTH(forms) * LENGTH(forms[0].keys)] = {"if"};
    for (size_t f = 0, count = 1; f < LENGTH(forms); f++)
        for (const char *const *key = forms[f].keys; *key; key++)
            if (name_index(known, *key) < 0) known[count++] = *key;
    TRY(item_expect_members(item, "a step", known));
    for (size_t f = 0; f < LENGTH(forms); f++)
        if (item_member(item, forms[f].keys[0])) return read_form(scope, item, f, graph);
    return MISTAKE(item->place, "a step needs launch, matmul, zero, copy, a collective, sync, run, "
                                "each, repeat or steps");
}

static Status read_steps(const Scope *scope, const Item *list, const char *what, GraphSpec *graph) {
    TRY(item_expect(list, ITEM_LIST, what));
    for (size_t i = 0; i < list->count; i++) TRY(read_step(scope, list->items[i], graph));
    return STATUS_OK;
}

static Status read_routines(Pool *pool, Manifest *manifest, const Layer *layer) {
    for (size_t r = 0; r < layer->routine_count; r++) {
        Routine *routine = &layer->routines[r];
        Scope scope;
        TRY(scope_of_layer(pool, manifest, layer, &scope));
        scope.routine = routine;
        for (size_t i = 0; i < routine->formal_count; i++)
            if (routine->formals[i].use == USE_VALUE)
                TRY(scope_add_value(&scope, routine->place, routine->formals[i].name));
        TRY(read_steps(&scope, routine->item, "a routine", &routine->body));
    }
    return STATUS_OK;
}

Status graphs_read(const Scope *scope, const Item *root) {
    Manifest *manifest = scope->manifest;
    const Item *graphs;
    for (size_t i = 0; i < manifest->layer_count; i++)
        TRY(read_routines(scope->pool, manifest, &manifest->layers[i]));
    TRY(read_routines(scope->pool, manifest, &manifest->root));
    TRY(item_require_as(root, "a manifest", "graphs", ITEM_MAPPING, &graphs));
    if (graphs->count == 0)
        return MISTAKE(graphs->place, "graphs is empty; a program needs one graph or more");
    if (graphs->count > GRAPHS_MAX)
        return MISTAKE(graphs->place, "a manifest can have at most %d graphs", GRAPHS_MAX);
    for (size_t g = 0; g < graphs->count; g++) {
        const Member member = graphs->members[g];
        GraphSpec graph = {.name = member.name->text, .place = member.value->place};
        TRY(manifest_check_name(member.name, "a graph"));
        TRY(read_steps(scope, member.value, "a graph", &graph));
        APPEND(scope->pool, manifest->graphs, manifest->graph_count, graph);
    }
    return STATUS_OK;
}
