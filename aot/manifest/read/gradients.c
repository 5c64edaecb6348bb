// Reads a manifest's `gradients`: the groups that are reduced over the ranks, and their hooks.
#include "aot/manifest/read/sections.h"
#include "aot/manifest/read/step_kinds.h"
#include "kernels/embedded.h"

enum { GROUPS_MAX = 1024 };

static Status check_hook_argument(const Manifest *manifest, const Argument *argument) {
    const Reference *reference = argument->reference;
    if (reference->subscript_count)
        return MISTAKE(argument->place, "a hook takes whole tensors, not slices");
    if (reference->origin == ORIGIN_HOOK) {
        const char *name = argument->tensor == TENSOR_BUCKET ? BUCKET_NAME : WIRE_NAME;
        if (layer_tensor(&manifest->root, name))
            return MISTAKE(argument->place,
                           "'%s' has its own meaning in a hook; rename that tensor", name);
        return argument->map ? MISTAKE(argument->place, "'%s' can't go through a tensor map", name)
                             : STATUS_OK;
    }
    if (reference->path.count) return MISTAKE(argument->place, "a hook can't use a part's tensors");
    if (!reference->tensor->group) return STATUS_OK;
    return MISTAKE(argument->place,
                   "'%s' is a gradient, and a hook sees those only as '" BUCKET_NAME "'",
                   reference->tensor->name);
}

static Status read_hook(Pool *pool, Manifest *manifest, const Item *list, GraphSpec *hook) {
    static const char *const keys[] = {LAUNCH_KEYS, NULL};
    if (item_count(list) == 0) return STATUS_OK;
    Scope scope = scope_of(pool, manifest);
    scope.is_hook = true;
    TRY(gradients_hook_fields(pool, manifest->fields, scope.field_count++, &scope.fields));
    for (size_t i = 0; i < item_count(list); i++) {
        const Item *item = item_at(list, i), *launch;
        TRY(item_expect_members(item, "a hook's step", keys));
        TRY(item_require(item, "a hook's step", "launch", &launch));
        TRY(launch_read(&scope, item, hook));
        EACH_TENSOR (one, &hook->steps[i]) TRY(check_hook_argument(manifest, one));
    }
    return STATUS_OK;
}

