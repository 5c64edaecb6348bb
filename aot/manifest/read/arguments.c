#include "aot/manifest/read/arguments.h"

#include <string.h>

enum { STRUCT_DEPTH_MAX = 16 };

Status scope_read_path(const Scope *scope, Cursor *cursor, Path *path, const Layer **layer,
                       Place *place, const char **name) {
    Text text = {.pool = scope->pool};
    *path = (Path){0};
    for (*layer = scope->layer;;) {
        *place = cursor_place(cursor);
        TRY(cursor_name(cursor, "a name", name));
        const PartSpec *part = cursor_is_at(cursor, '(') ? NULL : layer_part(*layer, *name);
        size_t index;
        if (!part && cursor_is_at(cursor, '.'))
            return at_place(*place, named_find(NAMED((*layer)->parts, (*layer)->part_count), "part",
                                               *name, &index));
        if (!part) return text_to_string(&text, &path->text);
        PathSegment segment = {.part = (size_t)(part - (*layer)->parts)};
        text_add(&text, *name);
        if (cursor_accept(cursor, '[') != (part->count != NULL))
            return MISTAKE(*place,
                           part->count ? "'%s' is a row of parts; choose one with [ ]"
                                       : "'%s' is one part, so it takes no index",
                           *name);
        if (part->count) {
            TRY(expression_parse(cursor, &segment.index));
            TRY(cursor_expect(cursor, ']'));
            text_add(&text, "[");
            expression_write(&text, segment.index);
            text_add(&text, "]");
        }
        if (!cursor_accept(cursor, '.'))
            return MISTAKE(*place,
                           "'%s' is a part; follow it with '.' and a name from the layer '%s'",
                           *name, part->layer->name);
        text_add(&text, ".");
        APPEND(scope->pool, path->segments, path->count, segment);
        *layer = part->layer;
    }
}

static void offer_tensors(Suggestion *suggestion, const Layer *layer) {
    suggestion_offer_all(suggestion, NAMED(layer->tensors, layer->tensor_count));
    suggestion_offer_all(suggestion, NAMED(layer->parts, layer->part_count));
}

// Finds the tensor that a reference names. A name with no path is looked for among a hook's
// tensors, then the routine's, the layer's and the manifest's.
static Status resolve(const Scope *scope, const Layer *layer, Place place, Reference *reference) {
    const bool is_bare = reference->path.count == 0;
    const Layer *root = &scope->manifest->root;
    const char *name = reference->name;
    Suggestion suggestion = {.wanted = name};
    if (is_bare && scope->is_hook) {
        reference->origin = ORIGIN_HOOK;
        if (strcmp(name, BUCKET_NAME) == 0 || strcmp(name, WIRE_NAME) == 0) return STATUS_OK;
        suggestion_offer(&suggestion, BUCKET_NAME);
        suggestion_offer(&suggestion, WIRE_NAME);
    }
    reference->origin = ORIGIN_FORMAL;
    for (size_t i = 0; is_bare && scope->routine && i < scope->routine->formal_count; i++) {
        const Formal *formal = &scope->routine->formals[i];
        if (formal->use == USE_VALUE) continue;
        reference->formal = i;
        if (strcmp(formal->name, name) == 0) return STATUS_OK;
        suggestion_offer(&suggestion, formal->name);
    }
    reference->origin = ORIGIN_LAYER;
    reference->tensor = layer_tensor(layer, name);
    if (!reference->tensor && is_bare) {
        reference->origin = ORIGIN_MANIFEST;
        reference->tensor = layer_tensor(root, name);
    }
    if (reference->tensor && reference->tensor->is_local && !is_bare)
        return MISTAKE(
            place, "'%s' lasts for one run of its layer; move it from `scratch` to `saved`", name);
    if (reference->tensor) return STATUS_OK;
    offer_tensors(&suggestion, layer);
    if (is_bare && layer != root) offer_tensors(&suggestion, root);
    return SUGGESTING(&suggestion, MISTAKE(place, "there is no tensor '%s'", name));
}

static Status read_subscripts(Cursor *cursor, Reference *reference) {
    if (!cursor_accept(cursor, '[')) return STATUS_OK;
    do {
        Subscript subscript = {.place = cursor_place(cursor)};
        if (!cursor_is_at(cursor, ':')) TRY(expression_parse(cursor, &subscript.first));
        subscript.is_range = cursor_accept(cursor, ':');
        if (subscript.is_range && !cursor_is_at(cursor, ',') && !cursor_is_at(cursor, ']'))
            TRY(expression_parse(cursor, &subscript.end));
        APPEND(cursor->pool, reference->subscripts, reference->subscript_count, subscript);
    } while (cursor_accept(cursor, ','));
    return cursor_expect(cursor, ']');
}

