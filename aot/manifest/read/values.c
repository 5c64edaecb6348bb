#include "aot/manifest/read/values.h"

#include <string.h>

#include "aot/manifest/read/scope.h"
#include "base/unicode.h"

enum { CHOICES_MAX = 10000 };

// As a string, "0,5" or "1, 2" would go into a define and compile.
static bool is_mistyped_number(const char *text) {
    const bool has_commas = strchr(text, ',') && strpbrk(text, "0123456789") &&
                            !text[strspn(text, "0123456789+-.eE_, ")];
    text += *text == '-' || *text == '+';
    return has_commas || strcasecmp(text, ".inf") == 0 || strcasecmp(text, ".nan") == 0;
}

// Whether the text has a space, punctuation or a full-width form from outside ASCII. They come with
// pasted text, and look like ASCII or like nothing. Letters of any script are no such trouble.
static bool has_odd_character(const char *text) {
    for (; *text; text += utf8_first(text).size) {
        const int32_t code = utf8_first(text).code;
        if (code == 0xa0 || code == 0xad || (code >= 0x2000 && code < 0x2070) || code == 0x2212 ||
            code == 0x3000 || (code >= 0xfeff && code < 0xff80))
            return true;
    }
    return false;
}

static Status read_value(const Item *item, const Field *field, Value *value) {
    TRY(item_expect(item, ITEM_SCALAR, field->name));
    *value = value_string(item->text);
    if (field->kind == FIELD_CONFIG && item->quoted) return STATUS_OK;
    // Such a value would equal none that is typed, so conditions on it would be silently false.
    if (has_odd_character(item->text))
        return MISTAKE(item->place, "the value of '%s' is '%s'; type it again in ASCII%s",
                       field->name, utf8_escaped(item->text, SIZE_MAX).text,
                       field->kind == FIELD_CONFIG ? ", or put it in quotes" : "");
    TRY(at_place(item->place, value_parse(item->text, value)));
    // As strings, these would reach the preprocessor as undefined names, and all read as false.
    is_old_boolean(item, value);
    if (field->kind == FIELD_DIM && value->type != VALUE_INT)
        return MISTAKE(
            item->place,
            "dim '%s' must be an integer or a list of them, as in [8, 16], and '%s' is %s",
            field->name, item->text, value_type_name(value->type));
    if (is_mistyped_number(item->text))
        return MISTAKE(item->place,
                       "'%s' is not a number; write one like 0.5, or a list like [1, 2], or quote "
                       "it as a string",
                       item->text);
    return STATUS_OK;
}

// Gives the values one type, a float if any is one, and drops those that come twice.
static Status unify_values(Field *field, Choices *choices) {
    if (choices->count == 0 || choices->count > CHOICES_MAX)
        return FAILURE(STATUS_INVALID, "'%s' must have from 1 to %d values", field->name,
                       CHOICES_MAX);
    Value *values = choices->values;
    bool any_float = false;
    for (size_t i = 0; i < choices->count; i++) any_float |= values[i].type == VALUE_FLOAT;
    size_t kept = 0;
    for (size_t i = 0; i < choices->count; i++) {
        const Value value = any_float && values[i].type == VALUE_INT
                                ? value_float(value_real(values[i]))
                                : values[i];
        if (kept && value.type != values[0].type)
            return FAILURE(
                STATUS_INVALID, "the values of '%s' must be of one type, and there is %s and %s",
                field->name, value_type_name(values[0].type), value_type_name(value.type));
        size_t earlier = 0;
        while (earlier < kept && !value_equal(values[earlier], value)) earlier++;
        if (earlier == kept) values[kept++] = value;
    }
    choices->count = kept;
    field->value = values[0];
    return STATUS_OK;
}

