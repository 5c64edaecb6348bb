#include "aot/passes/timeline.h"

#include <string.h>

#include "bundle/collective.h"

static int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

// Brings the positions, the lifetimes, `work` and `held` up to date for a run of the list whose
// entries have been permuted, and returns its peak.
static uint64_t sweep(Timeline *timeline, size_t first, size_t end) {
    uint32_t *first_use = timeline->first_use, *last_use = timeline->last_use;
    for (size_t p = first; p < end; p++) {
        Slot *slot = &timeline->slots[timeline->order[p]];
        slot->position = (uint32_t)p;
        for (const uint32_t *use = slot->uses; use < slot->uses + slot->use_count; use++) {
            if (first_use[*use] >= first) first_use[*use] = UINT32_MAX;
            if (last_use[*use] < end) last_use[*use] = (uint32_t)p;
        }
    }
    uint64_t peak = 0;
    for (size_t p = first; p < end; p++) {
        const Slot *slot = &timeline->slots[timeline->order[p]];
        uint64_t live = timeline->held[p], freed = 0;
        for (const uint32_t *use = slot->uses; use < slot->uses + slot->use_count; use++) {
            if (first_use[*use] == UINT32_MAX) {
                first_use[*use] = (uint32_t)p;
                live += timeline->workload.bytes[*use];
            }
            if (last_use[*use] == p) freed += timeline->workload.bytes[*use];
        }
        if (live > peak) peak = live;
        timeline->held[p + 1] = live - freed;
        timeline->work[p + 1] = timeline->work[p] + (slot->kind == SLOT_COMPUTE ? slot->time : 0);
    }
    return timeline->workload.fixed_bytes + peak;
}

// `awaited` is the end of a wait's collective.
static Lanes run_slot(Lanes lanes, const Slot *slot, int64_t awaited) {
    if (slot->kind == SLOT_COMPUTE) lanes.compute += slot->time;
    if (slot->kind == SLOT_LAUNCH)
        lanes.collectives = later(lanes.compute, lanes.collectives) + slot->time;
    if (slot->kind == SLOT_WAIT) lanes.compute = later(lanes.compute, awaited);
    return lanes;
}

static Lanes lanes_before(Timeline *timeline, size_t position) {
    for (; timeline->known < position; timeline->known++) {
        Slot *slot = &timeline->slots[timeline->order[timeline->known]];
        Lanes *lanes = &timeline->lanes[timeline->known];
        lanes[1] = run_slot(lanes[0], slot, timeline->slots[slot->partner].end);
        slot->end = lanes[1].collectives;
    }
    return timeline->lanes[position];
}

// Simulates the new order beside the old. Once nothing in the new one is later, nothing after can
// be.
static bool ends_no_later(Timeline *timeline, size_t first, size_t end) {
    Lanes lanes = timeline->lanes[first];
    int64_t late_until = 0;
    size_t last_late_wait = 0;
    for (size_t p = first; p < timeline->count && p < end + MOVE_DISTANCE_MAX; p++) {
        Slot *slot = &timeline->slots[timeline->order[p]];
        const Slot *partner = &timeline->slots[slot->partner];
        const Lanes old = lanes_before(timeline, p + 1);
        lanes =
            run_slot(lanes, slot, partner->position < first ? partner->end : partner->trial_end);
        slot->trial_end = lanes.collectives;
        if (slot->kind == SLOT_LAUNCH && slot->trial_end > slot->end) {
            late_until = slot->trial_end;
            if (partner->position > last_late_wait) last_late_wait = partner->position;
        }
        if (p + 1 >= end && lanes.compute <= old.compute &&
            lanes.collectives <= later(old.collectives, old.compute) &&
            (late_until <= old.compute || last_late_wait <= p))
            return true;
    }
    return false;
}

static uint64_t permute(Timeline *timeline, Move move) {
    memcpy(timeline->order + move.first, move.order, move.count * sizeof *move.order);
    return sweep(timeline, move.first, move.first + move.count);
}

MoveVerdict timeline_judge(Timeline *timeline, Move move, uint64_t memory_limit) {
    const size_t end = move.first + move.count;
    MoveVerdict verdict = MOVE_TAKES_MEMORY;
    lanes_before(timeline, end);
    memcpy(timeline->saved, timeline->order + move.first, move.count * sizeof *move.order);
    if (permute(timeline, move) <= memory_limit)
        verdict = ends_no_later(timeline, move.first, end) ? MOVE_IS_SAFE : MOVE_MAY_DELAY;
    permute(timeline, (Move){move.first, move.count, timeline->saved});
    return verdict;
}

void timeline_apply(Timeline *timeline, Move move) {
    permute(timeline, move);
    if (timeline->known > move.first) timeline->known = move.first;
}

