#include "aot/manifest/model/describe.h"

#include "aot/manifest/model/schedule.h"

static void write_expression(Text *text, const char *before, const Expression *expression,
                             const char *otherwise) {
    text_add(text, before);
    if (expression)
        expression_write(text, expression);
    else
        text_add(text, otherwise);
}

static void write_kernel(Text *text, const KernelSpec *kernel) {
    text_format(text, "kernel %s\n  entry", kernel->name);
    for (size_t i = 0; i < kernel->entry_count; i++) {
        text_add(text, " ");
        value_write(text, value_string(kernel->entry[i].text));
        if (kernel->entry[i].expression)
            write_expression(text, " ", kernel->entry[i].expression, "");
    }
    for (size_t i = 0; i < kernel->define_count; i++) {
        text_format(text, "\n  define %s", kernel->defines[i].name);
        write_expression(text, " ", kernel->defines[i].value, "");
    }
    for (size_t i = 0; i < kernel->option_count; i++) {
        text_add(text, "\n  option ");
        value_write(text, value_string(kernel->options[i]));
    }
    text_add(text, "\n");
}

static void write_list(Text *text, const char *before, const Expression *const *expressions,
                       size_t count) {
    text_add(text, before);
    for (size_t i = 0; i < count; i++) write_expression(text, " ", expressions[i], "1");
}

static void write_optional(Text *text, const char *before, const Expression *expression) {
    if (expression) write_expression(text, before, expression, "");
}

static void write_reference(Text *text, const Reference *reference) {
    // Only the argument of a bucket's all-reduce has no reference.
    text_format(text, " %s%s", reference ? reference->path.text : "",
                reference ? reference->name : WIRE_NAME);
    for (size_t i = 0; reference && i < reference->subscript_count; i++) {
        const Subscript subscript = reference->subscripts[i];
        write_expression(text, "[", subscript.first, "");
        write_expression(text, subscript.is_range ? ":" : "", subscript.end, "");
        text_add(text, "]");
    }
}

static void write_arguments(Text *text, const Step *step) {
    static const char *const uses[] = {"in", "out", "inout", "", "null", "{", "}"};
    text_add(text, "(");
    for (size_t i = 0; i < step->argument_count; i++) {
        const Argument *argument = &step->arguments[i];
        const bool is_typed = argument->use == USE_VALUE && step->kind == STEP_LAUNCH;
        text_format(text, "%s%s", i ? ", " : "",
                    is_typed ? type_names[argument->type] : uses[argument->use]);
        write_optional(text, " ", argument->value);
        if (is_tensor(argument)) write_reference(text, argument->reference);
        if (argument->is_cast) text_format(text, " cast %s", type_names[argument->type]);
        if (argument->map) text_format(text, " as %s", argument->map->name);
    }
    text_add(text, ")");
}

static void write_launch(Text *text, const LaunchSpec *launch) {
    if (launch->grid.sizes[0]) write_list(text, " grid", launch->grid.sizes, 3);
    if (launch->block.sizes[0]) write_list(text, " block", launch->block.sizes, 3);
    if (launch->cluster.sizes[0]) write_list(text, " cluster", launch->cluster.sizes, 3);
    write_expression(text, " shared ", launch->shared, "0");
    write_optional(text, " flops ", launch->flops);
    write_optional(text, " cooperative ", launch->cooperative);
    write_optional(text, " programmatic ", launch->programmatic);
}

static void write_matmul(Text *text, const MatmulSpec *spec) {
    for (size_t i = 0; i < spec->part_count; i++) {
        const MatmulPart part = spec->parts[i];
        text_format(text, " %s%s", matmul_part_names[part],
                    part <= MATMUL_B && spec->is_transposed[part] ? "^T" : "");
    }
    text_format(text, " %s %s", spec->accumulates ? "+=" : "=", activation_names[spec->activation]);
    write_optional(text, " scale ", spec->scale);
}

static void write_steps(Text *text, const Manifest *manifest, const GraphSpec *graph);

static void write_control(Text *text, const Manifest *manifest, const Control *control) {
    if (control->routine)
        text_format(text, " %s%s", control->path.count ? control->path.text : "",
                    control->routine->name);
    write_optional(text, " if ", control->condition);
    write_optional(text, " repeat ", control->count);
    write_optional(text, " backwards ", control->backwards);
    if (control->counter) text_format(text, " as %s", control->counter);
    if (control->routine) return;
    text_add(text, "\n");
    write_steps(text, manifest, &control->body);
    text_add(text, "  end");
}

static void write_collective(Text *text, const CollectiveSpec *collective) {
    text_format(text, " %s on %s %s", collective_names[collective->kind], collective->communicator,
                reduction_names[collective->reduction]);
    write_expression(text, " root ", collective->root, "0");
    for (size_t i = 0; i < collective->along_count; i++)
        text_format(text, " along %u", collective->along[i]);
    write_optional(text, " factor ", collective->factor);
    write_optional(text, " send_counts ", collective->send_counts);
    write_optional(text, " receive_counts ", collective->receive_counts);
    if (collective->peers)
        write_list(text, collective->has_shifts ? " shifts" : " peers", collective->peers,
                   collective->peer_count);
}

