// The ways to launch a graph: whole, by block, or in parts from one pause to the next. On the way
// they check its assumptions, and take back what it has done if one fails.
//
// With a roll call, the ranks answer as a launch begins, before the first collective that follows
// an assumption, and after the last assumption. So no rank waits in a collective for one that has
// stopped, and all have stopped at a place from which they can take the launch back.
#include "bundle/stops.h"
#include "runtime/launch.h"

// Drops the launch in progress, which has stopped at a pause or an assumption.
static void drop_progress(Program *program) {
    SavedArea *area = program->memory.saved;
    // What a forward graph has saved so far is not enough for the backward one.
    if (area && area->writer == program) area->writer = NULL;
    program->unfinished = NULL;
    program->progress.paused = NULL;
}

static Status take_back(Program *program, const LiveGraph *graph, CUstream stream) {
    drop_progress(program);
    program->offset = program->progress.first_offset;
    // Before the first node the state is unchanged, and the copies haven't been made.
    if (program->next_block == 0) return STATUS_OK;
    const Status status =
        assumptions_undo(&program->device, &program->memory, graph->planned, stream);
    if (status) launch_abandon(program, graph);
    return status;
}

static Status declined(void) {
    return FAILURE(STATUS_MISS, "another rank has declined it; do this step without the graph");
}

// Says that this rank is ready to go on, unless `own` is a failure. If any rank isn't ready, the
// launch is taken back.
static Status answer_ready(Program *program, const LiveGraph *graph, Status own, CUstream stream) {
    Answer answer = ANSWER_READY;
    program->progress.owes_roll_call = false;
    const Status status = program->roll_call.call(program->roll_call.user, graph, own, &answer);
    if (!status && answer == ANSWER_READY) return STATUS_OK;
    // After a failure too, since the trainer may still save its state.
    SavedFailure outcome;
    failure_save(&outcome, status ? status : declined());
    const Status undone = take_back(program, graph, stream);
    if (!status) TRY(undone);
    program->progress.is_to_repeat = !status && answer == ANSWER_AGAIN;
    return failure_restore(&outcome);
}

// Says that this rank's assumption has failed, which is the outcome unless another has worse news.
static Status answer_again(Program *program, LiveGraph *graph) {
    SavedFailure miss;
    Answer answer = ANSWER_AGAIN;
    failure_save(&miss, STATUS_MISS);
    const Status status =
        program->roll_call.call(program->roll_call.user, graph, STATUS_OK, &answer);
    if (!status && answer == ANSWER_AGAIN) return failure_restore(&miss);
    graph->failed_assumption = -1;
    return status ? status : declined();
}

static Status start(Program *program, LiveGraph *graph, bool is_check, CUstream stream) {
    if (program->progress.paused) drop_progress(program);
    program->progress = (Progress){.first_offset = program->offset, .is_check = is_check};
    program->next_block = 0;
    graph->failed_assumption = -1;
    if (program_needs_roll_call(program) && !program->roll_call.call)
        return FAILURE(STATUS_INVALID, "it has collectives, and no ranks yet; call megaaot_enroll");
    TRY(communicators_check(&program->communicators));
    const Status status = launch_begin(program, graph, stream);
    return program->roll_call.call ? answer_ready(program, graph, status, stream) : status;
}

// A graph is divided into blocks at its stops, so this ends exactly at `position`.
static Status run_to(Program *program, const LiveGraph *graph, size_t position, CUstream stream) {
    while (program->next_block < graph->block_count &&
           graph->blocks[program->next_block].nodes.first < position) {
        if (program->progress.owes_roll_call && graph->blocks[program->next_block].has_collectives)
            TRY(answer_ready(program, graph, STATUS_OK, stream));
        TRY(launch_block(program, graph, program->next_block, false, stream));
    }
    return STATUS_OK;
}

