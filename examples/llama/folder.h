// A model's folder as transformers has it: config.json, and weights in model*.safetensors.
#ifndef EXAMPLES_LLAMA_FOLDER_H
#define EXAMPLES_LLAMA_FOLDER_H

#include "examples/trainer/job.h"

void folder_read(const Job *job, const char *folder);
void folder_check(const Job *job, const char *folder, uint64_t run);
// The matrices are written in bf16. A config.json that the folder or `origin` has is kept, with its
// special tokens.
void folder_write(const Job *job, const char *folder, const char *origin, uint64_t run);

#endif
