// A manifest's collective steps: reading one, and making its node.
#ifndef AOT_MANIFEST_COLLECTIVES_H
#define AOT_MANIFEST_COLLECTIVES_H

#include "aot/manifest/scope.h"
#include "aot/passes/report.h"

// The mapping's `communicator`, or the world.
Status communicator_read(const Manifest *manifest, const Item *mapping, const char **name);
// Adds the step, which is a mapping with a collective's name among its keys.
Status collective_read(const Scope *scope, const Item *item, GraphSpec *graph);
// Of a step that has been unrolled.
Status collective_check_sides(const Tensor *tensors, const Step *step);

// `from` and `to` are the step's tensors, or else the region or the wire of `bucket`.
Status collective_lower(Pool *pool, const Manifest *manifest, const Field *fields, const Step *step,
                        const Plan *plan, Address from, Address to, const PlacedBucket *bucket,
                        Node *node);

#endif
