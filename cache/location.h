// Where the local tier lives. Never on a network filesystem: there a live LMDB database loses
// writes, and kills the readers that have it mapped.
#ifndef CACHE_LOCATION_H
#define CACHE_LOCATION_H

#include "base/events.h"

// A directory that the user named there is refused. If the default is there, a private one on local
// disk is used instead, and `moved` says so; otherwise it is NULL.
Status location_choose(Pool *pool, const Settings *settings, double deadline,
                       const char **directory, const char **moved);

#endif
