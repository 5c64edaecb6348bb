#include "tools/command/run/stages.h"

#include "base/clock.h"
#include "tools/command/run/files.h"

static Status read_options(Run *run) {
    const Invocation *call = run->call;
    const char *graphs = option_value(call, "graphs");
    TRY(option_integer(call, "steps", run->least_steps, INT64_MAX, &run->steps));
    TRY(option_integer(call, "seed", 0, INT64_MAX, &run->seed));
    if (graphs)
        TRY(about_option("graphs", (Status)megaaot_request_option(run->request, "graphs", graphs)));
    return run_name_files(run);
}

// Starts with no communicator. In a job of several ranks, a bundle with collectives is then
// refused.
static Status start_alone(Run *run) {
    const Invocation *call = run->call;
    Wanted wanted;
    if (option_value(call, "communicator"))
        return FAILURE(STATUS_INVALID, "--communicator needs --id-file");
    const bool is_only_rank = launcher_place(&run->place) == STATUS_OK && run->place.size == 1;
    run->place.rank = launcher_rank();
    TRY(request_operand(call, call->operands[0], &run->request));
    TRY(about_option("set", request_wanted(run->request, call->pool, &wanted)));
    TRY(read_options(run));
    if (is_only_rank) run->request->communicators.missing = MISSING_IS_ONE_RANK;
    return device_start(&run->device, 0);
}

static Status start_gpu(Run *run) {
    const Driver *driver = &run->device.driver;
    int count = 0;
    TRY(driver_open(&run->device.driver));
    TRY(CUDA(driver, cuInit, 0));
    TRY(CUDA(driver, cuDeviceGetCount, &count));
    // A launcher may show each rank just its own GPU.
    return device_start(&run->device, count ? run->place.local_rank % count : 0);
}

Status run_conclude(const Run *run, Status status) {
    if (!run->communicator) return status;
    const SavedFailure own = failure_saved(status);
    const Status met = (Status)megaaot_meet(run->communicator, status ? own.message : NULL, 0);
    return status ? failure_restore(&own) : met;
}

static Status ask_as_rank(Run *run) {
    const Invocation *call = run->call;
    TRY(request_operand(call, call->operands[0], &run->request));
    const char *name = option_at(call, "communicator", 0);
    for (size_t i = 0; i == 0 || name; name = option_at(call, "communicator", ++i))
        TRY((Status)megaaot_request_communicator(run->request, name, run->communicator));
    return read_options(run);
}

static Status start_rank(Run *run, const char *id_file) {
    TRY(launcher_place(&run->place));
    TRY(start_gpu(run));
    TRY((Status)megaaot_communicator_from_file(id_file, run->place.rank, run->place.size, 0,
                                               &run->communicator));
    return run_conclude(run, ask_as_rank(run));
}

Status run_start(Run *run) {
    const char *id_file = option_value(run->call, "id-file");
    return id_file ? start_rank(run, id_file) : start_alone(run);
}

Status run_load(Run *run) {
    const double start = clock_now();
    TRY((Status)megaaot_load(run->request, &run->bundle));
    run->load_seconds = clock_now() - start;
    return STATUS_OK;
}

Status run_fill(Run *run) {
    const char *name = option_value(run->call, "graph");
    TRY(about_option("graph", (Status)megaaot_find_graph(run->bundle, name, &run->graph)));
    megaaot_set_random(run->bundle, (uint64_t)run->seed, 0);
    return run_read_files(run);
}

Status run_launch(const Run *run, megaaot_graph *graph, int64_t steps) {
    const char *pause = megaaot_pause_name(graph, 0);
    if (pause && steps)
        return FAILURE(STATUS_INVALID,
                       "the graph pauses for %s, which only its trainer can do; run that instead",
                       pause);
    for (int64_t step = 0; step < steps; step++) TRY((Status)megaaot_launch(graph, NULL));
    const Status status = device_synchronise(&run->device);
    // A lost peer fails the wait, and only the communicator knows that it is the cause.
    if (status && run->communicator) TRY((Status)megaaot_communicator_check(run->communicator));
    return status;
}

void run_end(Run *run) {
    megaaot_unload(run->bundle);
    megaaot_request_free(run->request);
    megaaot_communicator_free(run->communicator);
}