static void write_step(Text *text, const Manifest *manifest, const Step *step) {
    static const char *const kinds[] = {"zero",   "launch", "collective", "sync", "copy",
                                        "matmul", "group",  "run",        "each"};
    text_format(text, "  %s", kinds[step->kind]);
    if (step->launch) text_format(text, " %s", manifest->kernels[step->kernel].name);
    write_arguments(text, step);
    if (step->kind == STEP_SYNC) text_format(text, " %s", manifest->gradients[step->group].name);
    if (step->no_sync) text_format(text, " no_sync %s", step->no_sync->text);
    if (step->kind == STEP_COLLECTIVE) write_collective(text, &step->collective);
    if (step->launch) write_launch(text, step->launch);
    if (step->matmul) write_matmul(text, step->matmul);
    if (step->control) write_control(text, manifest, step->control);
    text_add(text, "\n");
}

static void write_steps(Text *text, const Manifest *manifest, const GraphSpec *graph) {
    for (size_t i = 0; i < graph->step_count; i++) write_step(text, manifest, &graph->steps[i]);
}

static void write_tensor(Text *text, const Manifest *manifest, const TensorSpec *tensor) {
    const GlobalSpec *global = tensor->global;
    text_format(text, "%s %s ", tensor->is_local ? "local" : role_names[tensor->role],
                tensor->name);
    write_list(text, type_names[tensor->type], tensor->shape, tensor->rank);
    if (tensor->group)
        text_format(text, " in group %s", manifest->gradients[tensor->group - 1].name);
    if (global) {
        text_format(text, " global of %s ", manifest->kernels[global->kernel].name);
        value_write(text, value_string(global->symbol));
        write_list(text, " value", global->values, global->value_count);
    }
    text_add(text, "\n");
}

static void write_layer(Text *text, const Manifest *manifest, const Layer *layer) {
    text_format(text, "layer %s(", layer->name);
    for (size_t i = 0; i < layer->parameter_count; i++)
        text_format(text, " %s", layer->parameters[i]);
    text_add(text, ")\n");
    for (size_t i = 0; i < layer->tensor_count; i++)
        write_tensor(text, manifest, &layer->tensors[i]);
    for (size_t i = 0; i < layer->part_count; i++) {
        const PartSpec *part = &layer->parts[i];
        text_format(text, "part %s ", part->name);
        write_list(text, part->layer->name, part->values, part->value_count);
        write_optional(text, " times ", part->count);
        text_add(text, "\n");
    }
    for (size_t r = 0; r < layer->routine_count; r++) {
        const Routine *routine = &layer->routines[r];
        text_format(text, "routine %s", routine->name);
        for (size_t i = 0; i < routine->formal_count; i++) {
            const Formal formal = routine->formals[i];
            text_format(text, ", %s %s", formal.use == USE_VALUE ? "value" : use_names[formal.use],
                        formal.name);
        }
        text_add(text, "\n");
        write_steps(text, manifest, &routine->body);
    }
}

static void write_tensor_map(Text *text, const TensorMapSpec *map) {
    text_format(text, "tensor map %s fill %u", map->name, map->fill);
    write_list(text, " box", map->box, map->rank);
    write_expression(text, " swizzle ", map->swizzle, "0");
    write_expression(text, " promotion ", map->promotion, "0");
    text_add(text, "\n");
}

static void write_gradients(Text *text, const Manifest *manifest, const GradientSpec *group) {
    text_format(text, "gradients %s\n  hook %s wire %s close %s bucket_bytes ", group->name,
                hook_names[group->hook], group->has_wire ? type_names[group->wire] : "none",
                closing_names[group->closing]);
    if (group->bucket_bytes)
        expression_write(text, group->bucket_bytes);
    else
        text_format(text, "%d", BUCKET_CAP_DEFAULT);
    text_add(text, "\n");
    write_steps(text, manifest, &group->before);
    write_step(text, manifest, &group->reduce);
    write_steps(text, manifest, &group->after);
}

void manifest_describe(Text *text, const Manifest *manifest) {
    for (size_t i = 0; i < manifest->mesh_axis_count; i++) {
        text_format(text, "mesh axis %s", manifest->mesh[i].name);
        write_expression(text, " ", manifest->mesh[i].size, "");
        text_add(text, "\n");
    }
    for (size_t i = 0; i < manifest->kernel_count; i++) write_kernel(text, &manifest->kernels[i]);
    for (size_t i = 0; i < manifest->tensor_map_count; i++)
        write_tensor_map(text, &manifest->tensor_maps[i]);
    for (size_t i = 0; i < manifest->layer_count; i++)
        write_layer(text, manifest, &manifest->layers[i]);
    write_layer(text, manifest, &manifest->root);
    for (size_t g = 0; g < manifest->graph_count; g++) {
        text_format(text, "graph %s\n", manifest->graphs[g].name);
        write_steps(text, manifest, &manifest->graphs[g]);
    }
    for (size_t i = 0; i < manifest->gradient_count; i++)
        write_gradients(text, manifest, &manifest->gradients[i]);
    if (manifest->compression.step_count) text_add(text, "compression\n");
    write_steps(text, manifest, &manifest->compression);
    if (manifest->has_collectives) schedule_describe(text, manifest);
}
