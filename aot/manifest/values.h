// A manifest's dims, config and targets: changing them, and listing their combinations.
#ifndef AOT_MANIFEST_VALUES_H
#define AOT_MANIFEST_VALUES_H

#include "aot/manifest/manifest.h"

enum { COMBINATIONS_MAX = 100000, VALUES_MAX = 1024 };

// Reads a scalar that is yes, no, on or off, as older YAML does. Otherwise `value` is left alone.
bool is_old_boolean(const Item *item, Value *value);

// Fails if `count` values leave no room for another.
Status values_check_room(Place place, size_t count);
// A copy of the fields, with room for `more`.
Status fields_extend(Pool *pool, const Field *fields, size_t count, size_t more, Field **copy);

// Both replace what the manifest gave with a list that is separated by commas.
Status manifest_set(Pool *pool, Manifest *manifest, const char *name, const char *list);
Status manifest_set_targets(Pool *pool, Manifest *manifest, const char *list);

// One for each target and combination of values; the revision is left for the caller. The fields
// of each are in the manifest's order.
Status manifest_combinations(Pool *pool, const Manifest *manifest, Identity **identities,
                             size_t *count);

#endif
