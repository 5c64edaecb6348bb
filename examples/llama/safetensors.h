// Files of safetensors: 8 bytes that give a header's length, the header in JSON, and the tensors.
#ifndef EXAMPLES_LLAMA_SAFETENSORS_H
#define EXAMPLES_LLAMA_SAFETENSORS_H

#include <stdbool.h>
#include <stdint.h>

#include "examples/llama/json.h"
#include "examples/trainer/files.h"

typedef enum { FLOAT_F32, FLOAT_BF16, FLOAT_F16, FLOAT_TYPES } FloatType;

size_t float_size(FloatType type);
float float_at(const void *elements, FloatType type, size_t index);

// A vector has 0 rows.
typedef struct {
    char name[96];
    size_t rows, columns;
    FloatType type;
} Entry;

size_t entry_elements(const Entry *entry);

typedef struct {
    Path path;
    Mapping file, data;
    Json json;
    JsonValue header;
} Safetensors;

void safetensors_open(Safetensors *opened, const char *path);
void safetensors_close(Safetensors *opened);
// Returns the elements of the tensor of that name, and sets the entry's type. It exits if the
// tensor has another shape.
const void *safetensors_elements(Safetensors *opened, Entry *entry);

// The `run` that safetensors_write_header was given, in decimal, or NULL if it didn't begin the
// file.
const char *safetensors_run(Safetensors *opened);
// The entries' elements must follow, in their order.
void safetensors_write_header(FILE *file, const Entry *entries, size_t count, uint64_t run);

#endif
