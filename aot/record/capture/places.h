// Places in a graph that is being captured. A place adds no node: it is a count of the nodes that
// were captured before it, on any stream.
#pragma once

#include "base/digest_map.h"
#include "runtime/driver.h"

typedef struct {
    CUgraph live;
    CUgraphNode *nodes; // that it had at the time
    size_t node_count;
} Place;

// The stream must be capturing, and its context current.
Status place_note(Pool *pool, const Driver *driver, CUstream stream, Place *place);

// Numbers the nodes of a graph whose capture has ended, as its plan does.
Status places_number_nodes(const Driver *driver, CUgraph live, DigestMap *index_of);
// How many of those come before the place.
Status place_position(const DigestMap *index_of, const Place *place, uint32_t *position);