// Checks the next stop, which is an assumption, and with it those that follow at the same place.
static Status check_place(Program *program, LiveGraph *graph, CUstream stream) {
    Progress *progress = &program->progress;
    const Stop *stops = &graph->planned->stops[progress->next_stop];
    size_t count = 1, failed = 0;
    while (progress->next_stop + count < graph->planned->stop_count &&
           stops[count].kind == STOP_ASSUMPTION && stops[count].position == stops->position)
        count++;
    const Status status = assumptions_compare(&program->device, program->plan, &program->memory,
                                              &program->assumptions, stops, count, stream, &failed);
    if (status == STATUS_MISS) {
        TRY(take_back(program, graph, stream));
        graph->failed_assumption = (int)(progress->next_stop - progress->pauses + failed);
    } else if (status) {
        launch_abandon(program, graph);
    }
    progress->next_stop += count;
    if (!program->roll_call.call) return status;
    if (status) return status == STATUS_MISS ? answer_again(program, graph) : status;
    progress->owes_roll_call = true;
    const bool was_last = progress->next_stop == assumptions_end(graph->planned);
    return was_last ? answer_ready(program, graph, STATUS_OK, stream) : STATUS_OK;
}

// Runs up to the next pause and passes it, or else up to the end of the graph.
static Status run_part(Program *program, LiveGraph *graph, CUstream stream) {
    Progress *progress = &program->progress;
    progress->paused = NULL;
    while (progress->next_stop < graph->planned->stop_count) {
        const Stop *stop = &graph->planned->stops[progress->next_stop];
        TRY(run_to(program, graph, stop->position, stream));
        if (stop->kind == STOP_ASSUMPTION) {
            TRY(check_place(program, graph, stream));
            continue;
        }
        progress->next_stop++;
        progress->pauses++;
        progress->paused = graph;
        program->stream = stream;
        program->has_lost_memory = false;
        return STATUS_OK;
    }
    return run_to(program, graph, graph->planned->node_count, stream);
}

// Only pauses before the first node can come before an assumption, and those are passed over.
static Status run_assumptions(Program *program, LiveGraph *graph, CUstream stream) {
    Progress *progress = &program->progress;
    const size_t end = assumptions_end(graph->planned);
    while (progress->next_stop < end) {
        const Stop *stop = &graph->planned->stops[progress->next_stop];
        TRY(run_to(program, graph, stop->position, stream));
        if (stop->kind == STOP_ASSUMPTION) {
            TRY(check_place(program, graph, stream));
        } else {
            progress->next_stop++;
            progress->pauses++;
        }
    }
    return take_back(program, graph, stream);
}

typedef Status Run(Program *, LiveGraph *, CUstream);

// Starts over for as long as another rank's assumption fails. That can happen only in a part that
// no node comes before, so the earlier parts needn't be repeated.
static Status run_with_ranks(Run *run, Program *program, LiveGraph *graph, CUstream stream) {
    const Progress entry = program->progress;
    for (;;) {
        const Status status = run(program, graph, stream);
        if (status) drop_progress(program);
        if (!program->progress.is_to_repeat) return status;
        TRY(start(program, graph, entry.is_check, stream));
        program->progress = entry;
    }
}

static Status run_in_context(Run *run, Program *program, LiveGraph *graph, bool starts,
                             CUstream stream) {
    bool pushed = false;
    Status status = device_enter(&program->device, &pushed);
    if (!status && starts) status = start(program, graph, run == run_assumptions, stream);
    if (!status) status = run_with_ranks(run, program, graph, stream);
    device_leave(&program->device, pushed);
    if (status) failure_prefix("cannot launch '%s': ", graph->planned->name);
    return status;
}

// Whether the scratch and the saved area still hold what the parts so far have left there.
static bool has_kept_memory(const Program *program) {
    const SavedArea *area = program->memory.saved;
    return !program->has_lost_memory && program->memory.arena->scratch_user == program &&
           (!area || area->user == program);
}

