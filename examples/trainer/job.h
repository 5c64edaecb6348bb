// What the trainer must know of a model, and what the model's functions are given.
//
// A manifest for the trainer has the graphs `init`, `accumulate`, `train` and `eval`, the dims
// `batch` and `micro_batches`, and the tensors `ids`, `targets`, `rate`, `seed`, `step`, `loss` and
// `tokens.half`, which has a row for each token.
#ifndef EXAMPLES_TRAINER_JOB_H
#define EXAMPLES_TRAINER_JOB_H

#include <megaaot.h>
#include <stdbool.h>

enum { LINE_BYTES = 1024 };

typedef struct {
    const char *lock;
    int rank, size;
    megaaot_communicator *world;
    megaaot_bundle *bundle;
} Job;

// All but `describe` may be NULL.
typedef struct {
    // A checkpoint's first line, with what the weights' shapes don't show.
    void (*describe)(const Job *job, char line[LINE_BYTES]);
    // Whether each rank has only its piece of this tensor, which has one axis.
    bool (*is_sharded)(const megaaot_tensor *tensor);
    // Every rank reads the weights from a folder of transformers'.
    void (*read_folder)(const Job *job, const char *folder);
    // Rank 0 exits if it can't write one there, or would replace what isn't this run's. `run` is
    // the number of the run that is resumed, or 0.
    void (*check_folder)(const Job *job, const char *folder, uint64_t run);
    // Rank 0 writes one. `origin` is the folder that the run began from, or NULL. The weights are
    // marked with `run`.
    void (*write_folder)(const Job *job, const char *folder, const char *origin, uint64_t run);
} Model;

#endif
