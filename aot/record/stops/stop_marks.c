#include "aot/record/stops/stop_marks.h"

#include "aot/record/capture/places.h"
#include "bundle/stops.h"

typedef struct StopMark {
    Stop stop;
    Place place;
    bool is_placed;
} StopMark;

static Status add(StopMarks *stops, Marks *marks, StopMark mark, CUstream stream) {
    Stop *stop = &mark.stop;
    NEED(stop->what = pool_string(&marks->pool, stop->what));
    NEED(stop->output = pool_string(&marks->pool, stop->output));
    if (stop->expected.size)
        NEED(stop->expected.data =
                 pool_copy(&marks->pool, stop->expected.data, stop->expected.size));
    TRY(place_note(&marks->pool, &marks->device->driver, stream, &mark.place));
    APPEND(&marks->pool, stops->items, stops->count, mark);
    return STATUS_OK;
}

Status stop_marks_add(StopMarks *stops, Marks *marks, Stop stop, CUstream stream) {
    bool pushed;
    HOLD_MUTEX(&marks->mutex);
    Status status = device_enter(marks->device, &pushed);
    if (!status) status = add(stops, marks, (StopMark){.stop = stop}, stream);
    device_leave(marks->device, pushed);
    return status;
}

Status stop_marks_place(StopMarks *stops, Marks *marks, CUgraph live, Graph *graph) {
    HOLD_MUTEX(&marks->mutex);
    if (stops->count == 0) return STATUS_OK;
    LOCAL_POOL(brief);
    DigestMap index_of = {.pool = &brief};
    TRY(places_number_nodes(&marks->device->driver, live, &index_of));
    for (StopMark *mark = stops->items; mark < stops->items + stops->count; mark++) {
        // A later graph may get the handle of one that has been given and destroyed.
        if (mark->place.live != live || mark->is_placed) continue;
        mark->is_placed = true;
        TRY(place_position(&index_of, &mark->place, &mark->stop.position));
        APPEND(&marks->pool, graph->stops, graph->stop_count, mark->stop);
    }
    return stops_check_order(graph);
}

Status stop_marks_check(const StopMarks *stops, const Plan *plan) {
    for (size_t i = 0; i < stops->count; i++) {
        const Stop *stop = &stops->items[i].stop;
        // Verification passes every stop, so it wouldn't notice that one is missing.
        if (!stops->items[i].is_placed)
            return FAILURE(STATUS_INVALID,
                           "the %s '%s' was marked in a graph that was never given; pass "
                           "megaaot_record_graph the captured graph itself, and not a copy",
                           stop_kind_names[stop->kind], stop->what);
        if (stop->kind == STOP_ASSUMPTION) TRY(assumption_check(plan, stop));
    }
    return STATUS_OK;
}
