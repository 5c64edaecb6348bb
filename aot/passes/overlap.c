#include "aot/passes/overlap.h"

#include <string.h>

const char *const stop_names[STOP_COUNT] = {"covered", "collective", "dependency", "end",
                                            "memory",  "delay",      "distance",   "limit"};

typedef struct {
    const OverlapOptions *options;
    Timeline *timeline;
    uint64_t memory_limit;
    Totals checked; // at the last recheck
    // An entry goes along with the one that is walking if its mark is `walk`.
    uint32_t *marks, walk;
    uint32_t order[MOVE_DISTANCE_MAX + 1];
} Scheduler;

typedef struct {
    size_t start, distance;
    bool is_earlier;
    MoveStop stop;
} Walk;

static bool is_covered(const Scheduler *scheduler, const Slot *launch, int64_t cover) {
    return (double)cover >= (1 + scheduler->options->extra_cover) * (double)launch->time;
}

static bool is_carried(const Scheduler *scheduler, uint32_t entry) {
    return scheduler->marks[entry] == scheduler->walk;
}

static void carry_with_needs(Scheduler *scheduler, uint32_t entry) {
    const Slot *slot = &scheduler->timeline->slots[entry];
    scheduler->marks[entry] = scheduler->walk;
    for (size_t i = 0; i < slot->need_count; i++)
        scheduler->marks[slot->needs[i]] = scheduler->walk;
}

static bool needs_carried(const Scheduler *scheduler, const Slot *slot) {
    for (size_t i = 0; i < slot->need_count; i++)
        if (is_carried(scheduler, slot->needs[i])) return true;
    return false;
}

// Whether the walk is over before it looks at another of the `room` entries that were in its way.
static bool has_stopped(Walk *walk, bool covered, size_t room, bool carried_last) {
    if (covered)
        walk->stop = STOP_COVERED;
    else if (walk->distance == room)
        walk->stop = carried_last ? STOP_DEPENDENCY : STOP_END;
    else if (walk->distance == MOVE_DISTANCE_MAX)
        walk->stop = STOP_DISTANCE;
    else
        return false;
    return true;
}

static Walk walk_earlier(Scheduler *scheduler, uint32_t launch) {
    const Timeline *timeline = scheduler->timeline;
    const OverlapOptions *options = scheduler->options;
    const Slot *slots = timeline->slots;
    Walk walk = {.start = slots[launch].position, .is_earlier = true, .stop = STOP_COLLECTIVE};
    int64_t cover = timeline_span(timeline, launch);
    uint32_t awaited = 0; // the position of the last launch whose wait is carried
    carry_with_needs(scheduler, launch);
    for (bool carries = false;
         !has_stopped(&walk, is_covered(scheduler, &slots[launch], cover), walk.start, carries);
         walk.distance++) {
        const uint32_t entry = timeline->order[walk.start - walk.distance - 1];
        const Slot *slot = &slots[entry];
        carries = is_carried(scheduler, entry);
        if (slot->kind == SLOT_LAUNCH) {
            carries |= !options->reorder_collectives;
            if (carries && !options->group_collectives) break;
        } else if (slot->kind == SLOT_WAIT) {
            // Collectives end in order, so their waits stay in order.
            carries |= slots[slot->partner].position < awaited;
            if (carries && slots[slot->partner].position > awaited)
                awaited = slots[slot->partner].position;
        } else if (!carries) {
            cover += slot->time;
        }
        if (carries) carry_with_needs(scheduler, entry);
    }
    return walk;
}

static Walk walk_later(Scheduler *scheduler, uint32_t launch) {
    Timeline *timeline = scheduler->timeline;
    const OverlapOptions *options = scheduler->options;
    const Slot *slots = timeline->slots, *own = &slots[launch];
    Walk walk = {.start = slots[own->partner].position, .stop = STOP_COLLECTIVE};
    const size_t room = timeline->count - walk.start - 1;
    int64_t cover = timeline_cover(timeline, launch);
    // Compute that ends before the collective has even started covers none of it.
    const int64_t queued = own->end - own->time - timeline->lanes[walk.start].compute;
    if (queued > 0) cover = -queued;
    bool may_pass_launches = options->sink_past_collectives;
    scheduler->marks[own->partner] = scheduler->walk;
    for (bool carries = false;
         !has_stopped(&walk, is_covered(scheduler, own, cover), room, carries); walk.distance++) {
        const uint32_t entry = timeline->order[walk.start + walk.distance + 1];
        const Slot *slot = &slots[entry];
        carries = needs_carried(scheduler, slot);
        if (slot->kind == SLOT_LAUNCH) {
            carries |= !may_pass_launches;
            if (carries && !options->group_collectives) break;
            if (carries) may_pass_launches &= options->reorder_collectives;
        } else if (slot->kind == SLOT_WAIT) {
            carries |= slots[slot->partner].position > own->position;
        } else if (!carries) {
            cover += slot->time;
        }
        if (carries) scheduler->marks[entry] = scheduler->walk;
    }
    return walk;
}

// The move that ends the walk after `distance` entries. Those carried keep their order.
static Move move_of(Scheduler *scheduler, const Walk *walk, size_t distance) {
    const Move move = {walk->is_earlier ? walk->start - distance : walk->start, distance + 1,
                       scheduler->order};
    const uint32_t *now = scheduler->timeline->order + move.first;
    size_t count = 0;
    for (size_t i = 0; i < move.count; i++)
        if (is_carried(scheduler, now[i]) == walk->is_earlier) scheduler->order[count++] = now[i];
    for (size_t i = 0; i < move.count; i++)
        if (is_carried(scheduler, now[i]) != walk->is_earlier) scheduler->order[count++] = now[i];
    return move;
}

