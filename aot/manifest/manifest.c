#include "aot/manifest/manifest.h"

#include <stdlib.h>
#include <string.h>

#include "aot/manifest/options.h"
#include "aot/passes/choice.h"

Status manifest_cursor(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                       Cursor *cursor) {
    TRY(item_expect(item, ITEM_SCALAR, what));
    *cursor = (Cursor){.pool = pool,
                       .scalar = item,
                       .at = item->text,
                       .fields = manifest->fields,
                       .field_count = manifest->field_count};
    return STATUS_OK;
}

Status manifest_expression(Pool *pool, const Manifest *manifest, const Item *item, const char *what,
                           const Expression **expression) {
    Cursor cursor;
    TRY(manifest_cursor(pool, manifest, item, what, &cursor));
    TRY(expression_parse(&cursor, expression));
    return cursor_expect_end(&cursor);
}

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

static Status read_tensor(Pool *pool, const Manifest *manifest, const Item *item,
                          TensorSpec *tensor) {
    Cursor cursor;
    const char *type;
    TRY(manifest_cursor(pool, manifest, item, "a tensor", &cursor));
    const Place place = cursor_place(&cursor);
    TRY(cursor_name(&cursor, "a type and a shape, as in f32[batch, 64]", &type));
    uint32_t index;
    TRY(choice_find(place, "type", type, type_names, &index));
    tensor->type = (Type)index;
    TRY(cursor_expect(&cursor, '['));
    if (cursor_accept(&cursor, ']')) return cursor_expect_end(&cursor);
    do {
        const Expression *size;
        if (tensor->rank == PLAN_RANK_MAX)
            return MISTAKE(cursor_place(&cursor), "a tensor can have at most %d dimensions",
                           PLAN_RANK_MAX);
        TRY(expression_parse(&cursor, &size));
        APPEND(pool, tensor->shape, tensor->rank, size);
    } while (cursor_accept(&cursor, ','));
    TRY(cursor_expect(&cursor, ']'));
    return cursor_expect_end(&cursor);
}

static int compare_tensors(const void *left, const void *right) {
    const TensorSpec *a = left, *b = right;
    const int order = strcmp(a->name, b->name);
    return order ? order : (int)a->place.line - (int)b->place.line;
}

static Status read_buffers(Pool *pool, const Item *buffers, Manifest *manifest) {
    if (item_is_null(buffers)) return STATUS_OK;
    TRY(item_expect_members(buffers, "buffers", role_names));
    for (Role role = 0; role < ROLE_COUNT; role++) {
        const Item *group = item_member(buffers, role_names[role]);
        if (item_is_null(group)) continue;
        TRY(item_expect(group, ITEM_MAPPING, role_names[role]));
        for (size_t i = 0; i < group->count; i++) {
            const Member member = group->members[i];
            TensorSpec tensor = {
                .name = member.name->text, .place = member.name->place, .role = role};
            TRY(manifest_check_name(member.name, "a tensor"));
            TRY(read_tensor(pool, manifest, member.value, &tensor));
            APPEND(pool, manifest->tensors, manifest->tensor_count, tensor);
        }
    }
    const TensorSpec *tensors = manifest->tensors;
    if (tensors) qsort(manifest->tensors, manifest->tensor_count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; tensors && i < manifest->tensor_count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return MISTAKE(tensors[i].place, "there is already a tensor '%s', on line %u",
                           tensors[i].name, tensors[i - 1].place.line);
    return STATUS_OK;
}

Status manifest_read(Pool *pool, const char *path, Manifest *manifest) {
    static const char *const keys[] = {"name",    "dims",     "config",  "arch",
                                       "include", "kernels",  "buffers", "gradients",
                                       "graphs",  "schedule", NULL};
    *manifest = (Manifest){.path = path};
    const Item *root, *name;
    TRY(document_read(pool, path, &root));
    TRY(item_expect_members(root, "a manifest", keys));
    TRY(item_require(root, "a manifest", "name", &name));
    TRY(item_expect(name, ITEM_SCALAR, "name"));
    TRY(at_place(name->place, program_name_check(name->text)));
    manifest->name = name->text;
    TRY(manifest_read_values(pool, root, manifest));
    TRY(manifest_read_kernels(pool, root, manifest));
    TRY(read_buffers(pool, item_member(root, "buffers"), manifest));
    TRY(manifest_read_gradients(pool, root, manifest));
    TRY(manifest_read_graphs(pool, root, manifest));
    return options_read(pool, item_member(root, "schedule"), manifest);
}
