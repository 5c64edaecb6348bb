#include "aot/manifest/gradients.h"

#include <stdlib.h>
#include <string.h>

#include "aot/manifest/collectives.h"
#include "aot/manifest/values.h"
#include "kernels/embedded.h"

const char *const hook_names[] = {"average", "sum", "bf16", NULL};
const char *const closing_names[] = {"before_cap", "after_cap", NULL};

Status gradients_hook_fields(Pool *pool, const Field *fields, size_t count, Field **extended) {
    NEW(pool, *extended, count + 1);
    for (size_t i = 0; i < count; i++) (*extended)[i] = fields[i];
    (*extended)[count] = (Field){FIELD_DIM, BUCKET_LENGTH_NAME, value_int(0)};
    return STATUS_OK;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const TensorSpec *)left)->name, ((const TensorSpec *)right)->name);
}

// The manifest as a hook sees it.
static Status make_scope(Pool *pool, const Manifest *manifest, Manifest *scope) {
    const size_t count = manifest->tensor_count;
    *scope = *manifest;
    TRY(gradients_hook_fields(pool, manifest->fields, scope->field_count++, &scope->fields));
    scope->tensor_count = count + 2;
    NEW(pool, scope->tensors, scope->tensor_count);
    for (size_t i = 0; i < count; i++) scope->tensors[i] = manifest->tensors[i];
    scope->tensors[count].name = BUCKET_NAME;
    scope->tensors[count + 1].name = WIRE_NAME;
    qsort(scope->tensors, scope->tensor_count, sizeof(TensorSpec), by_name);
    return STATUS_OK;
}

// Turns an index among the scope's tensors into one among the manifest's.
static Status leave_scope(const Manifest *manifest, const Manifest *scope, Argument *argument) {
    const char *name = scope->tensors[argument->tensor].name;
    const bool is_bucket = strcmp(name, BUCKET_NAME) == 0,
               is_own = is_bucket || strcmp(name, WIRE_NAME) == 0;
    const bool is_declared = named_find(NAMED(manifest->tensors, manifest->tensor_count), "tensor",
                                        name, &argument->tensor) == STATUS_OK;
    if (is_own && is_declared)
        return MISTAKE(argument->place, "'%s' has its own meaning in a hook; rename that tensor",
                       name);
    if (is_own)
        argument->tensor = is_bucket ? TENSOR_BUCKET : TENSOR_WIRE;
    else if (manifest->group_of[argument->tensor])
        return MISTAKE(argument->place,
                       "'%s' is a gradient, and a hook sees those only as '" BUCKET_NAME "'", name);
    return STATUS_OK;
}

static Status read_hook(Pool *pool, const Manifest *manifest, const Item *list, GraphSpec *hook) {
    static const char *const keys[] = {"launch", "grid", "block", "shared", "flops", NULL};
    Manifest scope;
    if (item_count(list) == 0) return STATUS_OK;
    TRY(make_scope(pool, manifest, &scope));
    for (size_t i = 0; i < item_count(list); i++) {
        const Item *item = item_at(list, i), *launch;
        TRY(item_expect_members(item, "a hook's step", keys));
        TRY(item_require(item, "a hook's step", "launch", &launch));
        TRY(manifest_read_launch(pool, &scope, item, hook));
        const Step *step = &hook->steps[i];
        for (size_t a = 0; a < step->argument_count; a++)
            if (step->arguments[a].use != USE_VALUE)
                TRY(leave_scope(manifest, &scope, &step->arguments[a]));
    }
    return STATUS_OK;
}

// The first argument that is the wire, or NULL.
static const Argument *find_wire(const GraphSpec *hook) {
    for (size_t i = 0; i < hook->step_count; i++)
        for (size_t a = 0; a < hook->steps[i].argument_count; a++)
            if (hook->steps[i].arguments[a].tensor == TENSOR_WIRE)
                return &hook->steps[i].arguments[a];
    return NULL;
}