Status scope_read_tensor(const Scope *scope, Cursor *cursor, Place place, Use use, Step *step) {
    Reference *reference;
    const Layer *layer;
    Place name_place;
    NEW(scope->pool, reference, 1);
    TRY(scope_read_path(scope, cursor, &reference->path, &layer, &name_place, &reference->name));
    TRY(resolve(scope, layer, name_place, reference));
    TRY(read_subscripts(cursor, reference));
    Argument argument = {place, use, .reference = reference};
    if (reference->origin == ORIGIN_HOOK)
        argument.tensor = strcmp(reference->name, BUCKET_NAME) == 0 ? TENSOR_BUCKET : TENSOR_WIRE;
    if (reference->origin == ORIGIN_FORMAL && use != USE_IN &&
        scope->routine->formals[reference->formal].use == USE_IN)
        return MISTAKE(place, "this writes '%s', which '%s' takes as `in`; make that out or inout",
                       reference->name, scope->routine->name);
    APPEND(scope->pool, step->arguments, step->argument_count, argument);
    return STATUS_OK;
}

static Status unknown_start(Place place, const char *word) {
    Suggestion suggestion = {.wanted = word};
    for (const char *const *name = use_names; *name; name++) suggestion_offer(&suggestion, *name);
    for (const char *const *name = value_types; *name; name++) suggestion_offer(&suggestion, *name);
    suggestion_offer(&suggestion, "null");
    return SUGGESTING(&suggestion,
                      MISTAKE(place,
                              "an argument starts with how its tensor is used or with its "
                              "value's type, not with '%s'",
                              word));
}

// After `as` comes a tensor map or, if none has that name, a type to cast to.
static Status read_as(const Manifest *manifest, Cursor *cursor, Argument *argument) {
    const Place place = cursor_place(cursor);
    const char *name;
    TRY(cursor_name(cursor, "a type, or the name of a tensor map", &name));
    argument->map = named_or_null(NAMED(manifest->tensor_maps, manifest->tensor_map_count), name);
    if (argument->map) return STATUS_OK;
    const int type = name_index(type_names, name);
    argument->is_cast = type >= 0;
    if (argument->is_cast) {
        argument->type = (Type)type;
        return STATUS_OK;
    }
    Suggestion suggestion = {.wanted = name};
    suggestion_offer_all(&suggestion, NAMED(manifest->tensor_maps, manifest->tensor_map_count));
    suggestion_offer_all(&suggestion, NAMED(type_names, TYPE_COUNT));
    return SUGGESTING(&suggestion, MISTAKE(place, "there is no tensor map or type '%s'", name));
}

static Status read_argument(const Scope *scope, Cursor *cursor, int depth, Step *step) {
    Argument argument = {cursor_place(cursor), .use = USE_OPEN};
    const char *word;
    if (cursor_accept(cursor, '{')) {
        if (depth == STRUCT_DEPTH_MAX)
            return MISTAKE(argument.place, "structs can be nested only %d deep", STRUCT_DEPTH_MAX);
        APPEND(scope->pool, step->arguments, step->argument_count, argument);
        do {
            TRY(read_argument(scope, cursor, depth + 1, step));
        } while (cursor_accept(cursor, ','));
        TRY(cursor_expect(cursor, '}'));
        argument.use = USE_CLOSE;
    } else if (cursor_accept_word(cursor, "null")) {
        argument.use = USE_NULL;
    } else {
        TRY(cursor_name(cursor, "in, out, inout or a type such as i32", &word));
        const int use = name_index(use_names, word);
        if (use >= 0) {
            TRY(scope_read_tensor(scope, cursor, argument.place, (Use)use, step));
            if (step->kind != STEP_LAUNCH || !cursor_accept_word(cursor, "as")) return STATUS_OK;
            return read_as(scope->manifest, cursor, &step->arguments[step->argument_count - 1]);
        }
        if (name_index(value_types, word) < 0) return unknown_start(argument.place, word);
        argument.use = USE_VALUE;
        argument.type = (Type)name_index(type_names, word);
        TRY(condition_parse(cursor, &argument.value));
    }
    APPEND(scope->pool, step->arguments, step->argument_count, argument);
    return STATUS_OK;
}

Status scope_read_argument(const Scope *scope, Cursor *cursor, void *step) {
    return read_argument(scope, cursor, 0, step);
}

Status scope_read_sides(const Scope *scope, const Item *item, const char *key, const char *form,
                        bool may_be_one, Step *step) {
    if (item_count(item) == 0) return MISTAKE(item->place, "%s is empty; give %s", key, form);
    const Status status = scope_read_list(scope, item, key, "", scope_read_argument, step);
    if (status == STATUS_INVALID) failure_append(" (%s takes %s)", key, form);
    TRY(status);
    const Argument *sides = step->arguments;
    if (step->argument_count == 1 && may_be_one && sides[0].use == USE_INOUT) return STATUS_OK;
    if (step->argument_count == 2 && sides[0].use == USE_IN && sides[1].use == USE_OUT)
        return STATUS_OK;
    return MISTAKE(step->place, "%s takes %s", key, form);
}
