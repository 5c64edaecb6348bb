// Places a manifest plan's tensors in regions.
#ifndef AOT_PASSES_LAYOUT_H
#define AOT_PASSES_LAYOUT_H

#include "bundle/plan.h"

// Each tensor gets a movable region of its own, so that binding it saves its memory.
Status layout_tensors(Pool *pool, Plan *plan);

#endif