static Status check_wire(const Item *item, const GradientSpec *group) {
    const Argument *before = find_wire(&group->before), *after = find_wire(&group->after);
    if (!group->has_wire && (before || after))
        return MISTAKE((before ? before : after)->place,
                       "this group has no wire; give its type, as in `wire: f16`");
    if (!group->has_wire) return STATUS_OK;
    const Place place = item_member(item, "wire")->place;
    if (group->hook == HOOK_BF16)
        return MISTAKE(place, "the bf16 hook has a wire of its own; remove this, or use average");
    if (!before || before->use != USE_OUT || !after || after->use == USE_OUT)
        return MISTAKE(place, "the wire is reduced in the bucket's place, so `before` must fill it "
                              "(out wire), and `after` must read it (in wire)");
    return STATUS_OK;
}

static Status check_types(const Manifest *manifest, const GradientSpec *group) {
    const TensorSpec *first = &manifest->tensors[group->tensors[0].tensor];
    for (const Argument *name = group->tensors; name < group->tensors + group->tensor_count;
         name++) {
        const TensorSpec *tensor = &manifest->tensors[name->tensor];
        if (group->hook == HOOK_BF16 && (tensor->type < TYPE_F16 || tensor->type > TYPE_F32))
            return MISTAKE(name->place,
                           "the bf16 hook takes f32, f16 and bf16, and '%s' is %s; put it in "
                           "another group",
                           tensor->name, type_names[tensor->type]);
        if ((group->before.step_count || group->after.step_count) && tensor->type != first->type)
            return MISTAKE(name->place,
                           "'%s' is %s and '%s' is %s, and a hook's kernel can't tell which it is "
                           "given; make a group for each type",
                           first->name, type_names[first->type], tensor->name,
                           type_names[tensor->type]);
    }
    return STATUS_OK;
}

static Status read_members(Pool *pool, Member member, size_t index, Manifest *manifest) {
    static const char *const keys[] = {"tensors", "communicator", "bucket_bytes", "close", "hook",
                                       "before",  "after",        "wire",         NULL};
    GradientSpec *group = &manifest->gradients[index];
    const Item *tensors;
    *group = (GradientSpec){.name = member.name->text, .place = member.name->place};
    TRY(manifest_check_name(member.name, "a group of gradients"));
    if (member.value->kind != ITEM_MAPPING)
        return MISTAKE(group->place, "`gradients` holds named groups, as in "
                                     "`model: {tensors: [dw, db]}`, and this isn't one");
    TRY(item_expect_members(member.value, "a group of gradients", keys));
    TRY(item_require(member.value, "a group of gradients", "tensors", &tensors));
    TRY(manifest_names(pool, tensors, "tensors", "tensor",
                       NAMED(manifest->tensors, manifest->tensor_count), &group->tensors,
                       &group->tensor_count));
    for (const Argument *name = group->tensors; name < group->tensors + group->tensor_count;
         name++) {
        const TensorSpec *tensor = &manifest->tensors[name->tensor];
        size_t *owner = &manifest->group_of[name->tensor];
        if (*owner)
            return MISTAKE(name->place, "'%s' is already in the group '%s'", tensor->name,
                           manifest->gradients[*owner - 1].name);
        if (tensor->role == ROLE_PARAMETER || tensor->role == ROLE_INPUT)
            return MISTAKE(name->place,
                           "'%s' is under `%s`; list its gradient, which is scratch, state or an "
                           "output",
                           tensor->name, role_names[tensor->role]);
        *owner = index + 1;
    }
    return STATUS_OK;
}

