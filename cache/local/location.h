// Chooses the local tier's directory. It is never on a network filesystem: there a live LMDB
// database loses writes, and kills the readers that have it mapped.
#ifndef CACHE_LOCAL_LOCATION_H
#define CACHE_LOCAL_LOCATION_H

#include "base/events.h"

// A directory that the user named there is refused. If the default is there, a private one on local
// disk is used instead, and `moved` says so; otherwise it is NULL. That one also takes the place of
// a default which this user can't write, as in a container; if that holds a database, it is put in
// `image`. With `make`, a default directory is
// made, or closed to other users.
Status location_choose(Pool *pool, const Settings *settings, double deadline, bool make,
                       const char **directory, const char **moved, const char **image);

#endif
