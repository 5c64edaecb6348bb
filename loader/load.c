// The public calls on bundles and graphs.
#include "loader/load.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/phase.h"
#include "loader/agree.h"

_Static_assert(MEGAAOT_INVALID == (int)STATUS_INVALID && MEGAAOT_MISS == (int)STATUS_MISS &&
                   MEGAAOT_CORRUPT == (int)STATUS_CORRUPT &&
                   MEGAAOT_ENVIRONMENT == (int)STATUS_ENVIRONMENT,
               "a Status is returned as it is");

const char *megaaot_version(void) { return MEGAAOT_VERSION; }

const char *megaaot_last_error(void) { return failure_message(); }

static _Thread_local bool is_from_cache;

int megaaot_last_error_is_from_cache(void) { return is_from_cache; }

static Status make_handles(megaaot_bundle *bundle) {
    const Plan *plan = &bundle->found.bundle.plan;
    bundle->key = digest_hex(bundle->found.bundle.key.digest);
    NEW(&bundle->pool, bundle->graphs, plan->graph_count);
    for (size_t i = 0; i < plan->graph_count; i++)
        bundle->graphs[i] = (megaaot_graph){&bundle->program, i};
    NEW(&bundle->pool, bundle->tensors, plan->tensor_count);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Tensor *tensor = &plan->tensors[i];
        int64_t *numbers;
        NEW(&bundle->pool, numbers, 2 * tensor->rank);
        for (size_t a = 0; a < tensor->rank; a++) {
            numbers[a] = (int64_t)tensor->axes[a].size;
            numbers[tensor->rank + a] = (int64_t)tensor->axes[a].stride;
        }
        bundle->tensors[i] = (megaaot_tensor){
            .name = tensor->name,
            .role = tensor_role_name(tensor),
            .type = type_names[tensor->type],
            .rank = tensor->rank,
            .shape = numbers,
            .strides = numbers + tensor->rank,
            .data = (void *)bundle->program.memory.tensors[i],
            .bytes = tensor_bytes(tensor),
        };
    }
    return STATUS_OK;
}

static Value milliseconds(double seconds) { return value_float(round(seconds * 1e6) / 1e3); }

// `megaaot record` learns from this file which bundles its trainer used.
static Status log_key(const Settings *settings, DigestHex key) {
    const char *path = settings_get(settings, SETTING_KEY_LOG);
    if (!path) return STATUS_OK;
    LOCAL_DESCRIPTOR(descriptor, open(path, O_WRONLY | O_APPEND | O_CLOEXEC));
    if (descriptor < 0)
        return SYSTEM_FAILURE(errno, "cannot tell `megaaot record` of the bundle through %s", path);
    key.text[sizeof key.text - 1] = '\n';
    return file_write_open(descriptor, path, (Bytes){(const uint8_t *)key.text, sizeof key.text});
}

// One load.
typedef struct {
    const megaaot_request *request;
    megaaot_bundle *bundle;
    Vote vote;
    Wanted wanted;
    Device device;
    Events events;
    Cache cache;
    bool has_peers;
    bool cache_has_failed; // it could not be opened, or did not give the bundle
} Load;

static Status read_options(const megaaot_request *request, ProgramOptions *options) {
    const Settings *settings = &request->settings;
    int mode;
    bool shares;
    TRY(settings_choice(settings, SETTING_GRAPHS, graph_mode_names, &mode));
    TRY(settings_switch(settings, SETTING_SHARE_MODULES, &shares));
    if (request->has_roll_call && (mode == GRAPHS_BLOCK || request->communicators.count))
        return FAILURE(STATUS_INVALID,
                       "a request with a roll call takes no communicator, which megaaot_enroll "
                       "gives later, and its graph mode (MEGAAOT_GRAPHS) can't be block");
    *options = (ProgramOptions){(GraphMode)mode, shares, request->has_roll_call};
    return STATUS_OK;
}

static Status start(Load *load) {
    const megaaot_request *request = load->request;
    TRY(request_wanted(request, &load->bundle->pool, &load->wanted));
    load->wanted.prefetches = request->prefetches;
    if (request->settings.given[SETTING_RANK_TIMEOUT])
        TRY(settings_seconds(&request->settings, SETTING_RANK_TIMEOUT, &load->vote.patience));
    TRY(read_options(request, &load->bundle->program.options));
    TRY(communicators_check(&request->communicators));
    TRY(device_open(&load->device));
    if (!load->wanted.identity.target.sm) load->wanted.device_sm = load->device.sm;
    const Status status =
        request_open_cache(request, &load->bundle->pool, &load->events, &load->cache);
    load->cache_has_failed = status != STATUS_OK;
    return status;
}