static bool changes_order(const Scheduler *scheduler, Move move) {
    return memcmp(move.order, scheduler->timeline->order + move.first,
                  move.count * sizeof *move.order) != 0;
}

// Cuts the walk back, by bisection, to a distance that is safe where one more is not.
static void shorten(Scheduler *scheduler, Walk *walk) {
    size_t safe = 0, unsafe = walk->distance + 1;
    for (size_t tried = walk->distance; safe + 1 < unsafe; tried = (safe + unsafe) / 2) {
        const Move move = move_of(scheduler, walk, tried);
        const MoveVerdict verdict =
            changes_order(scheduler, move)
                ? timeline_judge(scheduler->timeline, move, scheduler->memory_limit)
                : MOVE_IS_SAFE;
        *(verdict == MOVE_IS_SAFE ? &safe : &unsafe) = tried;
        if (verdict != MOVE_IS_SAFE)
            walk->stop = verdict == MOVE_TAKES_MEMORY ? STOP_MEMORY : STOP_DELAY;
    }
    walk->distance = safe;
}

static Status recheck(Scheduler *scheduler, uint32_t launch) {
    const Totals totals = timeline_recount(scheduler->timeline);
    const bool is_over_budget = totals.peak_bytes > scheduler->memory_limit &&
                                totals.peak_bytes > scheduler->checked.peak_bytes;
    if (!totals.was_consistent || is_over_budget || totals.exposed > scheduler->checked.exposed)
        return FAILURE(STATUS_COMPILE,
                       "the scheduler miscounted in moving node %u of graph '%s'; report this bug, "
                       "and set `enabled: false` under `schedule` meanwhile",
                       launch, scheduler->timeline->workload.graph->name);
    scheduler->checked = totals;
    return STATUS_OK;
}

static Status move_one(Scheduler *scheduler, uint32_t launch, bool is_earlier, int64_t *moves_left,
                       MoveOutcome *outcome) {
    *outcome = (MoveOutcome){.stop = STOP_LIMIT};
    if (*moves_left == 0) return STATUS_OK;
    scheduler->walk++;
    Walk walk = (is_earlier ? walk_earlier : walk_later)(scheduler, launch);
    shorten(scheduler, &walk);
    outcome->stop = walk.stop;
    const Move move = move_of(scheduler, &walk, walk.distance);
    if (!changes_order(scheduler, move)) return STATUS_OK;
    for (size_t i = 0; i < move.count; i++)
        outcome->passed += !is_carried(scheduler, move.order[i]) &&
                           scheduler->timeline->slots[move.order[i]].kind != SLOT_WAIT;
    timeline_apply(scheduler->timeline, move);
    --*moves_left;
    return scheduler->options->recheck ? recheck(scheduler, launch) : STATUS_OK;
}

// Moves every launch, or every wait. It goes down the list, so each move recomputes few of the
// lanes.
static Status move_all(Scheduler *scheduler, SlotKind kind, int64_t limit, uint32_t *launches,
                       Overlap *overlap) {
    const Timeline *timeline = scheduler->timeline;
    const bool is_earlier = kind == SLOT_LAUNCH;
    size_t count = 0;
    for (size_t p = 0; p < timeline->count; p++) {
        const Slot *slot = &timeline->slots[timeline->order[p]];
        if (slot->kind == kind) launches[count++] = is_earlier ? timeline->order[p] : slot->partner;
    }
    for (size_t i = 0; i < count; i++) {
        CollectiveMoves *moves = &overlap->moves[launches[i]];
        TRY(move_one(scheduler, launches[i], is_earlier, &limit,
                     is_earlier ? &moves->launch : &moves->wait));
    }
    return STATUS_OK;
}

Status overlap_schedule(Pool *pool, const OverlapOptions *options, Timeline *timeline,
                        Overlap *overlap) {
    const size_t node_count = timeline->workload.graph->node_count;
    *overlap = (Overlap){.before = timeline_recount(timeline)};
    const uint64_t peak = overlap->before.peak_bytes;
    Scheduler scheduler = {.options = options,
                           .timeline = timeline,
                           .memory_limit = (uint64_t)((double)peak * (1 + options->memory_budget)),
                           .checked = overlap->before};
    uint32_t *launches;
    NEW(pool, launches, timeline->count - node_count);
    NEW(pool, scheduler.marks, timeline->count);
    NEW(pool, overlap->moves, node_count);
    for (uint32_t i = 0; i < node_count; i++)
        if (timeline->slots[i].kind == SLOT_LAUNCH)
            overlap->moves[i].cover_before = timeline_cover(timeline, i);
    TRY(move_all(&scheduler, SLOT_LAUNCH, options->move_limit, launches, overlap));
    TRY(move_all(&scheduler, SLOT_WAIT, options->sink_limit, launches, overlap));
    overlap->after = timeline_recount(timeline);
    for (uint32_t i = 0; i < node_count; i++)
        if (timeline->slots[i].kind == SLOT_LAUNCH)
            overlap->moves[i].cover_after = timeline_cover(timeline, i);
    return STATUS_OK;
}
