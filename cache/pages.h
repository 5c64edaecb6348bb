// LMDB trusts its file: on a damaged page it crashes. This walks every page that LMDB could reach,
// with every bound checked, so that a bad file is refused before LMDB opens it. It says nothing of
// the values, which have checksums of their own.
#ifndef CACHE_PAGES_H
#define CACHE_PAGES_H

#include "base/pool.h"

// Damage is STATUS_CORRUPT.
Status pages_check(Bytes file);

#endif
