// Reads a manifest's `gradients`, and checks how its graphs sync them.
#ifndef AOT_MANIFEST_GRADIENTS_H
#define AOT_MANIFEST_GRADIENTS_H

#include "aot/manifest/manifest.h"

// The names that only a hook's steps know.
#define BUCKET_NAME "bucket"
#define WIRE_NAME "wire"
#define BUCKET_LENGTH_NAME "bucket_length"

// Each list ends with NULL.
extern const char *const hook_names[];
extern const char *const closing_names[];

// A copy of the fields, followed by the bucket's length.
Status gradients_hook_fields(Pool *pool, const Field *fields, size_t count, Field **extended);

// Adds the graph that `name` asks for: the steps of `graph` before `first_sync`. Those from there
// on are syncs. `graphs` is the manifest's mapping.
Status gradients_add_no_sync(Pool *pool, const Item *graphs, const Item *name,
                             const GraphSpec *graph, size_t first_sync, Manifest *manifest);
Status gradients_check_syncs(Pool *pool, const Manifest *manifest);

#endif
