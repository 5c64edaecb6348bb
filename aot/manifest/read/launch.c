// Reads a `launch` step.
#include "aot/manifest/read/step_kinds.h"

static Status read_call(const Scope *scope, const Item *item, Step *step) {
    const Manifest *manifest = scope->manifest;
    Cursor cursor;
    const char *name;
    TRY(scope_cursor(scope, item, "launch", &cursor));
    step->place = cursor_place(&cursor);
    TRY(cursor_name(&cursor, "a name", &name));
    TRY(at_place(step->place, named_find(NAMED(manifest->kernels, manifest->kernel_count), "kernel",
                                         name, &step->kernel)));
    TRY(cursor_expect(&cursor, '('));
    if (cursor_accept(&cursor, ')')) return cursor_expect_end(&cursor);
    do {
        TRY(scope_read_argument(scope, &cursor, step));
    } while (cursor_accept(&cursor, ','));
    TRY(cursor_expect(&cursor, ')'));
    return cursor_expect_end(&cursor);
}

typedef struct {
    const char *key;
    Extents *extents;
    size_t count;
} Sizes;

static Status read_size(const Scope *scope, Cursor *cursor, void *context) {
    Sizes *sizes = context;
    (void)scope;
    if (sizes->count == LENGTH(sizes->extents->sizes))
        return MISTAKE(cursor_place(cursor), "a %s has at most three sizes", sizes->key);
    return expression_parse(cursor, &sizes->extents->sizes[sizes->count++]);
}

static Status read_extents(const Scope *scope, const Item *step, const char *key, bool is_required,
                           Extents *extents) {
    const Item *item;
    extents->place = step->place;
    if (!is_required && !item_member(step, key)) return STATUS_OK;
    TRY(item_require(step, "a launch", key, &item));
    extents->place = item->place;
    return scope_read_list(scope, item, key, "give one to three sizes", read_size,
                           &(Sizes){key, extents, 0});
}

Status launch_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    LaunchSpec *spec;
    NEW(scope->pool, spec, 1);
    Step step = {STEP_LAUNCH, .launch = spec};
    TRY(read_call(scope, item_member(item, "launch"), &step));
    // A built-in kernel's contract has its grid and block.
    const bool is_users = !scope->manifest->kernels[step.kernel].text;
    TRY(read_extents(scope, item, "grid", is_users, &spec->grid));
    TRY(read_extents(scope, item, "block", is_users, &spec->block));
    TRY(read_extents(scope, item, "cluster", false, &spec->cluster));
    TRY(scope_optional(scope, item, "shared", &spec->shared));
    TRY(scope_optional(scope, item, "flops", &spec->flops));
    TRY(scope_flag(scope, item, "cooperative", &spec->cooperative));
    TRY(scope_flag(scope, item, "programmatic", &spec->programmatic));
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}
