// The public calls on a recording: from the first look at the cache to the published bundle.
#include <stdlib.h>
#include <string.h>

#include "aot/record/allocator.h"
#include "aot/record/capture/module_log.h"
#include "aot/record/capture/redirect.h"
#include "aot/record/capture/regions.h"
#include "aot/record/collectives/described.h"
#include "aot/record/collectives/sharing.h"
#include "aot/record/collectives/stand_in.h"
#include "aot/record/state.h"
#include "aot/record/stops/stop_marks.h"
#include "aot/record/verify/cuts.h"
#include "aot/record/verify/transfer.h"
#include "aot/record/verify/verify.h"
#include "aot/stage.h"
#include "base/clock.h"
#include "base/phase.h"
#include "base/round.h"
#include "bundle/stops.h"
#include "cache/publish.h"
#include "loader/load.h"

struct megaaot_recording {
    Pool pool;
    SavedFailure failure; // the first
    const megaaot_request *request;
    const megaaot_arena *arena;
    Device device; // the arena's, with the driver's functions for recording
    Events events;
    Cache cache;
    Lease lease;
    Identity identity; // of the request, so a coarse one if that has a reader
    Key key;           // likewise, until the read list is given
    bool needs_reads;
    bool prunes, has_allocator, has_gradients, is_for_any_rank, is_finished;
    MemoryFile initial_state;
    uint64_t saved_bytes; // how much of that file holds the state
    Plan plan;
    Capture capture;
    Marks marks;
    Cuts cuts;
    StopMarks stops;
    Offered *offered;
    size_t offered_count;
};

// Waits until this process holds the key's lease, or another has stored the bundle (`is_there`).
static Status wait_for_turn(megaaot_recording *recording, Wanted wanted, bool *is_there) {
    bool takes_turns;
    TRY(settings_switch(&recording->request->settings, SETTING_TAKE_TURNS, &takes_turns));
    wanted.to_build = wanted.is_repeat = true;
    TRY(cache_lease_init(&recording->cache, &recording->pool, wanted.identity.name,
                         recording->key.digest, &recording->lease));
    for (int waits = 1;; waits++) {
        const bool is_ours = !takes_turns || cache_lease_try(&recording->cache, &recording->lease);
        LOCAL_POOL(pool);
        Found found;
        const Status status = lookup(&recording->cache, &pool, &wanted, &found);
        if (status == STATUS_INVALID && wanted.reader) return status;
        *is_there = status == STATUS_OK;
        events_scope(&recording->events, wanted.identity.name, recording->key.digest);
        if (is_ours || *is_there) return STATUS_OK;
        clock_sleep(clock_back_off(waits, 0.05, 1));
    }
}

static Status list_tensors(megaaot_recording *recording, uint32_t gradient_flag) {
    for (size_t i = 0; i < recording->arena->tensor_count; i++)
        if ((recording->arena->tensors[i].flags & TENSOR_GRADIENT) == gradient_flag)
            APPEND(&recording->pool, recording->plan.tensors, recording->plan.tensor_count,
                   recording->arena->tensors[i]);
    return STATUS_OK;
}

static Status save_state_from(megaaot_recording *recording, uint64_t offset) {
    const Arena *live = recording->arena->live;
    TRY(transfer_to_host(&(Transfers){.device = &live->device},
                         recording->initial_state.data + offset, ARENA_STATE(live->slot) + offset,
                         live->state.bytes - offset));
    recording->saved_bytes = live->state.bytes;
    return STATUS_OK;
}

static Status use_saved_area(const Identity *identity) {
    const Field *field = identity_field(identity, SAVED_FIELD);
    if (!field) return STATUS_OK;
    for (int area = 0; area < ARENA_SAVED_AREAS; area++)
        if (value_equal(field->value, value_int(area)))
            return allocator_use_saved(ARENA_SAVED(area));
    return FAILURE(STATUS_INVALID, "saved areas go from 0 to %d; ask for one of those",
                   ARENA_SAVED_AREAS - 1);
}

