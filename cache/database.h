// The live LMDB database of the local tier, one transaction at a time.
//
// LMDB's own lock table allows one opening per process, breaks across fork, fills up with killed
// readers, confuses containers that share a PID and needs a writable directory. So the database is
// opened with MDB_NOLOCK for each transaction, inside a flock on its directory: shared to read,
// exclusive to write. Nothing stays open between calls, and the kernel frees a dead holder's lock.
#ifndef CACHE_DATABASE_H
#define CACHE_DATABASE_H

#include "base/events.h"
#include "cache/schema.h"

typedef struct {
    const char *directory;
    const char *path; // of the data file
    const Events *events;
    double deadline;
} Database;

// May be run again, after a passing fault or when the map has to grow.
typedef Status Transaction(MDB_txn *txn, void *context);

// A damaged file is set aside first, with an event, and another program's is refused. With no
// database, reading is STATUS_MISS.
Status database_read(const Database *database, Transaction *transaction, void *context);
Status database_write(const Database *database, Transaction *transaction, void *context);
// Reads single rows with no map, so damage that left the file's times alone can't kill either.
typedef Status Look(TreeReader *tree, void *context);
Status database_look(const Database *database, Look *look, void *context);
// Gives the space of deleted rows back to the filesystem.
Status database_compact(const Database *database);
// Checks every page now, and sets nothing aside.
Status database_verify(const Database *database);

uint64_t database_size(const Database *database);

#endif
