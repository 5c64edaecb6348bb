// The text of a manifest that goes into its revision.
#include "aot/manifest/manifest.h"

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

static void write_step(Text *text, const Manifest *manifest, const Step *step) {
    static const char *const uses[] = {"in", "out", "inout"};
    if (step->kind == STEP_ZERO) {
        text_format(text, "  zero %s\n", manifest->tensors[step->arguments[0].tensor].name);
        return;
    }
    text_format(text, "  launch %s(", manifest->kernels[step->kernel].name);
    for (size_t i = 0; i < step->argument_count; i++) {
        const Argument *argument = &step->arguments[i];
        const bool is_value = argument->use == USE_VALUE;
        text_format(text, "%s%s", i ? ", " : "",
                    is_value ? type_names[argument->type] : uses[argument->use]);
        write_expression(text, " ", argument->value,
                         is_value ? "" : manifest->tensors[argument->tensor].name);
    }
    for (int i = 0; i < 3; i++)
        write_expression(text, i ? " " : ") grid ", step->grid.sizes[i], "1");
    for (int i = 0; i < 3; i++)
        write_expression(text, i ? " " : " block ", step->block.sizes[i], "1");
    write_expression(text, " shared ", step->shared, "0");
    text_add(text, "\n");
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
        for (size_t i = 0; i < manifest->graphs[g].step_count; i++)
            write_step(text, manifest, &manifest->graphs[g].steps[i]);
    }
}