static Status read_field(Pool *pool, Member member, FieldKind kind, Manifest *manifest) {
    Field field = {.kind = kind, .name = member.name->text};
    TRY(manifest_check_name(member.name, kind == FIELD_DIM ? "a dim" : "a config value"));
    TRY(values_check_room(member.name->place, manifest->field_count));
    if (field_find(manifest->fields, manifest->field_count, field.name))
        return MISTAKE(member.name->place, "'%s' is both a dim and a config value; rename one",
                       field.name);
    Choices *choices = &manifest->choices[manifest->field_count];
    choices->count = item_count(member.value);
    NEW(pool, choices->values, choices->count);
    for (size_t i = 0; i < choices->count; i++)
        TRY(read_value(item_at(member.value, i), &field, &choices->values[i]));
    TRY(at_place(member.name->place, unify_values(&field, choices)));
    APPEND(pool, manifest->fields, manifest->field_count, field);
    return STATUS_OK;
}

// Cuts the next item, without the spaces around it, off a list that is separated by commas.
static const char *next_item(char **rest) {
    char *item = strsep(rest, ",");
    item += strspn(item, " ");
    for (size_t length = strlen(item); length && item[length - 1] == ' ';) item[--length] = '\0';
    return item;
}

static Status add_targets(Pool *pool, const char *list, Manifest *manifest) {
    char *rest = pool_string(pool, list);
    NEED(rest);
    while (rest) {
        Target target;
        TRY(target_parse(next_item(&rest), &target));
        bool is_new = true;
        for (size_t i = 0; i < manifest->target_count; i++)
            is_new &= !target_equal(manifest->targets[i], target);
        if (is_new) APPEND(pool, manifest->targets, manifest->target_count, target);
    }
    return STATUS_OK;
}

Status values_read(Pool *pool, const Item *root, Manifest *manifest) {
    const Item *dims, *config;
    TRY(optional_mapping(root, "dims", &dims));
    TRY(optional_mapping(root, "config", &config));
    NEW(pool, manifest->choices, dims->count + config->count);
    for (size_t i = 0; i < dims->count; i++)
        TRY(read_field(pool, dims->members[i], FIELD_DIM, manifest));
    for (size_t i = 0; i < config->count; i++)
        TRY(read_field(pool, config->members[i], FIELD_CONFIG, manifest));
    const Item *arch = item_member(root, "arch");
    if (!arch) return add_targets(pool, "sm_90", manifest);
    if (item_count(arch) == 0)
        return MISTAKE(arch->place,
                       "arch is empty; list targets, as in [sm_80, sm_90], or leave it out");
    for (size_t i = 0; i < item_count(arch); i++) {
        const Item *item = item_at(arch, i);
        TRY(item_expect(item, ITEM_SCALAR, "a target"));
        TRY(at_place(item->place, add_targets(pool, item->text, manifest)));
    }
    return STATUS_OK;
}

Status manifest_set(Pool *pool, Manifest *manifest, const char *name, const char *list) {
    Field *field = (Field *)field_find(manifest->fields, manifest->field_count, name);
    if (!field) {
        Suggestion suggestion = {.wanted = name};
        for (size_t i = 0; i < manifest->field_count; i++)
            suggestion_offer(&suggestion, manifest->fields[i].name);
        return SUGGESTING(&suggestion, FAILURE(STATUS_INVALID, "%s has no dim or config value '%s'",
                                               manifest->path, name));
    }
    if (!utf8_is_valid(list))
        return FAILURE(STATUS_INVALID, "the value of '%s' is not UTF-8 text", name);
    Choices *choices = &manifest->choices[field - manifest->fields];
    *choices = (Choices){0};
    char *rest = pool_string(pool, list);
    NEED(rest);
    while (rest) {
        Value value;
        TRY(field_parse_like(field, next_item(&rest), &value));
        APPEND(pool, choices->values, choices->count, value);
    }
    return unify_values(field, choices);
}

Status manifest_set_targets(Pool *pool, Manifest *manifest, const char *list) {
    manifest->targets = NULL;
    manifest->target_count = 0;
    return add_targets(pool, list, manifest);
}
