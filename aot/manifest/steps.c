// Reads a manifest's `graphs`.
#include <string.h>

#include "aot/manifest/manifest.h"
#include "base/suggest.h"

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

static Status read_call(Pool *pool, const Manifest *manifest, const Item *item, Step *step) {
    Cursor cursor;
    TRY(manifest_cursor(pool, manifest, item, "launch", &cursor));
    step->place = cursor_place(&cursor);
    TRY(read_reference(&cursor, "kernel", NAMED(manifest->kernels, manifest->kernel_count),
                       &step->kernel));
    TRY(cursor_expect(&cursor, '('));
    if (cursor_accept(&cursor, ')')) return cursor_expect_end(&cursor);
    do {
        Argument argument = {0};
        TRY(read_argument(&cursor, manifest, &argument));
        APPEND(pool, step->arguments, step->argument_count, argument);
    } while (cursor_accept(&cursor, ','));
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

static Status read_launch(Pool *pool, const Manifest *manifest, const Item *item,
                          GraphSpec *graph) {
    Step step = {.kind = STEP_LAUNCH};
    const Item *shared = item_member(item, "shared");
    TRY(read_call(pool, manifest, item_member(item, "launch"), &step));
    TRY(read_extents(pool, manifest, item, "grid", &step.grid));
    TRY(read_extents(pool, manifest, item, "block", &step.block));
    if (shared) TRY(manifest_expression(pool, manifest, shared, "shared", &step.shared));
    APPEND(pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}

// A step for each tensor that is named.
static Status read_zero(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph) {
    if (item_count(item) == 0) return MISTAKE(item->place, "zero is empty; name a tensor");
    for (size_t i = 0; i < item_count(item); i++) {
        Cursor cursor;
        TRY(manifest_cursor(pool, manifest, item_at(item, i), "zero", &cursor));
        do {
            Step step = {.kind = STEP_ZERO, .place = cursor_place(&cursor)};
            Argument argument = {.place = step.place, .use = USE_OUT};
            TRY(read_reference(&cursor, "tensor", NAMED(manifest->tensors, manifest->tensor_count),
                               &argument.tensor));
            APPEND(pool, step.arguments, step.argument_count, argument);
            APPEND(pool, graph->steps, graph->step_count, step);
        } while (cursor_accept(&cursor, ','));
        TRY(cursor_expect_end(&cursor));
    }
    return STATUS_OK;
}

static Status read_step(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph) {
    TRY(item_expect_members(item, "a step",
                            (const char *[]){"launch", "grid", "block", "shared", "zero", NULL}));
    const Item *zero = item_member(item, "zero");
    if (zero && item->count > 1)
        return MISTAKE(item->place, "a zero step has no other keys; start the next step with '- '");
    if (zero) return read_zero(pool, manifest, zero, graph);
    if (!item_member(item, "launch"))
        return MISTAKE(item->place, "a step needs 'launch' or 'zero'");
    return read_launch(pool, manifest, item, graph);
}

Status manifest_read_graphs(Pool *pool, const Item *root, Manifest *manifest) {
    const Item *graphs;
    TRY(item_require(root, "a manifest", "graphs", &graphs));
    TRY(item_expect(graphs, ITEM_MAPPING, "graphs"));
    if (graphs->count == 0)
        return MISTAKE(graphs->place, "graphs is empty; a program needs one graph or more");
    manifest->graph_count = graphs->count;
    NEW(pool, manifest->graphs, graphs->count);
    for (size_t g = 0; g < graphs->count; g++) {
        const Member member = graphs->members[g];
        GraphSpec *graph = &manifest->graphs[g];
        graph->name = member.name->text;
        TRY(manifest_check_name(member.name, "a graph"));
        TRY(item_expect(member.value, ITEM_LIST, "a graph"));
        for (size_t i = 0; i < member.value->count && graph->step_count <= PLAN_NODES_MAX; i++)
            TRY(read_step(pool, manifest, member.value->items[i], graph));
        if (graph->step_count == 0 || graph->step_count > PLAN_NODES_MAX)
            return MISTAKE(member.value->place, "a graph must have from 1 to %d steps",
                           PLAN_NODES_MAX);
    }
    return STATUS_OK;
}
