// Where each of transformers' weights lies among llama.yaml's tensors.
#ifndef EXAMPLES_LLAMA_LAYOUT_H
#define EXAMPLES_LLAMA_LAYOUT_H

#include "examples/llama/config.h"
#include "examples/llama/safetensors.h"

// A tensor of the bundle, which holds the next `entry_count` entries one after another.
typedef struct {
    char value[48], half[48]; // its names in f32 and in bf16; the second may be empty
    size_t entry_count, elements;
} Stack;

typedef struct {
    Entry *entries, *embedding;
    Stack *stacks;
    size_t entry_count, stack_count;
} Layout;

Layout layout_make(const Config *config);
void layout_free(Layout *layout);
bool layout_is_transposed(const Entry *entry);

#endif
