// Refuses a gradient that is never zeroed, and so grows from step to step, and one that is zeroed
// before the update has read it. A trainer may launch the graphs in any order, so only what is
// wrong in every order is refused.
#ifndef AOT_MANIFEST_LOWER_ZEROING_H
#define AOT_MANIFEST_LOWER_ZEROING_H

#include "aot/manifest/lower/lowering.h"

// The launches' arguments have their declarations.
Status zeroing_check(const Lowering *lowering);

#endif