static Status begin(megaaot_recording *recording, bool *is_there) {
    Pool *pool = &recording->pool;
    Arena *live = recording->arena->live;
    Wanted wanted;
    TRY(request_wanted(recording->request, pool, &wanted));
    const Field *layout = identity_field(&wanted.identity, LAYOUT_FIELD);
    if (!wanted.identity.target.sm || !layout ||
        !value_equal(layout->value, value_string(digest_hex(live->layout).text)))
        return FAILURE(STATUS_INVALID,
                       "the request must come from megaaot_request_from_arena, with this arena");
    if (recording->arena->groups_moved < recording->arena->group_count)
        return FAILURE(STATUS_INVALID,
                       "the state is not all in its arena; call megaaot_arena_move to the end");
    TRY(settings_switch(&recording->request->settings, SETTING_PRUNE, &recording->prunes));
    recording->identity = wanted.identity;
    recording->needs_reads = wanted.reader != NULL;
    TRY(key_make(pool, &wanted.identity, &recording->key));
    TRY(request_open_cache(recording->request, pool, &recording->events, &recording->cache));
    TRY(wait_for_turn(recording, wanted, is_there));
    if (*is_there) return STATUS_OK;
    if (recording->cache.trust.count && !recording->cache.signer)
        return FAILURE(STATUS_CORRUPT,
                       "MEGAAOT_TRUSTED_KEYS is set, so a recording made here would be refused; "
                       "run the trainer under `megaaot record --sign`");
    TRY(module_log_require());
    TRY(allocator_begin(live));
    recording->has_allocator = true;
    TRY(use_saved_area(&wanted.identity));
    live->scratch_user = NULL;
    TRY(memory_file_create(recording->arena->bytes_with_gradients, &recording->initial_state));
    TRY(save_state_from(recording, 0));
    recording->plan =
        (Plan){.key_text = recording->key.text,
               .needs = {live->device.driver_version / 1000 * 1000, live->device.sm_count}};
    recording->device = live->device;
    TRY(driver_open_recording(&recording->device.driver));
    recording->capture =
        (Capture){.pool = pool, .device = &recording->device, .plan = &recording->plan};
    TRY(marks_open(&recording->device, &recording->marks));
    TRY(list_tensors(recording, 0));
    return stage_announce(pool, &recording->events, "before_build", recording->key.text, 0, NULL);
}

megaaot_status megaaot_record_begin(const megaaot_request *request, megaaot_arena *arena,
                                    megaaot_recording **recording) {
    if (recording) *recording = NULL;
    if (!request || !arena || !recording) return NULL_ARGUMENT();
    megaaot_recording *made = calloc(1, sizeof *made);
    if (!made) return (megaaot_status)NO_MEMORY();
    made->request = request;
    made->arena = arena;
    bool is_there = false;
    SavedFailure saved;
    failure_save(&saved, PHASE("begin recording", begin(made, &is_there)));
    if (saved.status || is_there)
        megaaot_record_free(made);
    else
        *recording = made;
    return (megaaot_status)failure_restore(&saved);
}

static Status restore_state(const megaaot_recording *recording) {
    Arena *live = recording->arena->live;
    live->scratch_user = NULL;
    TRY(arena_need(live, &live->state, recording->saved_bytes));
    return transfer_to_device(&(Transfers){.device = &live->device}, ARENA_STATE(live->slot),
                              recording->initial_state.data, recording->saved_bytes);
}

megaaot_status megaaot_record_free(megaaot_recording *recording) {
    if (!recording) return MEGAAOT_OK;
    const Status status = recording->saved_bytes ? restore_state(recording) : STATUS_OK;
    if (status)
        failure_prefix(
            "the state could not be put back after recording, so don't train on or save it: ");
    if (recording->has_allocator) allocator_end();
    if (recording->lease.path) cache_lease_release(&recording->cache, &recording->lease);
    marks_free(&recording->marks);
    memory_file_free(&recording->initial_state);
    pool_free(&recording->pool);
    free(recording);
    return (megaaot_status)status;
}

static Status usable(const megaaot_recording *recording, bool has_arguments) {
    if (!recording) return FAILURE(STATUS_INVALID, "the recording is NULL");
    TRY(failure_restore(&recording->failure));
    if (recording->is_finished)
        return FAILURE(STATUS_INVALID, "the recording is finished; free it");
    return has_arguments ? STATUS_OK : FAILURE(STATUS_INVALID, "an argument is NULL or empty");
}

