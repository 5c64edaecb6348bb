// A rank for tests/gpu/dead_peer.py, which describes what it reads and prints. It trains
// parallel.yaml, and reads its results through CUDA alone, without asking megaaot about its peers.
//
//     unwary_trainer LOCK
#include <cuda.h>
#include <megaaot.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 448, FEATURES = 64, WEIGHTS = 10 * FEATURES };

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "unwary_trainer: %s\n", what);
    exit(2);
}

static void check(megaaot_status status) { require(status == MEGAAOT_OK, megaaot_last_error()); }

static megaaot_bundle *load(const char *lock, megaaot_communicator *world) {
    megaaot_request *request;
    megaaot_bundle *bundle;
    megaaot_request_from_lock(lock, &request);
    megaaot_request_dim(request, "batch", BATCH);
    megaaot_request_communicator(request, "world", world);
    check(megaaot_load(request, &bundle));
    megaaot_request_free(request);
    return bundle;
}

// The ranks have no class in common, so a gradient that lacks one's share is far from right.
static void write_inputs(megaaot_bundle *bundle, int rank) {
    static float x[BATCH][FEATURES];
    static int32_t labels[BATCH];
    const float rate = 0.5F;
    for (int row = 0; row < BATCH; row++) {
        labels[row] = 5 * rank + row % (5 - 3 * rank);
        for (int i = 0; i < FEATURES; i++) x[row][i] = (float)(i * (labels[row] + 1) % 11) / 11;
    }
    check(megaaot_write_tensor(bundle, "x", x, sizeof x, NULL));
    check(megaaot_write_tensor(bundle, "labels", labels, sizeof labels, NULL));
    check(megaaot_write_tensor(bundle, "rate", &rate, sizeof rate, NULL));
}

static int succeeded(const char *what, CUresult result) {
    if (result) printf("error %s: CUDA error %d\n", what, (int)result);
    return result == CUDA_SUCCESS;
}

static int download(const megaaot_bundle *bundle, const char *name, void *to) {
    const megaaot_tensor *tensor;
    check(megaaot_find_tensor(bundle, name, &tensor));
    return succeeded(name, cuMemcpyDtoH(to, (CUdeviceptr)tensor->data, tensor->bytes));
}

// Tries every way of reading, whatever became of the others. Returns whether all worked.
static int report(const megaaot_bundle *bundle) {
    float loss, weights[WEIGHTS];
    const int has_loss = download(bundle, "loss", &loss);
    if (has_loss) printf("loss %.9g\n", loss);
    const int has_waited = succeeded("synchronize", cuStreamSynchronize(NULL));
    if (has_waited) puts("synchronized 1");
    if (!download(bundle, "w", weights)) return 0;
    double squares = 0;
    for (int i = 0; i < WEIGHTS; i++) squares += (double)weights[i] * weights[i];
    printf("weights %.9g\n", squares);
    return has_loss && has_waited;
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: unwary_trainer LOCK");
    setvbuf(stdout, NULL, _IOLBF, 0);
    int rank, size, is_well = 1;
    CUcontext context;
    megaaot_communicator *world;
    megaaot_graph *step;
    check(megaaot_launcher(&rank, &size, NULL));
    require(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context),
            "no GPU");
    check(megaaot_communicator_from_file("id", rank, size, 0, &world));
    megaaot_bundle *bundle = load(argv[1], world);
    check(megaaot_find_graph(bundle, "step", &step));
    write_inputs(bundle, rank);
    puts("ready");
    while (is_well && getchar() != EOF) {
        is_well = megaaot_launch(step, NULL) == MEGAAOT_OK;
        if (!is_well) printf("error launch: %s\n", megaaot_last_error());
        puts("launched");
        if (is_well) is_well = report(bundle);
        if (!is_well && megaaot_communicator_check(world))
            printf("cause %s\n", megaaot_last_error());
        puts("ready");
    }
    megaaot_unload(bundle);
    megaaot_communicator_free(world);
    return !is_well;
}
