// The trainer's command line.
#ifndef EXAMPLES_TRAINER_OPTIONS_H
#define EXAMPLES_TRAINER_OPTIONS_H

#include <stdbool.h>

typedef struct {
    const char *lock, *text, *checkpoint, *id_file, *from, *to;
    long steps, stop, warmup, batch, micro_batches, report, save, seed;
    long token_bytes, end_token; // 0 and -1 unless they are given
    double rate;
    bool resume;
} Options;

// Exits on a mistake, or after --help.
Options options_read(int argc, char **argv);

#endif
