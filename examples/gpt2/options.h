// The trainer's command line.
#ifndef EXAMPLES_GPT2_OPTIONS_H
#define EXAMPLES_GPT2_OPTIONS_H

#include <stdbool.h>

typedef struct {
    const char *lock, *text, *checkpoint, *id_file;
    long steps, stop, warmup, batch, micro_batches, report, save, seed;
    double rate;
    bool resume;
} Options;

// Exits on a mistake, or after --help.
Options options_read(int argc, char **argv);

#endif
