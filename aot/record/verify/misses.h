// Shows that a launch could stop at any of its assumptions, and leave no trace.
//
// The calls of a trial are made once more, with no noise at their cuts. At an assumption, the state
// is read as a miss would leave it: with the undo copies in the place of what they stand for. That,
// and the inputs, must have the digests that they had before the call.
#pragma once

#include "aot/record/verify/calls.h"

// Does nothing for a plan with no assumption. The trial must be open.
Status misses_check(Program *program, Trial *trial);
