// A checkpoint holds a bundle's parameters and state, which include the step and the seed. After a
// line for the model, each tensor is a line with its name, type and shape, and then its bytes. A
// sharded tensor is there whole, so any number of ranks can go on from it.
#ifndef EXAMPLES_TRAINER_CHECKPOINT_H
#define EXAMPLES_TRAINER_CHECKPOINT_H

#include "examples/trainer/job.h"

// All ranks call these. Saving replaces the file at once, so a crash leaves the last one whole.
void checkpoint_save(const Job *job, const Model *model, const char *path);
void checkpoint_restore(const Job *job, const Model *model, const char *path);

#endif
