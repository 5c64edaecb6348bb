// Reads a manifest's `gradients`.
#ifndef AOT_MANIFEST_GRADIENTS_H
#define AOT_MANIFEST_GRADIENTS_H

#include "aot/manifest/manifest.h"

// A value that only a hook's steps know.
#define BUCKET_LENGTH_NAME "bucket_length"

// Each list ends with NULL.
extern const char *const hook_names[];
extern const char *const closing_names[];

// A copy of the fields, followed by the bucket's length.
Status gradients_hook_fields(Pool *pool, const Field *fields, size_t count, Field **extended);

// Once the steps have been read.
Status gradients_check_synced(const Manifest *manifest);

#endif
