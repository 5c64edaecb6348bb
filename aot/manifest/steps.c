// Reads a manifest's `graphs`.
#include <stdlib.h>
#include <string.h>

#include "aot/manifest/collectives.h"
#include "aot/manifest/gradients.h"

static const char *const use_names[] = {"in", "out", "inout", NULL};
static const char *const value_types[] = {"bool", "i8",  "i16", "i32", "i64", "u8",
                                          "u16",  "u32", "u64", "f32", "f64", NULL};

static Status read_reference(Cursor *cursor, const char *what, NamedArray array, size_t *index) {
    const Place place = cursor_place(cursor);
    const char *name;
    TRY(cursor_name(cursor, "a name", &name));
    return at_place(place, named_find(array, what, name, index));
}

static Status read_argument(Cursor *cursor, const Manifest *manifest, Argument *argument) {
    const char *word;
    argument->place = cursor_place(cursor);
    TRY(cursor_name(cursor, "in, out, inout or a type such as i32", &word));
    const int use = name_index(use_names, word);
    if (use >= 0) {
        argument->use = (Use)use;
        return read_reference(cursor, "tensor", NAMED(manifest->tensors, manifest->tensor_count),
                              &argument->tensor);
    }
    if (name_index(value_types, word) < 0) {
        Suggestion suggestion = {.wanted = word};
        for (const char *const *name = use_names; *name; name++)
            suggestion_offer(&suggestion, *name);
        for (const char *const *name = value_types; *name; name++)
            suggestion_offer(&suggestion, *name);
        const Status status = MISTAKE(argument->place,
                                      "an argument starts with how its tensor is used or with its "
                                      "value's type, not with '%s'",
                                      word);
        suggestion_explain(&suggestion);
        return status;
    }
    argument->use = USE_VALUE;
    argument->type = (Type)name_index(type_names, word);
    return expression_parse(cursor, &argument->value);
}

Status manifest_arguments(Cursor *cursor, const Manifest *manifest, Step *step) {
    do {
        Argument argument = {0};
        TRY(read_argument(cursor, manifest, &argument));
        APPEND(cursor->pool, step->arguments, step->argument_count, argument);
    } while (cursor_accept(cursor, ','));
    return STATUS_OK;
}

static Status read_call(Pool *pool, const Manifest *manifest, const Item *item, Step *step) {
    Cursor cursor;
    TRY(manifest_cursor(pool, manifest, item, "launch", &cursor));
    step->place = cursor_place(&cursor);
    TRY(read_reference(&cursor, "kernel", NAMED(manifest->kernels, manifest->kernel_count),
                       &step->kernel));
    TRY(cursor_expect(&cursor, '('));
    if (cursor_accept(&cursor, ')')) return cursor_expect_end(&cursor);
    TRY(manifest_arguments(&cursor, manifest, step));
    TRY(cursor_expect(&cursor, ')'));
    return cursor_expect_end(&cursor);
}

// "a, b" and [a, b] mean the same.
static Status read_extents(Pool *pool, const Manifest *manifest, const Item *step, const char *key,
                           Extents *extents) {
    const Item *item;
    TRY(item_require(step, "a launch", key, &item));
    extents->place = item->place;
    if (item_count(item) == 0)
        return MISTAKE(item->place, "%s is empty; give one to three sizes", key);
    for (size_t i = 0, count = 0; i < item_count(item); i++) {
        Cursor cursor;
        TRY(manifest_cursor(pool, manifest, item_at(item, i), key, &cursor));
        do {
            if (count == LENGTH(extents->sizes))
                return MISTAKE(cursor_place(&cursor), "a %s has at most three sizes", key);
            TRY(expression_parse(&cursor, &extents->sizes[count++]));
        } while (cursor_accept(&cursor, ','));
        TRY(cursor_expect_end(&cursor));
    }
    return STATUS_OK;
}

