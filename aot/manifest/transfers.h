// The nodes of `zero` and `copy` steps.
#ifndef AOT_MANIFEST_TRANSFERS_H
#define AOT_MANIFEST_TRANSFERS_H

#include "aot/manifest/lowering.h"

Status zero_lower(const Lowering *lowering, const Step *step, Node *node);
Status copy_lower(const Lowering *lowering, const Step *step, Node *node);

#endif
