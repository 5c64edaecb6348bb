// Reads what a manifest and its `layers` declare: tensors, globals, parts, and what routines take.
#include "aot/manifest/read/sections.h"
#include <stdlib.h>
#include <string.h>

enum { FORMALS_MAX = 1024 };

static Status read_shape(const Scope *scope, const Item *item, TensorSpec *tensor) {
    Cursor cursor;
    const char *type;
    TRY(scope_cursor(scope, item, "a tensor", &cursor));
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
        APPEND(scope->pool, tensor->shape, tensor->rank, size);
    } while (cursor_accept(&cursor, ','));
    TRY(cursor_expect(&cursor, ']'));
    return cursor_expect_end(&cursor);
}

static Status add_tensor(const Scope *scope, const Item *name, const Item *shape, TensorSpec tensor,
                         Layer *layer) {
    tensor.name = name->text;
    tensor.place = name->place;
    TRY(manifest_check_name(name, "a tensor"));
    TRY(read_shape(scope, shape, &tensor));
    APPEND(scope->pool, layer->tensors, layer->tensor_count, tensor);
    return STATUS_OK;
}

static Status read_buffers(const Scope *scope, const Item *buffers, Layer *layer) {
    static const char *const layer_roles[] = {"input",   "parameter", "state", "output",
                                              "scratch", "saved",     NULL};
    const bool is_root = layer == &scope->manifest->root;
    const char *const *roles = is_root ? role_names : layer_roles;
    if (item_is_null(buffers)) return STATUS_OK;
    TRY(item_expect_members(buffers, "buffers", roles));
    for (Role role = 0; roles[role]; role++) {
        const Item *group;
        const TensorSpec tensor = {.role = role < ROLE_COUNT ? role : ROLE_SCRATCH,
                                   .is_local = !is_root && role == ROLE_SCRATCH};
        TRY(optional_mapping(buffers, roles[role], &group));
        for (size_t i = 0; i < group->count; i++)
            TRY(add_tensor(scope, group->members[i].name, group->members[i].value, tensor, layer));
    }
    return STATUS_OK;
}

static Status read_global_value(const Scope *scope, Cursor *cursor, void *context) {
    GlobalSpec *global = context;
    const Expression *value;
    TRY(condition_parse(cursor, &value));
    APPEND(scope->pool, global->values, global->value_count, value);
    return STATUS_OK;
}

static Status read_global(const Scope *scope, Member member, Layer *root) {
    static const char *const keys[] = {"kernel", "symbol", "type", "value", NULL};
    const Manifest *manifest = scope->manifest;
    const Item *item = member.value, *kernel, *shape, *symbol = item_member(item, "symbol"),
               *value = item_member(item, "value");
    GlobalSpec *made;
    NEW(scope->pool, made, 1);
    TRY(item_expect_members(item, "a global", keys));
    TRY(item_require(item, "a global", "kernel", &kernel));
    TRY(item_require(item, "a global", "type", &shape));
    TRY(item_expect(kernel, ITEM_SCALAR, "kernel"));
    TRY(at_place(kernel->place, named_find(NAMED(manifest->kernels, manifest->kernel_count),
                                           "kernel", kernel->text, &made->kernel)));
    if (symbol) TRY(item_expect(symbol, ITEM_SCALAR, "symbol"));
    made->symbol = (symbol ? symbol : member.name)->text;
    if (value)
        TRY(scope_read_list(scope, value, "value", "give numbers, or leave it out",
                            read_global_value, made));
    return add_tensor(scope, member.name, shape, (TensorSpec){.role = ROLE_STATE, .global = made},
                      root);
}

static int compare_tensors(const void *left, const void *right) {
    const TensorSpec *a = left, *b = right;
    const int order = strcmp(a->name, b->name);
    return order ? order : (int)a->place.line - (int)b->place.line;
}

