// The stops that have been marked in captures, until their graphs are given.
#pragma once

#include "aot/record/collectives/marks.h"

// A zeroed one has none. The marks' mutex guards it, and their pool holds its memory.
typedef struct {
    struct StopMark *items;
    size_t count;
} StopMarks;

// Copies the stop, and notes its place. The stream must be capturing.
Status stop_marks_add(StopMarks *stops, Marks *marks, Stop stop, CUstream stream);

// Gives `graph`, whose collectives are in, the stops that were marked in the capture of `live`.
Status stop_marks_place(StopMarks *stops, Marks *marks, CUgraph live, Graph *graph);

// Refuses a stop whose graph was never given, and an assumption that doesn't fit its output. The
// plan's tensors must be in order.
Status stop_marks_check(const StopMarks *stops, const Plan *plan);