static megaaot_status remember(megaaot_recording *recording, Status status) {
    if (status && recording) failure_save(&recording->failure, status);
    return (megaaot_status)status;
}

static bool is_in_scratch(const megaaot_recording *recording, const void *data, uint64_t bytes) {
    return within((uintptr_t)data - ARENA_SCRATCH(recording->arena->live->slot), bytes,
                  allocator_scratch_used());
}

static bool is_in_state(const megaaot_recording *recording, const void *data, uint64_t bytes) {
    return within((uintptr_t)data - ARENA_STATE(recording->arena->live->slot), bytes,
                  recording->arena->bytes_with_gradients);
}

static Status add_tensor(megaaot_recording *recording, megaaot_tensor *given, size_t tensor_size) {
    TRY(usable(recording, given));
    Tensor tensor;
    TRY(tensor_from_public(&recording->pool, given, tensor_size, &tensor));
    if (tensor.role != ROLE_INPUT && tensor.role != ROLE_OUTPUT)
        return FAILURE(STATUS_INVALID,
                       "tensor '%s' is in scratch, so its role must be input or output",
                       tensor.name);
    if (!given->data) given->data = megaaot_scratch_alloc(given->bytes, 0, NULL);
    if (!given->data) return STATUS_ENVIRONMENT;
    const Region saved = allocator_saved_region();
    const bool is_saved = (uintptr_t)given->data - saved.address < saved.size;
    if (!is_saved && !is_in_scratch(recording, given->data, given->bytes))
        return FAILURE(STATUS_INVALID,
                       "tensor '%s' is not in this recording's scratch; leave its data NULL, or "
                       "use megaaot_scratch_alloc",
                       tensor.name);
    tensor.region = is_saved ? SAVED_REGION : SCRATCH_REGION;
    tensor.offset = (uintptr_t)given->data -
                    (is_saved ? saved.address : ARENA_SCRATCH(recording->arena->live->slot));
    APPEND(&recording->pool, recording->plan.tensors, recording->plan.tensor_count, tensor);
    return STATUS_OK;
}

megaaot_status megaaot_record_tensor(megaaot_recording *recording, megaaot_tensor *tensor,
                                     size_t tensor_size) {
    return remember(recording, add_tensor(recording, tensor, tensor_size));
}

static Status add_gradients(megaaot_recording *recording) {
    TRY(usable(recording, true));
    const megaaot_arena *arena = recording->arena;
    Status status = device_check_room(&arena->live->device,
                                      arena->bytes_with_gradients - arena->live->state.bytes);
    if (!status) status = arena_need(arena->live, &arena->live->state, arena->bytes_with_gradients);
    if (status) failure_prefix("cannot keep the gradients: ");
    TRY(status);
    if (!recording->has_gradients) TRY(list_tensors(recording, TENSOR_GRADIENT));
    recording->has_gradients = true;
    return save_state_from(recording, arena->bytes);
}

megaaot_status megaaot_record_gradients(megaaot_recording *recording) {
    return remember(recording, add_gradients(recording));
}

static Status add_constant(megaaot_recording *recording, uint64_t address, size_t bytes) {
    TRY(usable(recording, address && bytes));
    if (address < ARENA_CONSTANTS || address >= ARENA_CONSTANTS_END ||
        bytes > ARENA_CONSTANTS_END - address)
        return FAILURE(STATUS_INVALID,
                       "a constant must lie in up to 20 MiB from megaaot_constant_alloc; make a "
                       "larger one part of the state");
    uint8_t *value;
    NEW(&recording->pool, value, bytes);
    TRY(device_synchronise(&recording->device));
    TRY(CUDA(&recording->device.driver, cuMemcpyDtoH, value, address, bytes));
    APPEND(&recording->pool, recording->offered, recording->offered_count,
           (Offered){address, {value, bytes}, false});
    return STATUS_OK;
}

megaaot_status megaaot_record_constant(megaaot_recording *recording, const void *data,
                                       size_t bytes) {
    return remember(recording, add_constant(recording, (uintptr_t)data, bytes));
}

