// Filesystem work that may never return. A call on a dead mount can't be interrupted, so it runs on
// a thread of its own, which the caller abandons at the deadline.
#ifndef CACHE_ERRAND_H
#define CACHE_ERRAND_H

#include "cache/retry.h"

// The work gets its own copy of all this, and must touch nothing else of the caller's.
typedef struct {
    const char *root; // of the tier
    const char *path;
    Bytes input;
    bool flag; // the work's to define, both ways
    Pool pool; // joins the caller's when the work is done
    Bytes output;
} Errand;

typedef Status ErrandWork(Errand *errand);

// Running out of time is STATUS_ENVIRONMENT with errno ETIMEDOUT.
Status errand_run(Pool *pool, double deadline, ErrandWork *work, Errand *errand);
// The same, again after each passing fault.
Status errand_retry(Pool *pool, Retry retry, ErrandWork *work, Errand *errand);

#endif
