// Lists the bundles that a manifest stands for: one for each target and combination of its values.
#ifndef AOT_MANIFEST_UNROLL_COMBINATIONS_H
#define AOT_MANIFEST_UNROLL_COMBINATIONS_H

#include "aot/manifest/model/manifest.h"

enum { COMBINATIONS_MAX = 100000 };

// The revisions are left for the caller. The fields of each are in the manifest's order.
Status manifest_combinations(Pool *pool, const Manifest *manifest, Identity **identities,
                             size_t *count);

#endif