// A factor may also be a constant. Resolving the plan's addresses refuses one that is neither.
static Status check_in_arena(const megaaot_recording *recording, Pool *pool,
                             Collective *collective) {
    const Region saved = allocator_saved_region();
    CollectiveBuffer *buffers;
    size_t count;
    TRY(collective_buffers(pool, collective, &buffers, &count));
    for (const CollectiveBuffer *one = buffers; one < buffers + count; one++) {
        const void *data = (const void *)one->address->offset;
        if (one->address != &collective->factor.address &&
            !is_in_scratch(recording, data, one->bytes) &&
            !is_in_state(recording, data, one->bytes) &&
            !within(one->address->offset - saved.address, one->bytes, saved.size))
            return FAILURE(STATUS_INVALID,
                           "the %zu bytes of a collective must all lie in the arena's state, or in "
                           "this recording's scratch or saved area",
                           (size_t)one->bytes);
    }
    return STATUS_OK;
}

// The plain step makes the same calls outside a capture, in the warm-up and during verification.
static Status add_mark(megaaot_recording *recording, MarkKind kind, const megaaot_collective *given,
                       size_t size, CUstream stream) {
    LOCAL_POOL(pool);
    Mark mark = {.kind = kind};
    bool is_capturing;
    TRY(marks_capturing(&recording->marks, stream, &is_capturing));
    if (is_capturing) TRY(usable(recording, true));
    if (kind == MARK_JOIN)
        return is_capturing ? marks_add(&recording->marks, &pool, mark, stream) : STATUS_OK;
    pthread_mutex_lock(&recording->marks.mutex);
    recording->marks.is_wanted = true;
    pthread_mutex_unlock(&recording->marks.mutex);
    TRY(collective_from_public(&pool, given, size, &mark.collective));
    if (!is_capturing) return stand_in_queue(&recording->device, &mark.collective, stream);
    TRY(check_in_arena(recording, &pool, &mark.collective));
    NEED(mark.contents = pool_string(&pool, given->contents ? given->contents : ""));
    return marks_add(&recording->marks, &pool, mark, stream);
}

megaaot_status megaaot_mark_collective(megaaot_recording *recording,
                                       const megaaot_collective *collective, size_t collective_size,
                                       struct CUstream_st *stream) {
    if (!recording || !collective) return remember(recording, (Status)NULL_ARGUMENT());
    return remember(recording,
                    add_mark(recording, MARK_IN_STREAM, collective, collective_size, stream));
}

megaaot_status megaaot_mark_ready(megaaot_recording *recording,
                                  const megaaot_collective *collective, size_t collective_size,
                                  struct CUstream_st *stream) {
    if (!recording || !collective) return remember(recording, (Status)NULL_ARGUMENT());
    return remember(recording,
                    add_mark(recording, MARK_BESIDE, collective, collective_size, stream));
}

megaaot_status megaaot_mark_join(megaaot_recording *recording, struct CUstream_st *stream) {
    if (!recording) return NULL_ARGUMENT();
    return remember(recording, add_mark(recording, MARK_JOIN, NULL, 0, stream));
}

megaaot_status megaaot_record_for_any_rank(megaaot_recording *recording) {
    const Status status = usable(recording, true);
    if (!status) recording->is_for_any_rank = true;
    return remember(recording, status);
}

megaaot_status megaaot_mark_cut(megaaot_recording *recording, const megaaot_tensor *tensors,
                                size_t count, size_t tensor_size, struct CUstream_st *stream) {
    if (!recording || !tensors) return remember(recording, (Status)NULL_ARGUMENT());
    return remember(recording, cuts_mark(&recording->cuts, &recording->marks, recording->arena,
                                         tensors, count, tensor_size, stream));
}

static Status add_stop(megaaot_recording *recording, Stop stop, CUstream stream) {
    bool is_capturing;
    TRY(marks_capturing(&recording->marks, stream, &is_capturing));
    if (!is_capturing) return STATUS_OK;
    TRY(usable(recording, true));
    return stop_marks_add(&recording->stops, &recording->marks, stop, stream);
}

