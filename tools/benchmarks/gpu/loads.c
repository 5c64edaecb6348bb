// Loads bundles of one program, launches each once, and prints a line of JSON for each.
//
//     loads [--prefetch] LOCK STEPS [FIRST COUNT DIM...]
//
// The DIMs take COUNT values in turn, from FIRST. Every bundle stays loaded. After its first step
// each takes STEPS more, which give `step_ms`. With --prefetch, the first is requested before the
// context is made, and `ready_ms` is only what was left to do.
#include <string.h>

#include "tools/benchmarks/gpu/support.h"

static char load_event[4096] = "null";

static void hear(const char *name, const char *json, void *user) {
    (void)user;
    if (strcmp(name, "after_load") == 0) snprintf(load_event, sizeof load_event, "%s", json);
}

// Zeros stand in for the weights and the batch.
static void fill(megaaot_bundle *bundle) {
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(bundle, i)); i++) {
        if (!tensor->bytes || strcmp(tensor->role, "scratch") == 0) continue;
        check(megaaot_write_tensor(bundle, tensor->name, tensor->data, tensor->bytes, NULL));
        CUDA(cuMemsetD8Async((CUdeviceptr)tensor->data, 0, tensor->bytes, NULL));
    }
    megaaot_set_random(bundle, 0, 0);
    CUDA(cuCtxSynchronize());
}

static double time_steps(megaaot_graph *graph, long steps) {
    const double start = now_ms();
    for (long i = 0; i < steps; i++) check(megaaot_launch(graph, NULL));
    CUDA(cuCtxSynchronize());
    return now_ms() - start;
}

// One request serves every shape, so the lock file is read once.
static void ask(megaaot_request **request, const char *lock, char **dims, long value) {
    if (!*request) megaaot_request_from_lock(lock, request);
    for (; *dims; dims++) megaaot_request_dim(*request, *dims, value);
    megaaot_request_on_event(*request, hear, NULL);
}

static megaaot_bundle *measure(double start, megaaot_request *request, long steps) {
    megaaot_bundle *bundle;
    megaaot_graph *graph;
    check(megaaot_load(request, &bundle));
    check(megaaot_find_graph(bundle, "step", &graph));
    const double ready = now_ms();
    fill(bundle);
    const double fill_ms = now_ms() - ready, first_ms = time_steps(graph, 1),
                 first_at = read_clock(CLOCK_REALTIME);
    printf("{\"ready_ms\": %.6f, \"fill_ms\": %.6f, \"first_step_ms\": %.6f, \"first_step_at\": "
           "%.6f, \"step_ms\": %.6f, \"load\": %s}\n",
           ready - start, fill_ms, first_ms, first_at,
           steps ? time_steps(graph, steps) / (double)steps : first_ms, load_event);
    return bundle;
}

int main(int argc, char **argv) {
    const int prefetches = argc > 1 && strcmp(argv[1], "--prefetch") == 0;
    argc -= prefetches;
    argv += prefetches;
    require(argc == 3 || argc > 5, "usage: loads [--prefetch] LOCK STEPS [FIRST COUNT DIM...]");
    const long steps = strtol(argv[2], NULL, 10), first = argc > 3 ? strtol(argv[3], NULL, 10) : 0,
               count = argc > 3 ? strtol(argv[4], NULL, 10) : 1;
    char **dims = argv + (argc > 3 ? 5 : 3);
    megaaot_request *request = NULL;
    megaaot_bundle **bundles = calloc((size_t)count, sizeof(megaaot_bundle *));
    require(bundles != NULL, "there is no memory for that COUNT");
    if (prefetches) {
        ask(&request, argv[1], dims, first);
        check(megaaot_prefetch(request, NULL));
    }
    make_context();
    for (long i = 0; i < count; i++) {
        const double start = now_ms();
        ask(&request, argv[1], dims, first + i);
        bundles[i] = measure(start, request, steps);
    }
    for (long i = 0; i < count; i++) megaaot_unload(bundles[i]);
    free(bundles);
    megaaot_request_free(request);
    return 0;
}