static Status read_group(Pool *pool, const Item *item, size_t index, Manifest *manifest) {
    GradientSpec *group = &manifest->gradients[index];
    const Item *bucket_bytes = item_member(item, "bucket_bytes");
    uint32_t wire = TYPE_COUNT;
    if (bucket_bytes)
        TRY(manifest_expression(pool, manifest, bucket_bytes, "bucket_bytes",
                                &group->bucket_bytes));
    TRY(manifest_choice(item, "close", closing_names, &group->closing));
    TRY(manifest_choice(item, "hook", hook_names, &group->hook));
    TRY(manifest_choice(item, "wire", type_names, &wire));
    group->has_wire = wire != TYPE_COUNT;
    group->wire = group->has_wire ? (Type)wire : TYPE_BF16;
    TRY(read_hook(pool, manifest, item_member(item, "before"), &group->before));
    TRY(read_hook(pool, manifest, item_member(item, "after"), &group->after));
    if ((group->before.step_count || group->after.step_count) &&
        field_find(manifest->fields, manifest->field_count, BUCKET_LENGTH_NAME))
        return MISTAKE(group->place,
                       "'" BUCKET_LENGTH_NAME "' has its own meaning in a hook; rename that value");
    TRY(check_wire(item, group));
    TRY(check_types(manifest, group));
    Step *reduce = &group->reduce;
    *reduce = (Step){STEP_COLLECTIVE, group->place, .group = index};
    reduce->collective.reduction = group->hook == HOOK_SUM ? REDUCE_SUM : REDUCE_AVERAGE;
    // A bucket that has no wire is its own.
    APPEND(pool, reduce->arguments, reduce->argument_count,
           (Argument){group->place, USE_INOUT, .tensor = TENSOR_WIRE});
    return communicator_read(manifest, item, &reduce->collective.communicator);
}

// The bf16 hook is one that a user could have written.
static Status add_compression(Pool *pool, Place place, Manifest *manifest) {
    static const char steps[] = "- launch: to_bf16(in bucket, out wire, u64 bucket_length)\n"
                                "  grid: ceil_div(bucket_length, 1024)\n"
                                "  block: 256\n"
                                "- launch: from_bf16(in wire, out bucket, u64 bucket_length)\n"
                                "  grid: ceil_div(bucket_length, 1024)\n"
                                "  block: 256\n";
    KernelSpec own[] = {{.name = "from_bf16"}, {.name = "to_bf16"}};
    // It must not meet the user's names, but its expressions take the user's fields.
    Manifest alone = {.kernels = own, .kernel_count = LENGTH(own)};
    for (size_t i = 0; i < manifest->field_count; i++)
        APPEND(pool, alone.fields, alone.field_count, (Field){.name = ""});
    const Item *list;
    TRY(document_parse(pool, "the bf16 hook", steps, &list));
    TRY(read_hook(pool, &alone, list, &manifest->compression));
    for (size_t i = 0; i < manifest->compression.step_count; i++)
        manifest->compression.steps[i].kernel += manifest->kernel_count;
    NEED(manifest->kernels = pool_resize(pool, manifest->kernels,
                                         manifest->kernel_count * sizeof *own + sizeof own));
    for (size_t i = 0; i < LENGTH(own); i++) {
        KernelSpec *kernel = &manifest->kernels[manifest->kernel_count++];
        *kernel = (KernelSpec){.source = "compress.cu", .text = embedded_compress};
        kernel->source_place = kernel->entry_place = place;
        NEED(kernel->name = pool_format(pool, "~%s", own[i].name));
        APPEND(pool, kernel->entry, kernel->entry_count, (EntryPiece){own[i].name, NULL});
    }
    return STATUS_OK;
}

Status manifest_read_gradients(Pool *pool, const Item *root, Manifest *manifest) {
    const Item *groups = item_member(root, "gradients");
    NEW(pool, manifest->group_of, manifest->tensor_count);
    if (item_is_null(groups)) return STATUS_OK;
    TRY(item_expect(groups, ITEM_MAPPING, "gradients"));
    manifest->gradient_count = groups->count;
    NEW(pool, manifest->gradients, groups->count);
    for (size_t i = 0; i < groups->count; i++)
        TRY(read_members(pool, groups->members[i], i, manifest));
    for (size_t i = 0; i < groups->count; i++)
        TRY(read_group(pool, groups->members[i].value, i, manifest));
    for (size_t i = 0; i < groups->count; i++)
        if (manifest->gradients[i].hook == HOOK_BF16)
            return add_compression(pool, manifest->gradients[i].place, manifest);
    return STATUS_OK;
}

