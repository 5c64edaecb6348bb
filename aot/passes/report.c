#include "aot/passes/report.h"

static void write_bucket(Json *json, const Plan *plan, const PlacedBucket *bucket) {
    json_begin_object(json, NULL);
    json_count(json, "number", bucket->region);
    json_string(json, "type", type_names[bucket->type]);
    json_count(json, "bytes", plan->regions[bucket->region].size);
    json_begin_array(json, "tensors");
    for (size_t i = 0; i < bucket->tensor_count; i++)
        json_string(json, NULL, plan->tensors[bucket->tensors[i]].name);
    json_end_array(json);
    json_end_object(json);
}

static void write_gradients(Json *json, const Plan *plan, const PlacedGradients *group) {
    json_begin_object(json, NULL);
    json_string(json, "name", group->name);
    json_string(json, "hook", group->hook);
    json_begin_array(json, "buckets");
    for (size_t i = 0; i < group->bucket_count; i++) write_bucket(json, plan, &group->buckets[i]);
    json_end_array(json);
    json_begin_array(json, "unused");
    for (size_t i = 0; i < group->unused_count; i++)
        json_string(json, NULL, plan->tensors[group->unused[i]].name);
    json_end_array(json);
    json_end_object(json);
}

static Value microseconds(int64_t nanoseconds) { return value_float((double)nanoseconds / 1000); }

static void write_change(Json *json, const char *name, Value before, Value after) {
    json_begin_object(json, name);
    json_value(json, "before", before);
    json_value(json, "after", after);
    json_end_object(json);
}

static void write_outcome(Json *json, const char *name, MoveOutcome outcome) {
    json_begin_object(json, name);
    json_count(json, "passed", outcome.passed);
    json_string(json, "stop", stop_names[outcome.stop]);
    json_end_object(json);
}

static void write_collective(Json *json, const GraphSchedule *schedule, uint32_t node) {
    const CollectiveMoves *moves = &schedule->overlap.moves[node];
    json_begin_object(json, NULL);
    json_count(json, "node", schedule->numbers[node]);
    json_count(json, "ranks", schedule->costs.ranks[node]);
    json_string(json, "source", schedule->costs.is_from_profile[node] ? "profile" : "model");
    json_value(json, "us", microseconds(schedule->costs.times[node]));
    write_change(json, "cover_us", microseconds(moves->cover_before),
                 microseconds(moves->cover_after));
    write_outcome(json, "launch", moves->launch);
    write_outcome(json, "wait", moves->wait);
    json_end_object(json);
}

static void write_graph(Json *json, const GraphSchedule *schedule) {
    const Timeline *timeline = &schedule->timeline;
    const Totals before = schedule->overlap.before, after = schedule->overlap.after;
    if (timeline->count == timeline->workload.graph->node_count) return;
    json_begin_object(json, NULL);
    json_string(json, "name", timeline->workload.graph->name);
    json_value(json, "compute_us", microseconds(timeline->work[timeline->count]));
    write_change(json, "exposed_us", microseconds(before.exposed), microseconds(after.exposed));
    write_change(json, "peak_bytes", value_int((int64_t)before.peak_bytes),
                 value_int((int64_t)after.peak_bytes));
    json_begin_array(json, "collectives");
    for (size_t p = 0; p < timeline->count; p++)
        if (timeline->slots[timeline->order[p]].kind == SLOT_LAUNCH)
            write_collective(json, schedule, timeline->order[p]);
    json_end_array(json);
    json_end_object(json);
}

Status report_add(Pool *pool, const PlacedGradients *groups, size_t group_count,
                  const Schedule *schedule, Plan *plan) {
    Json json = {.text = {.pool = pool}, .expand = 4};
    json_begin_object(&json, NULL);
    json_begin_array(&json, "gradients");
    for (size_t i = 0; i < group_count; i++) write_gradients(&json, plan, &groups[i]);
    json_end_array(&json);
    write_change(&json, "memory_bytes", value_int((int64_t)schedule->memory_before),
                 value_int((int64_t)plan_memory(plan)));
    json_begin_array(&json, "graphs");
    for (size_t g = 0; schedule->was_enabled && g < plan->graph_count; g++)
        write_graph(&json, &schedule->graphs[g]);
    json_end_array(&json);
    json_end_object(&json);
    Note note = {.name = SCHEDULE_NOTE};
    TRY(text_to_string(&json.text, &note.text));
    APPEND(pool, plan->notes, plan->note_count, note);
    return STATUS_OK;
}
