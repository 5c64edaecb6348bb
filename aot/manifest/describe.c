// The text of a manifest that goes into its revision.
#include "aot/manifest/gradients.h"
#include "aot/manifest/options.h"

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

static const char *tensor_name(const Manifest *manifest, size_t tensor) {
    if (tensor == TENSOR_BUCKET) return BUCKET_NAME;
    return tensor == TENSOR_WIRE ? WIRE_NAME : manifest->tensors[tensor].name;
}

static void write_arguments(Text *text, const Manifest *manifest, const Step *step) {
    static const char *const uses[] = {"in", "out", "inout"};
    for (size_t i = 0; i < step->argument_count; i++) {
        const Argument *argument = &step->arguments[i];
        const bool is_value = argument->use == USE_VALUE;
        text_format(text, "%s%s", i ? ", " : "",
                    is_value ? type_names[argument->type] : uses[argument->use]);
        write_expression(text, " ", argument->value,
                         is_value ? "" : tensor_name(manifest, argument->tensor));
    }
}

static void write_step(Text *text, const Manifest *manifest, const Step *step) {
    if (step->kind == STEP_SYNC) {
        text_format(text, "  sync %s\n", manifest->gradients[step->group].name);
        return;
    }
    if (step->kind == STEP_COLLECTIVE) {
        const CollectiveSpec *collective = &step->collective;
        text_format(text, "  %s(", collective_names[collective->kind]);
        write_arguments(text, manifest, step);
        text_format(text, ") on %s %s", collective->communicator,
                    reduction_names[collective->reduction]);
        write_expression(text, " root ", collective->root, "0");
        text_add(text, "\n");
        return;
    }
    if (step->kind == STEP_ZERO) {
        text_format(text, "  zero %s\n", manifest->tensors[step->arguments[0].tensor].name);
        return;
    }
    text_format(text, "  launch %s(", manifest->kernels[step->kernel].name);
    write_arguments(text, manifest, step);
    for (int i = 0; i < 3; i++)
        write_expression(text, i ? " " : ") grid ", step->grid.sizes[i], "1");
    for (int i = 0; i < 3; i++)
        write_expression(text, i ? " " : " block ", step->block.sizes[i], "1");
    write_expression(text, " shared ", step->shared, "0");
    if (step->flops) write_expression(text, " flops ", step->flops, "");
    text_add(text, "\n");
}

static void write_steps(Text *text, const Manifest *manifest, const GraphSpec *graph) {
    for (size_t i = 0; i < graph->step_count; i++) write_step(text, manifest, &graph->steps[i]);
}

static void write_gradients(Text *text, const Manifest *manifest, const GradientSpec *group) {
    text_format(text, "gradients %s\n  tensors", group->name);
    for (size_t i = 0; i < group->tensor_count; i++)
        text_format(text, " %s", tensor_name(manifest, group->tensors[i].tensor));
    text_format(text, "\n  hook %s wire %s close %s bucket_bytes ", hook_names[group->hook],
                group->has_wire ? type_names[group->wire] : "none", closing_names[group->closing]);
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
    for (size_t i = 0; i < manifest->kernel_count; i++) write_kernel(text, &manifest->kernels[i]);
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const TensorSpec *tensor = &manifest->tensors[i];
        text_format(text, "%s %s %s", role_names[tensor->role], tensor->name,
                    type_names[tensor->type]);
        for (size_t a = 0; a < tensor->rank; a++) write_expression(text, " ", tensor->shape[a], "");
        text_add(text, "\n");
    }
    for (size_t g = 0; g < manifest->graph_count; g++) {
        text_format(text, "graph %s\n", manifest->graphs[g].name);
        write_steps(text, manifest, &manifest->graphs[g]);
    }
    for (size_t i = 0; i < manifest->gradient_count; i++)
        write_gradients(text, manifest, &manifest->gradients[i]);
    if (manifest->compression.step_count) text_add(text, "compression\n");
    write_steps(text, manifest, &manifest->compression);
    if (manifest->has_collectives) options_describe(text, manifest);
}
