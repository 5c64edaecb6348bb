// Lookups that run ahead of their load, each on a thread of its own. A load never takes one's word
// for what the cache holds. It only skips unpacking and validating bytes that it finds unchanged.
#ifndef LOADER_PREFETCH_H
#define LOADER_PREFETCH_H

#include "loader/lookup.h"

// Returns whether a prefetch in the list gave what cache_find would. Each serves once. Whatever
// trouble it met is sent to the cache's events. Several threads can call this at once.
bool prefetch_claim(Prefetch *list, Cache *cache, Pool *pool, const Query *query, Found *found);
// Waits for those that are running.
void prefetch_free_all(Prefetch *list);

#endif
