// Fills one combination of a manifest's values into a kernel's entry and options, for its compiler.
#include "aot/manifest/unroll/unroll.h"
#include <string.h>

// Writes a value as source text. A string gets no quotes, so it can name a type.
static Status write_evaluated(Text *text, const Expression *expression, const Field *fields) {
    Value value;
    TRY(expression_evaluate(expression, fields, false, &value));
    if (value.type == VALUE_STRING)
        text_add(text, value.string);
    else
        value_write(text, value);
    return STATUS_OK;
}

Status kernel_entry(Pool *pool, const KernelSpec *kernel, const Field *fields, const char **entry) {
    Text text = {.pool = pool};
    for (size_t i = 0; i < kernel->entry_count; i++) {
        text_add(&text, kernel->entry[i].text);
        if (kernel->entry[i].expression)
            TRY(write_evaluated(&text, kernel->entry[i].expression, fields));
    }
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] == '\n') text.data[i] = ' ';
    return text_to_string(&text, entry);
}

// To the preprocessor these are names that nothing defines, and so are false.
static bool only_looks_true(const char *text) {
    return strcasecmp(text, "yes") == 0 || strcasecmp(text, "on") == 0 ||
           (strcasecmp(text, "true") == 0 && strcmp(text, "true") != 0);
}

Status kernel_options(Pool *pool, const KernelSpec *kernel, const Field *fields,
                      const char ***options, size_t *count) {
    *count = kernel->define_count + kernel->option_count;
    NEW(pool, *options, *count);
    for (size_t i = 0; i < kernel->define_count; i++) {
        Text text = {.pool = pool};
        text_format(&text, "-D%s=", kernel->defines[i].name);
        TRY(write_evaluated(&text, kernel->defines[i].value, fields));
        TRY(text_to_string(&text, &(*options)[i]));
        if (strchr((*options)[i], '\n'))
            return MISTAKE(expression_place(kernel->defines[i].value), "a define must be one line");
        const char *value = strchr((*options)[i], '=') + 1;
        if (only_looks_true(value))
            return MISTAKE(expression_place(kernel->defines[i].value),
                           "%s would be the string \"%s\", which #if takes for false; drop the "
                           "quotes around the value, or define a comparison with it",
                           kernel->defines[i].name, value);
    }
    for (size_t i = 0; i < kernel->option_count; i++)
        (*options)[kernel->define_count + i] = kernel->options[i];
    return STATUS_OK;
}
