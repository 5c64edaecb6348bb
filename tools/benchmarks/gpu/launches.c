// The host's time for megaaot_launch and for cuGraphLaunch, each on a graph of one memset.
//
//     launches LOCK
#include "tools/benchmarks/gpu/support.h"

// A round is too short to fill the driver's queue, which would make the host wait for the GPU.
enum { ROUNDS = 201, LAUNCHES = 100 };

// The linker sends the library's allocations through these. The driver's don't come here.
static long allocations;

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's names
#define COUNTED(Result, name, parameters, arguments)                                               \
    Result __real_##name parameters;                                                               \
    Result __wrap_##name parameters;                                                               \
    Result __wrap_##name parameters {                                                              \
        allocations++;                                                                             \
        return __real_##name arguments;                                                            \
    }
COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(void *, realloc, (void *old, size_t size), (old, size))
COUNTED(int, posix_memalign, (void **made, size_t alignment, size_t size), (made, alignment, size))
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

static CUgraphExec make_twin(CUcontext context, const megaaot_tensor *x) {
    const CUDA_MEMSET_NODE_PARAMS fill = {
        .dst = (CUdeviceptr)x->data, .elementSize = 4, .width = x->bytes / 4, .height = 1};
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec twin;
    CUDA(cuGraphCreate(&graph, 0));
    CUDA(cuGraphAddMemsetNode(&node, graph, NULL, 0, &fill, context));
    CUDA(cuGraphInstantiateWithFlags(&twin, graph, 0));
    return twin;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_us(double *rounds_ms) {
    qsort(rounds_ms, ROUNDS, sizeof *rounds_ms, ascending);
    return 1e3 * rounds_ms[ROUNDS / 2] / LAUNCHES;
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: launches LOCK");
    CUcontext context = make_context();
    megaaot_request *request;
    megaaot_bundle *bundle;
    megaaot_graph *graph;
    const megaaot_tensor *x;
    CUstream stream;
    megaaot_request_from_lock(argv[1], &request);
    check(megaaot_load(request, &bundle));
    megaaot_request_free(request);
    check(megaaot_find_graph(bundle, "step", &graph));
    check(megaaot_find_tensor(bundle, "x", &x));
    CUgraphExec twin = make_twin(context, x);
    CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    require(allocations > 0, "the load's allocations weren't counted");
    allocations = 0;

    double ours[ROUNDS], drivers[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = now_ms();
        for (int i = 0; i < LAUNCHES; i++) check(megaaot_launch(graph, stream));
        ours[round] = now_ms() - start;
        CUDA(cuStreamSynchronize(stream));
        start = now_ms();
        for (int i = 0; i < LAUNCHES; i++) CUDA(cuGraphLaunch(twin, stream));
        drivers[round] = now_ms() - start;
        CUDA(cuStreamSynchronize(stream));
    }
    printf("{\"megaaot_us\": %.4f, \"driver_us\": %.4f, \"allocations\": %ld}\n", median_us(ours),
           median_us(drivers), allocations);
    megaaot_unload(bundle);
    return 0;
}
