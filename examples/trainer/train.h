// Trains a model on a file of text or tokens, on one rank or on as many as torchrun, mpirun or srun
// starts. `train --help` lists its options, and docs/guide/trainer.md is its manual.
#ifndef EXAMPLES_TRAINER_TRAIN_H
#define EXAMPLES_TRAINER_TRAIN_H

#include "examples/trainer/job.h"

// Takes main's arguments. It exits on any failure.
void train(const Model *model, int argc, char **argv);

#endif