static void find(Load *load) {
    const Communicators *communicators = load->vote.communicators;
    megaaot_bundle *bundle = load->bundle;
    for (size_t i = 0; i < communicators->count; i++) {
        load->has_peers |= communicators->items[i].communicator->size > 1;
        communicators->items[i].communicator->should_record = false;
    }
    if (load->has_peers) {
        agree_on_bundle(&load->vote, &load->cache, &bundle->pool, &load->wanted,
                        bundle->program.options.mode, &bundle->found);
    } else if (!load->vote.failure.status) {
        const Status status = lookup(&load->cache, &bundle->pool, &load->wanted, &bundle->found);
        vote_note(&load->vote, status);
        load->cache_has_failed = status != STATUS_OK;
        for (size_t i = 0; i < communicators->count; i++)
            communicators->items[i].communicator->should_record = status != STATUS_OK;
    }
}

static Status prepare(Load *load) {
    const megaaot_request *request = load->request;
    megaaot_bundle *bundle = load->bundle;
    TRY(identity_check_ranks(&bundle->found.bundle.identity, &request->communicators));
    return program_prepare(&bundle->pool, &load->device, &bundle->found.bundle, request->bindings,
                           request->binding_count, &request->communicators, &bundle->program);
}

static Status build(Load *load) {
    Program *program = &load->bundle->program;
    if (!program_needs_roll_call(program)) TRY(program_build(program));
    TRY(make_handles(load->bundle));
    return log_key(&load->request->settings, load->bundle->key);
}

// No rank goes on from a stage until all have done it.
static void run_stage(Load *load, Status (*stage)(Load *), Round round) {
    const Status status = load->vote.failure.status ? STATUS_OK : stage(load);
    if (status) failure_prefix("cannot load '%s': ", load->events.program);
    vote_note(&load->vote, status);
    vote_round(&load->vote, round);
}

static Status load_bundle(Load *load) {
    const double started = clock_now();
    if (!load->vote.failure.status) vote_note(&load->vote, start(load));
    find(load);
    const double found = clock_now();
    run_stage(load, prepare, ROUND_PREPARED);
    TRY(vote_result(&load->vote));
    run_stage(load, build, ROUND_LOADED);
    TRY(vote_result(&load->vote));
    const LoadTimes times = load->bundle->program.times;
    const char *mode = graph_mode_names[load->bundle->program.options.mode];
    EVENT(&load->events, "after_load", ATTRIBUTE("graphs", value_string(mode)),
          ATTRIBUTE("lookup_ms", milliseconds(found - started)),
          ATTRIBUTE("modules_ms", milliseconds(times.modules)),
          ATTRIBUTE("memory_ms", milliseconds(times.memory)),
          ATTRIBUTE("build_ms", milliseconds(times.build)),
          ATTRIBUTE("instantiate_ms", milliseconds(times.instantiate)),
          ATTRIBUTE("total_ms", milliseconds(clock_now() - started)));
    return STATUS_OK;
}

megaaot_status megaaot_load(const megaaot_request *request, megaaot_bundle **bundle) {
    is_from_cache = false;
    if (!bundle) return NULL_ARGUMENT();
    *bundle = NULL;
    if (!request) return (megaaot_status)request_usable(request);
    *bundle = calloc(1, sizeof **bundle);
    // Without memory, this rank must still be heard by the others.
    megaaot_bundle spare = {0};
    Load load = {.request = request,
                 .bundle = *bundle ? *bundle : &spare,
                 .vote = {.communicators = &request->communicators}};
    if (!*bundle) vote_note(&load.vote, NO_MEMORY());
    const Status status = PHASE("load", load_bundle(&load));
    // Ranks must all act alike, and they agree on a miss but not on what failed on each.
    is_from_cache =
        load.has_peers ? status == STATUS_MISS : load.cache_has_failed && status != STATUS_INVALID;
    if (status) {
        megaaot_unload(*bundle);
        *bundle = NULL;
    }
    return (megaaot_status)status;
}

megaaot_status megaaot_look_up(const megaaot_request *request) {
    if (!request) return (megaaot_status)request_usable(request);
    megaaot_bundle bundle = {0};
    Load load = {.request = request, .bundle = &bundle};
    Status status = start(&load);
    load.wanted.is_repeat = true;
    if (!status) status = lookup(&load.cache, &bundle.pool, &load.wanted, &bundle.found);
    pool_free(&bundle.pool);
    return (megaaot_status)status;
}