static Status check_part_turn(const Program *program, const LiveGraph *graph, size_t part,
                              CUstream stream) {
    const Progress *progress = &program->progress;
    if (progress->paused != graph)
        return FAILURE(STATUS_INVALID, "part %zu is out of turn; start with part 0", part);
    if (part != progress->pauses)
        return FAILURE(STATUS_INVALID,
                       "part %zu is out of turn; launch part %zu, or start again with part 0", part,
                       progress->pauses);
    if (stream != program->stream)
        return FAILURE(STATUS_INVALID,
                       "part %zu was given another stream than part 0; launch all on one", part);
    if (!has_kept_memory(program))
        return FAILURE(STATUS_INVALID,
                       "another bundle has used its memory, or that was released, during the pause "
                       "for %s; do that between launches, and start again with part 0",
                       graph->planned->stops[progress->next_stop - 1].what);
    return STATUS_OK;
}

const char *program_pause_name(const Program *program, size_t graph, size_t index) {
    const Graph *planned = &program->plan->graphs[graph];
    for (size_t i = 0; i < planned->stop_count; i++)
        if (planned->stops[i].kind == STOP_PAUSE && index-- == 0) return planned->stops[i].what;
    return NULL;
}

Status program_launch_part(Program *program, size_t graph, size_t part, CUstream stream) {
    LiveGraph *live = &program->graphs[graph];
    if (part > 0) {
        if (!program_pause_name(program, graph, part - 1))
            return FAILURE(STATUS_INVALID,
                           "'%s' has no part %zu; it has one more part than pauses, which "
                           "megaaot_pause_name lists",
                           live->planned->name, part);
        TRY_PREFIXED(check_part_turn(program, live, part, stream),
                     "cannot launch '%s': ", live->planned->name);
    } else if (!live->planned->stop_count && !program_needs_roll_call(program)) {
        if (program->progress.paused) drop_progress(program);
        return launch_blocks(program, live, 0, live->block_count, stream);
    }
    return run_in_context(run_part, program, live, part == 0, stream);
}

Status program_launch(Program *program, size_t graph, CUstream stream) {
    const char *pause = program_pause_name(program, graph, 0);
    if (pause)
        return FAILURE(
            STATUS_INVALID,
            "cannot launch '%s' whole: it pauses for %s, which the trainer must do on "
            "the host; launch it with megaaot_launch_part, and do that between the parts",
            program->plan->graphs[graph].name, pause);
    return program_launch_part(program, graph, 0, stream);
}

Status program_check_assumptions(Program *program, size_t graph, CUstream stream) {
    LiveGraph *live = &program->graphs[graph];
    if (assumptions_end(live->planned) == 0 && !program_needs_roll_call(program)) return STATUS_OK;
    return run_in_context(run_assumptions, program, live, true, stream);
}

// To a trainer a recorded graph is one block, however its stops divide it.
static size_t count_blocks(const LiveGraph *graph) {
    return graph->planned->stop_count ? 1 : graph->block_count;
}

const char *program_block_name(const Program *program, size_t graph, size_t block) {
    const LiveGraph *live = &program->graphs[graph];
    return block < count_blocks(live) ? live->blocks[block].nodes.name : NULL;
}

Status program_launch_block(Program *program, size_t graph, size_t block, CUstream stream) {
    const LiveGraph *live = &program->graphs[graph];
    // Launching it as its one block would skip, with no sign, all that the trainer does in between.
    if (program->options.mode == GRAPHS_WHOLE)
        return FAILURE(STATUS_INVALID,
                       "'%s' was loaded whole, so it can't be launched by block; set the request's "
                       "option graphs, or MEGAAOT_GRAPHS, to block",
                       live->planned->name);
    if (block >= count_blocks(live))
        return FAILURE(STATUS_INVALID, "'%s' has no block %zu; its last is %zu",
                       live->planned->name, block, count_blocks(live) - 1);
    if (count_blocks(live) == 1) return program_launch(program, graph, stream);
    if (program_needs_roll_call(program))
        return FAILURE(STATUS_INVALID,
                       "'%s' has a roll call, so it can't be launched by block; use megaaot_launch",
                       live->planned->name);
    return launch_blocks(program, live, block, block + 1, stream);
}
