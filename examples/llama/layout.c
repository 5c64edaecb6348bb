#include "examples/llama/layout.h"

#include "examples/trainer/support.h"

enum { ENTRIES_PER_BLOCK = 9 };

static Stack *add_stack(Layout *layout, const char *part) {
    Stack *stack = &layout->stacks[layout->stack_count++];
    *stack = (Stack){0};
    snprintf(stack->value, sizeof stack->value, "%s.value", part);
    snprintf(stack->half, sizeof stack->half, "%s.half", part);
    return stack;
}

// To the last stack. Its name is model.{prefix}{name}.weight.
static void add_entry(Layout *layout, const char *prefix, const char *name, size_t rows,
                      size_t columns) {
    Entry *entry = &layout->entries[layout->entry_count++];
    Stack *stack = &layout->stacks[layout->stack_count - 1];
    *entry = (Entry){.rows = rows, .columns = columns, .type = rows ? FLOAT_BF16 : FLOAT_F32};
    snprintf(entry->name, sizeof entry->name, "model.%s%s.weight", prefix, name);
    stack->entry_count++;
    stack->elements += entry_elements(entry);
}

Layout layout_make(const Config *config) {
    const double *values = config->values;
    const size_t depth = (size_t)values[DEPTH], hidden = (size_t)values[HIDDEN],
                 width = (size_t)(values[HEADS] * values[HEAD_SIZE]),
                 key_width = (size_t)(values[KEY_HEADS] * values[HEAD_SIZE]);
    Layout layout = {.entries = allocate((ENTRIES_PER_BLOCK * depth + 2) * sizeof(Entry)),
                     .stacks = allocate((depth + 2) * sizeof(Stack))};
    char part[32], layer[32];
    *add_stack(&layout, "") = (Stack){.value = "gains"};
    for (size_t i = 0; i < depth; i++) {
        snprintf(layer, sizeof layer, "layers.%zu.", i);
        add_entry(&layout, layer, "input_layernorm", 0, width);
        add_entry(&layout, layer, "post_attention_layernorm", 0, width);
    }
    add_entry(&layout, "", "norm", 0, width);
    add_stack(&layout, "tokens");
    layout.embedding = &layout.entries[layout.entry_count];
    add_entry(&layout, "", "embed_tokens", (size_t)values[VOCABULARY], width);
    for (size_t i = 0; i < depth; i++) {
        snprintf(part, sizeof part, "blocks.%zu.w", i);
        snprintf(layer, sizeof layer, "layers.%zu.", i);
        add_stack(&layout, part);
        add_entry(&layout, layer, "self_attn.q_proj", width, width);
        add_entry(&layout, layer, "self_attn.k_proj", key_width, width);
        add_entry(&layout, layer, "self_attn.v_proj", key_width, width);
        add_entry(&layout, layer, "self_attn.o_proj", width, width);
        add_entry(&layout, layer, "mlp.gate_proj", hidden, width);
        add_entry(&layout, layer, "mlp.up_proj", hidden, width);
        add_entry(&layout, layer, "mlp.down_proj", width, hidden);
    }
    return layout;
}

void layout_free(Layout *layout) {
    free(layout->entries);
    free(layout->stacks);
}

bool layout_is_transposed(const Entry *entry) { return strstr(entry->name, "down_proj") != NULL; }
