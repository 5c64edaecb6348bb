// The last stages of making a bundle, which are the same for a manifest and a recording.
#ifndef AOT_STAGE_H
#define AOT_STAGE_H

#include "loader/lookup.h"

// Sends one of the build events, with the source and, unless it is NULL, the plan attached if
// asked.
Status stage_announce(Pool *pool, const Events *events, const char *name, const char *source,
                      size_t node_count, const Plan *plan);

// Puts a new bundle in the local tier. Failing to is only a fault if there is a shared one to go
// to.
Status stage_store(Cache *cache, Hit *hit);

// Reads the lock file that is about to be replaced; `old` is NULL if there is none to go by. Fails
// if the path can't be written, or holds some other file.
Status stage_old_lock(Pool *pool, const char *path, const Lock **old);

#endif
