// Makes the node of a collective step, or of a bucket's all-reduce.
#ifndef AOT_MANIFEST_LOWER_COLLECTIVES_H
#define AOT_MANIFEST_LOWER_COLLECTIVES_H

#include "aot/manifest/lower/lowering.h"

Status collective_lower(const Lowering *lowering, const Step *step, Node *node);

#endif
