// A manifest's collective steps: reading one, and making its node.
#ifndef AOT_MANIFEST_COLLECTIVES_H
#define AOT_MANIFEST_COLLECTIVES_H

#include "aot/manifest/manifest.h"
#include "aot/passes/report.h"

// The mapping's `communicator`, or the world.
Status communicator_read(const Manifest *manifest, const Item *mapping, const char **name);
// Adds the step, which is a mapping with a collective's name among its keys.
Status collective_read(Pool *pool, const Manifest *manifest, const Item *item, GraphSpec *graph);

// `from` and `to` are whole tensors of the plan, or else the region of `bucket`.
Status collective_lower(Pool *pool, const Manifest *manifest, const Field *fields, const Step *step,
                        const Plan *plan, Address from, Address to, const PlacedBucket *bucket,
                        Node *node);

#endif