static Status sort_tensors(Layer *layer) {
    const TensorSpec *tensors = layer->tensors;
    if (tensors) qsort(layer->tensors, layer->tensor_count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; tensors && i < layer->tensor_count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return MISTAKE(tensors[i].place, "there is already a tensor '%s', on line %u",
                           tensors[i].name, tensors[i - 1].place.line);
    return STATUS_OK;
}

// A part is written as layer, layer(values), layer[count] or layer(values)[count].
static Status read_part(const Scope *scope, const Item *item, PartSpec *part) {
    const Manifest *manifest = scope->manifest;
    Cursor cursor;
    const char *name;
    size_t index;
    TRY(scope_cursor(scope, item, "a part", &cursor));
    part->place = cursor_place(&cursor);
    TRY(cursor_name(&cursor, "a layer, as in linear(64, 10)", &name));
    TRY(at_place(part->place, named_find(NAMED(manifest->layers, manifest->layer_count), "layer",
                                         name, &index)));
    part->layer = &manifest->layers[index];
    if (cursor_accept(&cursor, '(') && !cursor_accept(&cursor, ')')) {
        do {
            const Expression *value;
            TRY(condition_parse(&cursor, &value));
            APPEND(scope->pool, part->values, part->value_count, value);
        } while (cursor_accept(&cursor, ','));
        TRY(cursor_expect(&cursor, ')'));
    }
    const size_t wanted = part->layer->parameter_count;
    if (part->value_count != wanted)
        return MISTAKE(part->place, "'%s' has %zu parameter%s, and this gives %zu", name, wanted,
                       wanted == 1 ? "" : "s", part->value_count);
    if (cursor_accept(&cursor, '[')) {
        TRY(expression_parse(&cursor, &part->count));
        TRY(cursor_expect(&cursor, ']'));
    }
    return cursor_expect_end(&cursor);
}

static Status check_unused(const Layer *layer, Place place, const char *name) {
    if (!layer_tensor(layer, name) && !layer_part(layer, name)) return STATUS_OK;
    return MISTAKE(place, "there is already a %s '%s' here; rename one",
                   layer_tensor(layer, name) ? "tensor" : "part", name);
}

static Status read_parts(const Scope *scope, const Item *item, Layer *layer) {
    const Item *parts;
    TRY(optional_mapping(item, "parts", &parts));
    for (size_t i = 0; i < parts->count; i++) {
        const Item *name = parts->members[i].name;
        PartSpec part = {.name = name->text};
        TRY(manifest_check_name(name, "a part"));
        TRY(check_unused(layer, name->place, name->text));
        TRY(read_part(scope, parts->members[i].value, &part));
        APPEND(scope->pool, layer->parts, layer->part_count, part);
    }
    return STATUS_OK;
}

static Status read_formal(const Scope *scope, Cursor *cursor, Routine *routine) {
    const Place place = cursor_place(cursor);
    Formal formal = {.use = USE_VALUE};
    TRY(cursor_name(cursor, "a name, after in, out or inout if it is a tensor's", &formal.name));
    const int use = name_index(use_names, formal.name);
    if (use >= 0) {
        formal.use = (Use)use;
        TRY(cursor_name(cursor, "a name for the tensor", &formal.name));
        TRY(check_unused(scope->layer, place, formal.name));
    } else if (name_length(cursor->at + strspn(cursor->at, " "))) {
        return MISTAKE(
            place, "a routine takes `in x`, `out x` or `inout x`, or a value by its name alone");
    }
    if (routine->formal_count == FORMALS_MAX)
        return MISTAKE(place, "a routine can take at most %d arguments", FORMALS_MAX);
    for (size_t i = 0; i < routine->formal_count; i++)
        if (strcmp(routine->formals[i].name, formal.name) == 0)
            return MISTAKE(place, "'%s' already takes '%s'", routine->name, formal.name);
    APPEND(scope->pool, routine->formals, routine->formal_count, formal);
    return STATUS_OK;
}

static Status read_routines(const Scope *scope, const Item *item, Layer *layer) {
    const Item *routines;
    TRY(optional_mapping(item, "routines", &routines));
    for (size_t i = 0; i < routines->count; i++) {
        const Member member = routines->members[i];
        Routine routine = {.place = member.name->place, .item = member.value};
        Cursor cursor;
        TRY(scope_cursor(scope, member.name, "a routine's name", &cursor));
        TRY(cursor_name(&cursor, "a name, as in forward(in x, out y)", &routine.name));
        TRY(manifest_check_name(&(Item){.place = routine.place, .text = routine.name},
                                "a routine"));
        if (cursor_accept(&cursor, '(') && !cursor_accept(&cursor, ')')) {
            do {
                TRY(read_formal(scope, &cursor, &routine));
            } while (cursor_accept(&cursor, ','));
            TRY(cursor_expect(&cursor, ')'));
        }
        TRY(cursor_expect_end(&cursor));
        APPEND(scope->pool, layer->routines, layer->routine_count, routine);
    }
    Routine *all = layer->routines;
    if (all) qsort(all, layer->routine_count, sizeof *all, named_compare);
    for (size_t i = 1; all && i < layer->routine_count; i++)
        if (strcmp(all[i - 1].name, all[i].name) == 0)
            return MISTAKE(all[i].place, "there is already a routine '%s', on line %u", all[i].name,
                           all[i - 1].place.line);
    return STATUS_OK;
}

static Status read_contents(Pool *pool, Manifest *manifest, const Item *item, Layer *layer) {
    Scope scope;
    const Item *globals;
    TRY(scope_of_layer(pool, manifest, layer, &scope));
    TRY(read_buffers(&scope, item_member(item, "buffers"), layer));
    TRY(optional_mapping(item, "globals", &globals));
    for (size_t i = 0; i < globals->count; i++)
        TRY(read_global(&scope, globals->members[i], layer));
    TRY(sort_tensors(layer));
    TRY(read_parts(&scope, item, layer));
    return read_routines(&scope, item, layer);
}

static Status read_parameter(const Scope *scope, Cursor *cursor, void *context) {
    Layer *layer = context;
    const char *name;
    TRY(cursor_name(cursor, "a name", &name));
    APPEND(scope->pool, layer->parameters, layer->parameter_count, name);
    return STATUS_OK;
}

Status layers_read(const Scope *scope, const Item *root) {
    static const char *const keys[] = {"parameters", "buffers", "parts", "routines", NULL};
    Manifest *manifest = scope->manifest;
    const Item *layers;
    TRY(optional_mapping(root, "layers", &layers));
    manifest->layer_count = layers->count;
    NEW(scope->pool, manifest->layers, layers->count);
    // Read every layer's name and parameters first, since a part may name a layer that comes later.
    for (size_t i = 0; i < manifest->layer_count; i++) {
        const Member member = layers->members[i];
        const Item *parameters = item_member(member.value, "parameters");
        Layer *layer = &manifest->layers[i];
        TRY(manifest_check_name(member.name, "a layer"));
        TRY(item_expect_members(member.value, "a layer", keys));
        layer->name = member.name->text;
        layer->place = (parameters ? parameters : member.name)->place;
        if (item_count(parameters))
            TRY(scope_read_list(scope, parameters, "parameters", "", read_parameter, layer));
    }
    for (size_t i = 0; i < manifest->layer_count; i++)
        TRY(read_contents(scope->pool, manifest, layers->members[i].value, &manifest->layers[i]));
    manifest->root.name = "";
    return read_contents(scope->pool, manifest, root, &manifest->root);
}