static Status check_wire(const Item *item, const GradientSpec *group) {
    const Argument *before = hook_first_use(&group->before, TENSOR_WIRE),
                   *after = hook_first_use(&group->after, TENSOR_WIRE);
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

static Status check_types(const GradientSpec *group) {
    const TensorSpec *first = group->members[0].tensor;
    for (const GradientMember *name = group->members; name < group->members + group->member_count;
         name++) {
        const TensorSpec *tensor = name->tensor;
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

static Status read_member(const Scope *scope, Cursor *cursor, void *context) {
    const Manifest *manifest = scope->manifest;
    GradientSpec *group = context;
    const Place place = cursor_place(cursor);
    const Layer *layer = &manifest->root;
    const char *name;
    size_t index;
    TRY(cursor_name(cursor, "a name", &name));
    if (cursor_accept(cursor, '.')) {
        TRY(at_place(place, named_find(NAMED(manifest->layers, manifest->layer_count), "layer",
                                       name, &index)));
        layer = &manifest->layers[index];
        TRY(cursor_name(cursor, "a tensor of that layer", &name));
    }
    TRY(at_place(place,
                 named_find(NAMED(layer->tensors, layer->tensor_count), "tensor", name, &index)));
    TensorSpec *tensor = &layer->tensors[index];
    if (tensor->group)
        return MISTAKE(place, "'%s' is already in the group '%s'", name,
                       manifest->gradients[tensor->group - 1].name);
    if (tensor->role == ROLE_PARAMETER || tensor->role == ROLE_INPUT)
        return MISTAKE(place,
                       "'%s' is under `%s`; list its gradient, which is scratch, state or an "
                       "output",
                       name, role_names[tensor->role]);
    if (tensor->is_local)
        return MISTAKE(place, "'%s' lasts for one run; move it from `scratch` to `saved`", name);
    if (tensor->global)
        return MISTAKE(place, "'%s' lies in its module, so it can't lie in a bucket", name);
    tensor->group = (size_t)(group - manifest->gradients) + 1;
    APPEND(scope->pool, group->members, group->member_count, (GradientMember){place, tensor});
    return STATUS_OK;
}

static Status read_members(const Scope *scope, Member member, size_t index) {
    static const char *const keys[] = {"tensors", "communicator", "bucket_bytes", "close", "hook",
                                       "before",  "after",        "wire",         "along", NULL};
    GradientSpec *group = &scope->manifest->gradients[index];
    const Item *tensors;
    *group = (GradientSpec){.name = member.name->text, .place = member.name->place};
    TRY(manifest_check_name(member.name, "a group of gradients"));
    if (member.value->kind != ITEM_MAPPING)
        return MISTAKE(group->place, "`gradients` holds named groups, as in "
                                     "`model: {tensors: [dw, db]}`, and this isn't one");
    TRY(item_expect_members(member.value, "a group of gradients", keys));
    TRY(item_require(member.value, "a group of gradients", "tensors", &tensors));
    return scope_read_list(scope, tensors, "tensors", "name a tensor", read_member, group);
}

static Status read_group(const Scope *scope, const Item *item, size_t index) {
    Manifest *manifest = scope->manifest;
    GradientSpec *group = &manifest->gradients[index];
    uint32_t wire = TYPE_COUNT;
    TRY(scope_optional(scope, item, "bucket_bytes", &group->bucket_bytes));
    TRY(manifest_choice(item, "close", closing_names, &group->closing));
    TRY(manifest_choice(item, "hook", hook_names, &group->hook));
    TRY(manifest_choice(item, "wire", type_names, &wire));
    group->has_wire = wire != TYPE_COUNT;
    group->wire = group->has_wire ? (Type)wire : TYPE_BF16;
    TRY(read_hook(scope->pool, manifest, item_member(item, "before"), &group->before));
    TRY(read_hook(scope->pool, manifest, item_member(item, "after"), &group->after));
    if ((group->before.step_count || group->after.step_count) &&
        scope_has_value(scope, BUCKET_LENGTH_NAME))
        return MISTAKE(group->place,
                       "'" BUCKET_LENGTH_NAME "' has its own meaning in a hook; rename that value");
    TRY(check_wire(item, group));
    TRY(check_types(group));
    Step *reduce = &group->reduce;
    *reduce = (Step){STEP_COLLECTIVE, group->place, .group = index};
    reduce->collective.reduction = group->hook == HOOK_SUM ? REDUCE_SUM : REDUCE_AVERAGE;
    // For a bucket that has no wire, TENSOR_WIRE stands for the bucket itself.
    APPEND(scope->pool, reduce->arguments, reduce->argument_count,
           (Argument){group->place, USE_INOUT, .tensor = TENSOR_WIRE});
    return ranks_read(scope, item, &reduce->collective);
}

// Adds the bf16 hook's kernels and steps, by reading the YAML that a user would have written.
static Status add_compression(Pool *pool, Place place, Manifest *manifest) {
    static const char steps[] = "- launch: to_bf16(in bucket, out wire, u64 bucket_length)\n"
                                "- launch: from_bf16(in wire, out bucket, u64 bucket_length)\n";
    KernelSpec own[] = {{.name = "from_bf16", .text = embedded_compress},
                        {.name = "to_bf16", .text = embedded_compress}};
    // Read them in a manifest of their own, where no name can clash with the user's. It gets as
    // many fields as the user's, unnamed, because that is where `bucket_length` is looked for
    // later.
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

Status gradients_read(const Scope *scope, const Item *root) {
    Manifest *manifest = scope->manifest;
    const Item *groups;
    TRY(optional_mapping(root, "gradients", &groups));
    if (groups->count > GROUPS_MAX)
        return MISTAKE(groups->place, "a manifest can have at most %d groups of gradients",
                       GROUPS_MAX);
    manifest->gradient_count = groups->count;
    NEW(scope->pool, manifest->gradients, groups->count);
    for (size_t i = 0; i < groups->count; i++) TRY(read_members(scope, groups->members[i], i));
    for (size_t i = 0; i < groups->count; i++) TRY(read_group(scope, groups->members[i].value, i));
    for (size_t i = 0; i < groups->count; i++)
        if (manifest->gradients[i].hook == HOOK_BF16)
            return add_compression(scope->pool, manifest->gradients[i].place, manifest);
    return STATUS_OK;
}

Status gradients_check_synced(const Manifest *manifest) {
    for (size_t i = 0; i < manifest->gradient_count; i++)
        if (!manifest->gradients[i].is_synced)
            return MISTAKE(manifest->gradients[i].place,
                           "no graph syncs these gradients; add the step `sync: %s` at the end of "
                           "the backward",
                           manifest->gradients[i].name);
    return STATUS_OK;
}