void megaaot_unload(megaaot_bundle *bundle) {
    if (!bundle) return;
    program_unload(&bundle->program);
    pool_free(&bundle->pool);
    free(bundle);
}

const char *megaaot_bundle_key(const megaaot_bundle *bundle) {
    return bundle ? bundle->key.text : NULL;
}

megaaot_status megaaot_find_tensor(const megaaot_bundle *bundle, const char *name,
                                   const megaaot_tensor **tensor) {
    if (tensor) *tensor = NULL;
    if (!bundle || !name || !tensor) return NULL_ARGUMENT();
    size_t index;
    const Status status = plan_find_tensor(bundle->program.plan, name, &index);
    if (!status) *tensor = &bundle->tensors[index];
    return (megaaot_status)status;
}

const megaaot_tensor *megaaot_tensor_at(const megaaot_bundle *bundle, size_t index) {
    return bundle && index < bundle->program.plan->tensor_count ? &bundle->tensors[index] : NULL;
}

static Status only_graph(const Plan *plan) {
    if (plan->graph_count == 1) return STATUS_OK;
    failure_set(0, "the bundle has several graphs; name one of");
    for (size_t i = 0; i < plan->graph_count; i++)
        failure_append("%s %s", i ? "," : "", plan->graphs[i].name);
    return STATUS_INVALID;
}

megaaot_status megaaot_find_graph(megaaot_bundle *bundle, const char *name, megaaot_graph **graph) {
    if (graph) *graph = NULL;
    if (!bundle || !graph) return NULL_ARGUMENT();
    size_t index = 0;
    const Status status = name ? plan_find_graph(bundle->program.plan, name, &index)
                               : only_graph(bundle->program.plan);
    if (!status) *graph = &bundle->graphs[index];
    return (megaaot_status)status;
}

megaaot_status megaaot_launch(megaaot_graph *graph, struct CUstream_st *stream) {
    if (!graph) return NULL_ARGUMENT();
    return (megaaot_status)program_launch(graph->program, graph->index, stream);
}

const char *megaaot_block_name(const megaaot_graph *graph, size_t index) {
    return graph ? program_block_name(graph->program, graph->index, index) : NULL;
}

megaaot_status megaaot_launch_block(megaaot_graph *graph, size_t index,
                                    struct CUstream_st *stream) {
    if (!graph) return NULL_ARGUMENT();
    return (megaaot_status)program_launch_block(graph->program, graph->index, index, stream);
}

const char *megaaot_pause_name(const megaaot_graph *graph, size_t index) {
    return graph ? program_pause_name(graph->program, graph->index, index) : NULL;
}

megaaot_status megaaot_launch_part(megaaot_graph *graph, size_t index, struct CUstream_st *stream) {
    if (!graph) return NULL_ARGUMENT();
    return (megaaot_status)program_launch_part(graph->program, graph->index, index, stream);
}

megaaot_status megaaot_check_assumptions(megaaot_graph *graph, struct CUstream_st *stream) {
    if (!graph) return NULL_ARGUMENT();
    return (megaaot_status)program_check_assumptions(graph->program, graph->index, stream);
}

int megaaot_failed_assumption(const megaaot_graph *graph) {
    return graph ? graph->program->graphs[graph->index].failed_assumption : -1;
}

megaaot_status megaaot_write_tensor(megaaot_bundle *bundle, const char *name, const void *source,
                                    size_t bytes, struct CUstream_st *stream) {
    if (!bundle || !name || (!source && bytes)) return NULL_ARGUMENT();
    size_t index;
    Status status = plan_find_tensor(bundle->program.plan, name, &index);
    if (!status && bytes != bundle->tensors[index].bytes)
        status = FAILURE(STATUS_INVALID,
                         "'%s' is %zu bytes, not %zu; check its type and the request's dims", name,
                         bundle->tensors[index].bytes, bytes);
    return (megaaot_status)(status ? status
                                   : program_write(&bundle->program, index, source, stream));
}

void megaaot_set_random(megaaot_bundle *bundle, uint64_t seed, uint64_t offset) {
    if (!bundle) return;
    bundle->program.has_seed = true;
    bundle->program.seed = seed;
    bundle->program.offset = offset;
}

uint64_t megaaot_random_offset(const megaaot_bundle *bundle) {
    return bundle ? bundle->program.offset : 0;
}
