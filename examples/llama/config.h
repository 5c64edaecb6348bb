// The values that make one Llama differ from another, in a lock file and in a config.json.
#ifndef EXAMPLES_LLAMA_CONFIG_H
#define EXAMPLES_LLAMA_CONFIG_H

#include <stdio.h>

#include "examples/trainer/job.h"

typedef enum {
    DEPTH,
    HEADS,
    KEY_HEADS,
    HEAD_SIZE,
    HIDDEN,
    VOCABULARY,
    ROPE_BASE,
    ROPE_STRETCH,
    EPSILON,
    PAD_TOKEN, // -1 for none
    VALUE_COUNT
} ValueName;

typedef struct {
    double values[VALUE_COUNT], sequence;
} Config;

// That of the loaded bundle.
Config config_of_job(const Job *job);
// Reads a config.json, and exits if llama.yaml can't be built into that model.
Config config_read(const char *path);
void config_write(const Config *config, FILE *file);
// As the options of `megaaot build`.
void config_describe(const Config *config, char line[LINE_BYTES]);

#endif