megaaot_status megaaot_mark_assumption(megaaot_recording *recording, const char *output,
                                       const void *expected, size_t bytes, const char *what,
                                       struct CUstream_st *stream) {
    if (!recording || !output || !expected || !what)
        return remember(recording, (Status)NULL_ARGUMENT());
    const Stop stop = {STOP_ASSUMPTION, 0, what, output, {expected, bytes}};
    return remember(recording, add_stop(recording, stop, stream));
}

megaaot_status megaaot_mark_pause(megaaot_recording *recording, const char *what,
                                  struct CUstream_st *stream) {
    if (!recording || !what) return remember(recording, (Status)NULL_ARGUMENT());
    const Stop stop = {.kind = STOP_PAUSE, .what = what, .output = ""};
    return remember(recording, add_stop(recording, stop, stream));
}

static Status add_reads(megaaot_recording *recording, const char *list) {
    TRY(usable(recording, list));
    if (!recording->needs_reads || !recording->request->read)
        return FAILURE(STATUS_INVALID,
                       "a recording takes one read list, and only if its request has a reader; "
                       "call megaaot_request_reader before megaaot_record_begin");
    Pool *pool = &recording->pool;
    Plan *plan = &recording->plan;
    // A new ListReader, because the warm-up may have changed what the list points at.
    ListReader reader = {.request = recording->request, .pool = pool};
    Reads reads;
    Identity identity;
    NEED(list = pool_string(pool, list));
    TRY(list_reader_evaluate(&reader, list, &reads));
    TRY(identity_with_reads(pool, &recording->identity, reads.digests, &identity));
    TRY(key_make(pool, &identity, &recording->key));
    plan->key_text = recording->key.text;
    APPEND(pool, plan->notes, plan->note_count, (Note){READS_LIST_NOTE, reads.list});
    APPEND(pool, plan->notes, plan->note_count, (Note){READS_VALUES_NOTE, reads.values});
    events_scope(&recording->events, identity.name, recording->key.digest);
    recording->needs_reads = false;
    return STATUS_OK;
}

megaaot_status megaaot_record_reads(megaaot_recording *recording, const char *list) {
    return remember(recording, add_reads(recording, list));
}

static Status require_reads(const megaaot_recording *recording) {
    if (!recording->needs_reads) return STATUS_OK;
    return FAILURE(STATUS_INVALID, "the request has a reader, so the recording needs a read list; "
                                   "call megaaot_record_reads before megaaot_record_graph");
}

static Status add_graph(megaaot_recording *recording, const char *name, CUgraph graph) {
    TRY(usable(recording, name && name[0] && graph));
    TRY(require_reads(recording));
    TRY(capture_graph(&recording->capture, name, graph));
    Graph *added = &recording->plan.graphs[recording->plan.graph_count - 1];
    TRY(cuts_place(&recording->cuts, &recording->marks, added->name, graph));
    TRY(marks_splice(&recording->marks, &recording->pool, &recording->plan));
    TRY_PREFIXED(stop_marks_place(&recording->stops, &recording->marks, graph, added),
                 "cannot record graph '%s': ", name);
    if (!recording->request->has_roll_call)
        TRY_PREFIXED(stops_check_alone(added), "cannot record graph '%s': ", name);
    return STATUS_OK;
}

megaaot_status megaaot_record_graph(megaaot_recording *recording, const char *name,
                                    struct CUgraph_st *graph) {
    return remember(recording, PHASE("read graph", add_graph(recording, name, graph)));
}

static Status add_counter(megaaot_recording *recording, const void *seed, const void *offset,
                          uint64_t increment) {
    TRY(usable(recording, seed && offset));
    if (recording->plan.graph_count == 0)
        return FAILURE(STATUS_INVALID, "give the graph before its random numbers");
    if (!is_in_scratch(recording, seed, sizeof(uint64_t)) ||
        !is_in_scratch(recording, offset, sizeof(uint64_t)))
        return FAILURE(STATUS_INVALID,
                       "the seed and the offset must lie in this recording's scratch");
    Graph *graph = &recording->plan.graphs[recording->plan.graph_count - 1];
    APPEND(&recording->pool, graph->counters, graph->counter_count,
           (Counter){LIVE_ADDRESS(seed), LIVE_ADDRESS(offset), increment});
    return STATUS_OK;
}

