// The local tier's index: one row for each coarse key, which lists its bundles. One row, because a
// hit reads rows singly, without LMDB (tree.h).
#ifndef CACHE_LOCAL_INDEX_H
#define CACHE_LOCAL_INDEX_H

#include "cache/database.h"
#include "cache/index.h"
#include "cache/listing.h"

// The most recently used comes first. With no row or no database, the index is empty.
Status local_index_read(const Database *database, Pool *pool, Digest coarse, Index *index);

// Does nothing for an entry that has no read list, or that is listed already.
Status local_index_add(MDB_txn *txn, Pool *pool, const Entry *entry);
// Replaces the whole index with that of these entries.
Status local_index_rebuild(MDB_txn *txn, Pool *pool, const Listing *listing);

#endif
