// Whether a data.mdb is megaaot's. That is LMDB's name for every database, so one that is found in
// the cache's directory may be somebody's data set.
#ifndef CACHE_OWNERSHIP_H
#define CACHE_OWNERSHIP_H

#include <stdbool.h>

#include "base/pool.h"

// The file that megaaot makes in a directory before it first writes there.
#define GATE "gate"

// Checks every page. Damage to megaaot's own file is STATUS_CORRUPT, and any other file is
// STATUS_ENVIRONMENT. `directory` is a descriptor.
Status ownership_check(int directory, const char *path, Bytes file);

#endif
