// LMDB trusts its file: on a damaged page it crashes. This walks every page that LMDB could reach,
// with every bound checked, so that a bad file is refused before LMDB opens it. It says nothing of
// the values, which have checksums of their own.
#ifndef CACHE_PAGES_H
#define CACHE_PAGES_H

#include <stdbool.h>

#include "base/pool.h"

// Damage is STATUS_CORRUPT.
Status pages_check(Bytes file);

// Is shown each row of the unnamed database, up to any damage. Returning false counts as damage.
typedef bool RowWitness(Bytes key, bool is_database, void *context);
Status pages_survey(Bytes file, RowWitness *witness, void *context);

#endif