int64_t timeline_span(const Timeline *timeline, uint32_t launch) {
    const Slot *slot = &timeline->slots[launch];
    return timeline->work[timeline->slots[slot->partner].position] - timeline->work[slot->position];
}

int64_t timeline_cover(Timeline *timeline, uint32_t launch) {
    const Slot *slot = &timeline->slots[launch];
    const Lanes at_wait = lanes_before(timeline, timeline->slots[slot->partner].position);
    const int64_t span = timeline_span(timeline, launch),
                  running = later(at_wait.compute - (slot->end - slot->time), 0);
    return running < span ? running : span;
}

// A hash of the figures that moves keep up to date, for checking them against a recount.
static uint64_t fingerprint(const Timeline *timeline) {
    uint64_t sum = 0;
    for (size_t p = 0; p <= timeline->count; p++)
        sum = (sum * 31 + timeline->held[p]) * 31 + (uint64_t)timeline->work[p];
    return sum;
}

Totals timeline_recount(Timeline *timeline) {
    const uint64_t kept = fingerprint(timeline);
    const size_t resources = timeline->workload.accesses->resource_count;
    memset(timeline->first_use, 0, resources * sizeof *timeline->first_use);
    memset(timeline->last_use, 0, resources * sizeof *timeline->last_use);
    const uint64_t peak = sweep(timeline, 0, timeline->count);
    timeline->known = 0;
    const int64_t end = lanes_before(timeline, timeline->count).compute;
    return (Totals){end - timeline->work[timeline->count], peak, kept == fingerprint(timeline)};
}

static Status note_uses(Pool *pool, Timeline *timeline) {
    const Accesses *accesses = timeline->workload.accesses;
    uint32_t *last_user; // plus one
    NEW(pool, last_user, accesses->resource_count);
    for (size_t i = 0; i < accesses->count; i++) {
        const Access access = accesses->items[i];
        Slot *slot = &timeline->slots[access.node];
        if (!timeline->workload.bytes[access.resource] ||
            last_user[access.resource] == access.node + 1)
            continue;
        last_user[access.resource] = access.node + 1;
        APPEND(pool, slot->uses, slot->use_count, access.resource);
    }
    return STATUS_OK;
}

// A collective holds its memory until its wait.
static Status add_wait(Pool *pool, Timeline *timeline, uint32_t launch, uint32_t wait) {
    Slot *slots = timeline->slots;
    slots[launch].kind = SLOT_LAUNCH;
    slots[launch].partner = wait;
    slots[wait] = (Slot){.kind = SLOT_WAIT,
                         .partner = launch,
                         .uses = slots[launch].uses,
                         .use_count = slots[launch].use_count};
    APPEND(pool, slots[wait].needs, slots[wait].need_count, launch);
    return STATUS_OK;
}

// Collectives end in order, so waiting for one is waiting for all before it.
static Status list_slots(Pool *pool, Timeline *timeline) {
    const Graph *graph = timeline->workload.graph;
    uint32_t next_wait = (uint32_t)graph->node_count, unlisted_wait = next_wait;
    size_t listed = 0, e = 0;
    for (uint32_t node = 0; node < graph->node_count; node++) {
        Slot *slot = &timeline->slots[node];
        slot->time = timeline->workload.times[node];
        if (node_is_collective(&graph->nodes[node]))
            TRY(add_wait(pool, timeline, node, next_wait++));
        for (; e < graph->edge_count && graph->edges[e].to == node; e++) {
            uint32_t need = graph->edges[e].from;
            if (slot->kind == SLOT_COMPUTE && timeline->slots[need].kind == SLOT_LAUNCH)
                need = timeline->slots[need].partner;
            while (unlisted_wait <= need) timeline->order[listed++] = unlisted_wait++;
            APPEND(pool, slot->needs, slot->need_count, need);
        }
        timeline->order[listed++] = node;
    }
    while (unlisted_wait < next_wait) timeline->order[listed++] = unlisted_wait++;
    return STATUS_OK;
}

Status timeline_make(Pool *pool, Workload workload, Timeline *timeline) {
    size_t count = workload.graph->node_count;
    for (size_t i = 0; i < workload.graph->node_count; i++)
        count += node_is_collective(&workload.graph->nodes[i]);
    *timeline = (Timeline){.workload = workload, .count = count};
    NEW(pool, timeline->slots, count);
    NEW(pool, timeline->order, count);
    NEW(pool, timeline->saved, count);
    NEW(pool, timeline->work, count + 1);
    NEW(pool, timeline->held, count + 1);
    NEW(pool, timeline->lanes, count + 1);
    NEW(pool, timeline->first_use, workload.accesses->resource_count);
    NEW(pool, timeline->last_use, workload.accesses->resource_count);
    TRY(note_uses(pool, timeline));
    TRY(list_slots(pool, timeline));
    sweep(timeline, 0, count);
    return STATUS_OK;
}
