// Where a captured step wants its collectives. A mark is a memset of one word that only marks use,
// and its value is the mark's number, so it can be found again in the graph.
#pragma once

#include "base/thread.h"
#include "bundle/collective.h"
#include "megaaot_aot.h"
#include "runtime/device.h"

typedef enum {
    MARK_IN_STREAM, // a collective, which the stream's later work follows
    MARK_BESIDE,    // one that only a join waits for
    MARK_JOIN,
} MarkKind;

typedef struct {
    MarkKind kind;
    Collective collective; // with live addresses
    const char *contents;
} Mark;

// A zeroed one can be freed. Marks come from any thread, so they have their own pool.
typedef struct {
    const Device *device;
    CUdeviceptr word;
    pthread_mutex_t mutex;
    Pool pool;
    Mark *items;
    size_t count;
    bool is_wanted; // a collective has been marked, whether or not in a capture
} Marks;

// Not during a capture.
Status marks_open(const Device *device, Marks *marks);
void marks_free(Marks *marks);

Status marks_capturing(const Marks *marks, CUstream stream, bool *is_capturing);
// The stream must be capturing. The marks take over `pool`, which holds what the mark points at.
Status marks_add(Marks *marks, Pool *pool, Mark mark, CUstream stream);

// Turns the marks of the plan's last graph into collectives and joins, and notes what each holds.
Status marks_splice(const Marks *marks, Pool *pool, Plan *plan);
