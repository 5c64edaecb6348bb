#include "aot/manifest/read/scope.h"

#include <string.h>

#include "base/file.h"

enum { VALUES_MAX = 1024 };

Status manifest_check_name(const Item *name, const char *what) {
    if (is_identifier(name->text) && strlen(name->text) <= NAME_LENGTH_MAX) return STATUS_OK;
    return MISTAKE(
        name->place,
        "'%.120s' can't name %s; use up to %d letters, digits and '_', not starting with a digit",
        name->text, what, NAME_LENGTH_MAX);
}

Status manifest_choice(const Item *mapping, const char *key, const char *const *names,
                       uint32_t *index) {
    const Item *item = item_member(mapping, key);
    if (!item) return STATUS_OK;
    TRY(item_expect(item, ITEM_SCALAR, key));
    return choice_find(item->place, key, item->text, names, index);
}

bool is_old_boolean(const Item *item, Value *value) {
    static const char *const words[] = {"no", "yes", "off", "on"};
    for (size_t i = 0; i < LENGTH(words) && !item->quoted; i++) {
        if (strcasecmp(item->text, words[i]) != 0) continue;
        *value = value_bool(i % 2);
        return true;
    }
    return false;
}

Status values_check_room(Place place, size_t count) {
    if (count < VALUES_MAX) return STATUS_OK;
    return MISTAKE(
        place, "there can be at most %d dims, config values, parameters and counters in one place",
        VALUES_MAX);
}

Status optional_mapping(const Item *parent, const char *key, const Item **mapping) {
    static const Item empty = {.kind = ITEM_MAPPING};
    const Item *member = item_member(parent, key);
    *mapping = item_is_null(member) ? &empty : member;
    return item_expect(*mapping, ITEM_MAPPING, key);
}

Scope scope_of(Pool *pool, Manifest *manifest) {
    return (Scope){pool, manifest, &manifest->root, .fields = manifest->fields,
                   .field_count = manifest->field_count};
}

Status scope_of_layer(Pool *pool, Manifest *manifest, const Layer *layer, Scope *scope) {
    *scope = scope_of(pool, manifest);
    scope->layer = layer;
    for (size_t i = 0; i < layer->parameter_count; i++)
        TRY(scope_add_value(scope, layer->place, layer->parameters[i]));
    return STATUS_OK;
}

bool scope_has_value(const Scope *scope, const char *name) {
    return field_find(scope->fields, scope->field_count, name) ||
           derived_find(scope->manifest->derived, name);
}

Status scope_check_value(const Scope *scope, Place place, const char *name) {
    TRY(manifest_check_name(&(Item){.place = place, .text = name}, "a value"));
    return scope_has_value(scope, name)
               ? MISTAKE(place, "there is already a value '%s'; rename one", name)
               : STATUS_OK;
}

Status scope_add_value(Scope *scope, Place place, const char *name) {
    TRY(scope_check_value(scope, place, name));
    TRY(values_check_room(place, scope->field_count));
    TRY(fields_extend(scope->pool, scope->fields, scope->field_count, 1, &scope->fields));
    scope->fields[scope->field_count++].name = name;
    return STATUS_OK;
}

Status scope_cursor(const Scope *scope, const Item *item, const char *what, Cursor *cursor) {
    TRY(cursor_start(scope->pool, item, what, scope->fields, scope->field_count, cursor));
    cursor->derived = scope->manifest->derived;
    return STATUS_OK;
}

Status scope_expression(const Scope *scope, const Item *item, const char *what,
                        const Expression **expression) {
    Cursor cursor;
    TRY(scope_cursor(scope, item, what, &cursor));
    TRY(condition_parse(&cursor, expression));
    return cursor_expect_end(&cursor);
}

Status scope_optional(const Scope *scope, const Item *mapping, const char *key,
                      const Expression **expression) {
    const Item *item = item_member(mapping, key);
    return item ? scope_expression(scope, item, key, expression) : STATUS_OK;
}

Status scope_flag(const Scope *scope, const Item *mapping, const char *key,
                  const Expression **expression) {
    const Item *item = item_member(mapping, key);
    if (!item) return STATUS_OK;
    Item plain = *item;
    Value truth;
    if (item->kind == ITEM_SCALAR && is_old_boolean(item, &truth))
        plain.text = truth.integer ? "true" : "false";
    return scope_expression(scope, &plain, key, expression);
}

Status scope_read_list(const Scope *scope, const Item *item, const char *key, const char *advice,
                       ListReader *read, void *context) {
    if (item_count(item) == 0) return MISTAKE(item->place, "%s is empty; %s", key, advice);
    for (size_t i = 0; i < item_count(item); i++) {
        Cursor cursor;
        TRY(scope_cursor(scope, item_at(item, i), key, &cursor));
        do {
            TRY(read(scope, &cursor, context));
        } while (cursor_accept(&cursor, ','));
        TRY(cursor_expect_end(&cursor));
    }
    return STATUS_OK;
}

Status scope_file_path(const Scope *scope, const Item *item, const char *what, const char **path) {
    TRY(item_expect(item, ITEM_SCALAR, what));
    NEED(*path = path_join(scope->pool, path_directory(scope->pool, scope->manifest->path),
                           item->text));
    if (strchr(item->text, '\\') && !file_is_regular(*path) && !file_is_directory(*path))
        return MISTAKE(item->place, "there is no %s; write a path with '/', and not '\\'", *path);
    return STATUS_OK;
}
