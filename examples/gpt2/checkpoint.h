// A checkpoint holds a bundle's parameters and state, which include the step and the seed. After a
// line for the model, each tensor is a line with its name, type and shape, and then its bytes.
#ifndef EXAMPLES_GPT2_CHECKPOINT_H
#define EXAMPLES_GPT2_CHECKPOINT_H

#include <megaaot.h>

// So that a wrong path shows before the training, not after it.
void checkpoint_check_writable(const char *path);
// Replaces the file at once, so a crash leaves the last one whole.
void checkpoint_save(const megaaot_bundle *bundle, const char *path);
void checkpoint_restore(megaaot_bundle *bundle, const char *path);

#endif
