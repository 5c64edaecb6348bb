// Explains a miss: of the bundles that exist, which is most like the wanted one, and how it
// differs.
#ifndef BUNDLE_NEAREST_H
#define BUNDLE_NEAREST_H

#include "bundle/key.h"

// Start one with `{.wanted = identity}`.
typedef struct {
    const Identity *wanted;
    // If set, any target that runs on this device is as good as the wanted one.
    uint32_t device_sm;
    // The wanted identity is a coarse key. Then values that both have come first, and the sentence
    // only counts most of the others.
    bool is_coarse;
    bool found;
    Identity best;
    double distance;
} Nearest;

// `candidate` must outlive the search.
void nearest_offer(Nearest *nearest, const Identity *candidate);

// `names` lists what differs and ends with NULL. `sentence` says how, and is "" if nothing does.
Status nearest_explain(Pool *pool, const Nearest *nearest, const char ***names,
                       const char **sentence);

#endif