megaaot_status megaaot_record_random(megaaot_recording *recording, void *seed, void *offset,
                                     uint64_t increment) {
    return remember(recording, add_counter(recording, seed, offset, increment));
}

static Status redirect(megaaot_recording *recording, uint64_t from, const void *to) {
    TRY(usable(recording, from && to));
    if (recording->plan.graph_count == 0)
        return FAILURE(STATUS_INVALID, "give the graph before redirecting what it reads");
    if ((from >= ARENA_FIRST && from < ARENA_END) || !is_in_scratch(recording, to, sizeof from))
        return FAILURE(STATUS_INVALID,
                       "a word can be redirected only from outside the arena, and only to this "
                       "recording's scratch");
    graph_redirect(&recording->plan.graphs[recording->plan.graph_count - 1], from, (uintptr_t)to);
    return STATUS_OK;
}

megaaot_status megaaot_record_redirect(megaaot_recording *recording, const void *from, void *to) {
    return remember(recording, redirect(recording, (uintptr_t)from, to));
}

static Status add_undo(megaaot_recording *recording, const void *state, const void *copy,
                       size_t bytes) {
    TRY(usable(recording, state && copy && bytes));
    if (recording->plan.graph_count == 0)
        return FAILURE(STATUS_INVALID, "give the graph before what it can undo");
    if (!is_in_state(recording, state, bytes) || !is_in_scratch(recording, copy, bytes))
        return FAILURE(STATUS_INVALID,
                       "the %zu bytes to undo must all lie in the arena's state, and their copy in "
                       "this recording's scratch",
                       bytes);
    Graph *graph = &recording->plan.graphs[recording->plan.graph_count - 1];
    if (assumptions_end(graph))
        APPEND(&recording->pool, graph->undos, graph->undo_count,
               (Undo){LIVE_ADDRESS(state), LIVE_ADDRESS(copy), bytes});
    return STATUS_OK;
}

megaaot_status megaaot_record_undo(megaaot_recording *recording, void *state, const void *copy,
                                   size_t bytes) {
    return remember(recording, add_undo(recording, state, copy, bytes));
}

static Status add_note(megaaot_recording *recording, const char *name, const char *text) {
    TRY(usable(recording, name && text));
    if (recording->request->read &&
        (strcmp(name, READS_LIST_NOTE) == 0 || strcmp(name, READS_VALUES_NOTE) == 0))
        return FAILURE(STATUS_INVALID,
                       "the note '%s' is written by megaaot_record_reads; choose another name",
                       name);
    const Note note = {pool_string(&recording->pool, name), pool_string(&recording->pool, text)};
    NEED(note.name && note.text);
    APPEND(&recording->pool, recording->plan.notes, recording->plan.note_count, note);
    return STATUS_OK;
}

megaaot_status megaaot_record_note(megaaot_recording *recording, const char *name,
                                   const char *text) {
    return remember(recording, add_note(recording, name, text));
}

const char *megaaot_bundle_note(const megaaot_bundle *bundle, const char *name) {
    return bundle && name ? plan_note(&bundle->found.bundle.plan, name) : NULL;
}

static Status announce(megaaot_recording *recording, const char *name) {
    size_t node_count = 0;
    for (size_t i = 0; i < recording->plan.graph_count; i++)
        node_count += recording->plan.graphs[i].node_count;
    return stage_announce(&recording->pool, &recording->events, name, recording->key.text,
                          node_count, &recording->plan);
}

