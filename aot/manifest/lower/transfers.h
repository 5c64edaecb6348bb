// Makes the nodes of `zero` and `copy` steps.
#ifndef AOT_MANIFEST_LOWER_TRANSFERS_H
#define AOT_MANIFEST_LOWER_TRANSFERS_H

#include "aot/manifest/lower/lowering.h"

Status zero_lower(const Lowering *lowering, const Step *step, Node *node);
Status copy_lower(const Lowering *lowering, const Step *step, Node *node);

#endif