Status manifest_read_launch(Pool *pool, const Manifest *manifest, const Item *item,
                            GraphSpec *graph) {
    Step step = {.kind = STEP_LAUNCH};
    const Item *shared = item_member(item, "shared"), *flops = item_member(item, "flops");
    TRY(read_call(pool, manifest, item_member(item, "launch"), &step));
    TRY(read_extents(pool, manifest, item, "grid", &step.grid));
    TRY(read_extents(pool, manifest, item, "block", &step.block));
    if (shared) TRY(manifest_expression(pool, manifest, shared, "shared", &step.shared));
    if (flops) TRY(manifest_expression(pool, manifest, flops, "flops", &step.flops));
    APPEND(pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

Status manifest_names(Pool *pool, const Item *item, const char *key, const char *what,
                      NamedArray array, Argument **names, size_t *count) {
    if (item_count(item) == 0) return MISTAKE(item->place, "%s is empty; name a %s", key, what);
    for (size_t i = 0; i < item_count(item); i++) {
        Cursor cursor;
        TRY(manifest_cursor(pool, &(Manifest){0}, item_at(item, i), key, &cursor));
        do {
            Argument name = {.place = cursor_place(&cursor), .use = USE_OUT};
            TRY(read_reference(&cursor, what, array, &name.tensor));
            APPEND(pool, *names, *count, name);
        } while (cursor_accept(&cursor, ','));
        TRY(cursor_expect_end(&cursor));
    }
    return STATUS_OK;
}

// A step for each tensor that is named.
static Status read_zero(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph) {
    Argument *names = NULL;
    size_t count = 0;
    TRY(manifest_names(pool, item_member(item, "zero"), "zero", "tensor",
                       NAMED(manifest->tensors, manifest->tensor_count), &names, &count));
    for (Argument *name = names; count--; name++)
        APPEND(pool, graph->steps, graph->step_count,
               (Step){STEP_ZERO, name->place, .arguments = name, .argument_count = 1});
    return STATUS_OK;
}

// A step for each group that is named.
static Status read_sync(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph) {
    const Item *sync = item_member(item, "sync");
    Argument *names = NULL;
    size_t count = 0;
    if (manifest->gradient_count == 0)
        return MISTAKE(sync->place, "sync takes a group of gradients, and there is none; list the "
                                    "tensors in one under `gradients`");
    TRY(manifest_names(pool, sync, "sync", "group of gradients",
                       NAMED(manifest->gradients, manifest->gradient_count), &names, &count));
    for (const Argument *name = names; count--; name++)
        APPEND(pool, graph->steps, graph->step_count,
               (Step){STEP_SYNC, name->place, .group = name->tensor});
    return STATUS_OK;
}

// The first key says which kind of step it is.
static const struct {
    const char *keys[6];
    Status (*read)(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph);
} forms[] = {
    {{"zero"}, read_zero},
    {{"launch", "grid", "block", "shared", "flops"}, manifest_read_launch},
    {{"all_reduce", "communicator", "reduction"}, collective_read},
    {{"reduce_scatter", "communicator", "reduction"}, collective_read},
    {{"all_gather", "communicator"}, collective_read},
    {{"broadcast", "communicator", "root"}, collective_read},
    {{"sync", "no_sync"}, read_sync},
};

static Status check_keys(const Item *item, const char *const *keys) {
    for (size_t i = 0; i < item->count; i++) {
        const Item *key = item->members[i].name;
        if (name_index(keys, key->text) >= 0) continue;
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

static Status read_step(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph) {
    const char *known[LENGTH(forms) * LENGTH(forms[0].keys)] = {0};
    for (size_t f = 0, count = 0; f < LENGTH(forms); f++)
        for (const char *const *key = forms[f].keys; *key; key++)
            if (name_index(known, *key) < 0) known[count++] = *key;
    TRY(item_expect_members(item, "a step", known));
    for (size_t f = 0; f < LENGTH(forms); f++) {
        if (!item_member(item, forms[f].keys[0])) continue;
        TRY(check_keys(item, forms[f].keys));
        return forms[f].read(pool, manifest, item, graph);
    }
    return MISTAKE(item->place, "a step needs 'launch' or 'zero', a collective, or 'sync'");
}

static Status read_graph(Pool *pool, const Item *graphs, Member member, Manifest *manifest) {
    GraphSpec graph = {.name = member.name->text};
    TRY(manifest_check_name(member.name, "a graph"));
    TRY(item_expect(member.value, ITEM_LIST, "a graph"));
    for (size_t i = 0; i < member.value->count && graph.step_count <= PLAN_NODES_MAX; i++) {
        const Item *no_sync = item_member(member.value->items[i], "no_sync");
        const size_t first = graph.step_count;
        TRY(read_step(pool, manifest, member.value->items[i], &graph));
        if (no_sync) TRY(gradients_add_no_sync(pool, graphs, no_sync, &graph, first, manifest));
    }
    if (graph.step_count == 0 || graph.step_count > PLAN_NODES_MAX)
        return MISTAKE(member.value->place, "a graph must have from 1 to %d steps", PLAN_NODES_MAX);
    for (size_t i = 0; i < graph.step_count; i++)
        manifest->has_collectives |=
            graph.steps[i].kind == STEP_COLLECTIVE || graph.steps[i].kind == STEP_SYNC;
    APPEND(pool, manifest->graphs, manifest->graph_count, graph);
    return STATUS_OK;
}

static int compare_graphs(const void *left, const void *right) {
    return strcmp(((const GraphSpec *)left)->name, ((const GraphSpec *)right)->name);
}

Status manifest_read_graphs(Pool *pool, const Item *root, Manifest *manifest) {
    const Item *graphs;
    TRY(item_require(root, "a manifest", "graphs", &graphs));
    TRY(item_expect(graphs, ITEM_MAPPING, "graphs"));
    if (graphs->count == 0)
        return MISTAKE(graphs->place, "graphs is empty; a program needs one graph or more");
    for (size_t g = 0; g < graphs->count; g++)
        TRY(read_graph(pool, graphs, graphs->members[g], manifest));
    qsort(manifest->graphs, manifest->graph_count, sizeof(GraphSpec), compare_graphs);
    return gradients_check_syncs(pool, manifest);
}