// Each launch of the no-sync graph must add to what the last one left.
static Status check_accumulates(Pool *pool, const Manifest *manifest, const GraphSpec *graph,
                                size_t first_sync, const char *name) {
    bool *is_synced, *is_used;
    NEW(pool, is_synced, manifest->gradient_count + 1);
    NEW(pool, is_used, manifest->tensor_count);
    for (size_t i = first_sync; i < graph->step_count; i++)
        is_synced[graph->steps[i].group + 1] = true;
    for (const Step *step = graph->steps; step < graph->steps + first_sync; step++) {
        for (size_t a = 0; a < step->argument_count; a++) {
            const Argument *argument = &step->arguments[a];
            if (argument->use == USE_VALUE || !is_synced[manifest->group_of[argument->tensor]] ||
                is_used[argument->tensor])
                continue;
            const TensorSpec *tensor = &manifest->tensors[argument->tensor];
            is_used[argument->tensor] = true;
            if (tensor->role == ROLE_SCRATCH)
                return MISTAKE(tensor->place,
                               "graph '%s' accumulates '%s', and scratch doesn't last between "
                               "launches; make it state",
                               name, tensor->name);
            if (argument->use == USE_OUT)
                return MISTAKE(argument->place,
                               "this overwrites what graph '%s' has accumulated in '%s'; add to it "
                               "with inout, and zero it after the update",
                               name, tensor->name);
        }
    }
    return STATUS_OK;
}

Status gradients_add_no_sync(Pool *pool, const Item *graphs, const Item *name,
                             const GraphSpec *graph, size_t first_sync, Manifest *manifest) {
    TRY(item_expect(name, ITEM_SCALAR, "no_sync"));
    TRY(manifest_check_name(name, "a graph"));
    Value value;
    TRY(value_parse(name->text, &value));
    if (value.type == VALUE_BOOL || is_old_boolean(name, &value))
        return MISTAKE(name->place, "no_sync takes a name for the new graph, such as accumulate");
    bool is_taken = item_member(graphs, name->text);
    for (size_t g = 0; g < manifest->graph_count; g++)
        is_taken |= strcmp(manifest->graphs[g].name, name->text) == 0;
    if (is_taken)
        return MISTAKE(name->place,
                       "there is already a graph '%s'; no_sync makes a new one, and a graph that "
                       "has no sync step doesn't need it",
                       name->text);
    if (first_sync == 0)
        return MISTAKE(name->place, "no_sync makes a graph of the steps before it; there are none");
    for (size_t i = 0; i < first_sync; i++)
        if (graph->steps[i].kind == STEP_SYNC)
            return MISTAKE(name->place, "no_sync goes on a graph's first sync step; name all the "
                                        "groups there, as in `sync: a, b`");
    TRY(check_accumulates(pool, manifest, graph, first_sync, name->text));
    Step *steps = pool_copy(pool, graph->steps, first_sync * sizeof *steps);
    NEED(steps);
    APPEND(pool, manifest->graphs, manifest->graph_count,
           (GraphSpec){name->text, steps, first_sync});
    return STATUS_OK;
}

Status gradients_check_syncs(Pool *pool, const Manifest *manifest) {
    const GraphSpec **synced_in;
    NEW(pool, synced_in, manifest->gradient_count);
    for (size_t g = 0; g < manifest->graph_count; g++) {
        const GraphSpec *graph = &manifest->graphs[g];
        for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
            if (step->kind != STEP_SYNC) continue;
            if (synced_in[step->group] == graph)
                return MISTAKE(step->place,
                               "this graph has already synced '%s'; keep the last sync",
                               manifest->gradients[step->group].name);
            synced_in[step->group] = graph;
        }
    }
    for (size_t i = 0; i < manifest->gradient_count; i++)
        if (!synced_in[i])
            return MISTAKE(manifest->gradients[i].place,
                           "no graph syncs these gradients; add the step `sync: %s` at the end of "
                           "the backward",
                           manifest->gradients[i].name);
    return STATUS_OK;
}
