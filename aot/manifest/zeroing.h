// Refuses a gradient that is never zeroed, and so grows from step to step, and one that is zeroed
// before the update has read it.
#ifndef AOT_MANIFEST_ZEROING_H
#define AOT_MANIFEST_ZEROING_H

#include "aot/manifest/lowering.h"

// The launches' arguments have their declarations.
Status zeroing_check(const Lowering *lowering);

#endif