static Status make_bundle(megaaot_recording *recording, ReplayJob *job, Found *found) {
    Pool *pool = &recording->pool;
    Plan *plan = &recording->plan;
    if (plan->graph_count == 0)
        return FAILURE(STATUS_INVALID,
                       "the recording has no graph; give it one with megaaot_record_graph");
    // A stand-in may change nothing, so verification needn't notice that collectives are missing.
    if (recording->marks.is_wanted && recording->marks.count == 0)
        return FAILURE(STATUS_INVALID,
                       "collectives were marked, but never on a stream that was being captured; "
                       "mark them on the step's own stream");
    *job = (ReplayJob){.key = recording->key.digest,
                       .graph_count = plan->graph_count,
                       .ordinal = (uint32_t)recording->device.ordinal};
    NEW(pool, job->graphs, plan->graph_count);
    for (size_t i = 0; i < plan->graph_count; i++) job->graphs[i] = plan->graphs[i].name;
    qsort(plan->graphs, plan->graph_count, sizeof(Graph), named_compare);
    TRY(tensors_sort(plan->tensors, plan->tensor_count));
    TRY(stop_marks_check(&recording->stops, plan));
    TRY(announce(recording, "after_capture"));
    TRY(device_synchronise(&recording->device));
    const megaaot_arena *arena = recording->arena;
    TRY(regions_resolve(&recording->capture, arena->live,
                        recording->has_gradients ? arena->bytes_with_gradients : arena->bytes,
                        allocator_scratch_used(), allocator_saved_region(), recording->offered,
                        recording->offered_count));
    if (!recording->is_for_any_rank) TRY(sharing_require_rank(plan, &recording->identity));
    TRY(announce(recording, "after_schedule"));
    TRY(bundle_parts(pool, plan, &job->parts, &job->part_count));
    const Status status = bundle_open(pool, job->key, job->parts, job->part_count, &found->bundle);
    // A plan that fails validation here isn't damaged: the graph does something that a plan can't.
    return status == STATUS_CORRUPT ? STATUS_INVALID : status;
}

// A job whose shared cache is read-only, or full, can still train from its local one.
static Status publish(megaaot_recording *recording, Found *found) {
    Cache *cache = &recording->cache;
    bool wrote;
    SavedFailure saved;
    failure_save(&saved,
                 cache_publish(cache, &recording->pool, lookup_judge(found), &found->hit, &wrote));
    const bool is_kept =
        saved.status == STATUS_ENVIRONMENT &&
        !cache_find_local(cache, &recording->pool, recording->key.digest, &(Hit){0});
    const Status status = failure_restore(&saved);
    if (is_kept) events_fault(cache->events, cache->shared[0].root);
    return is_kept ? STATUS_OK : status;
}

static Status finish(megaaot_recording *recording, megaaot_call_function *make_inputs,
                     megaaot_call_function *run_plain, void *user) {
    TRY(usable(recording, make_inputs && run_plain));
    TRY(require_reads(recording));
    recording->is_finished = true;
    Pool *pool = &recording->pool;
    Found found = {0};
    Pruning pruning = {0};
    Verification verification = {.settings = &recording->request->settings,
                                 .arena = recording->arena->live,
                                 .plan = &found.bundle.plan,
                                 .pruning = &pruning,
                                 .cuts = &recording->cuts,
                                 .events = &recording->events,
                                 .initial_state = &recording->initial_state,
                                 .make_inputs = make_inputs,
                                 .run_plain = run_plain,
                                 .user = user};
    TRY(make_bundle(recording, &verification.job, &found));
    if (recording->prunes) prune_plan(pool, &recording->plan, &pruning);
    const Status status = PHASE("verify", verify(pool, &verification));
    if (verification.disagreed) regions_hint(&recording->capture);
    TRY(status);
    if (recording->prunes) prune_announce(&recording->events, &recording->plan, &pruning);
    found.hit.parts = verification.job.parts;
    if (prune_is_usable(&pruning)) {
        recording->plan.modules = pruning.modules;
        found.hit.parts = pruning.parts;
    }
    TRY(announce(recording, "after_backend_done"));
    TRY(entry_pack(pool, recording->key, found.hit.parts, verification.job.part_count,
                   &found.hit.entry));
    TRY(stage_store(&recording->cache, &found.hit));
    return PHASE("publish", publish(recording, &found));
}

megaaot_status megaaot_record_finish(megaaot_recording *recording,
                                     megaaot_call_function *make_inputs,
                                     megaaot_call_function *run_plain, void *user) {
    return remember(recording,
                    PHASE("finish recording", finish(recording, make_inputs, run_plain, user)));
}
