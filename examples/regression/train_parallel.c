// Trains the regression example on as many ranks as torchrun, mpirun or srun starts.
//
//     train_parallel LOCK ID_FILE PIXELS LABELS WEIGHTS [STEPS]
//
// LOCK comes from parallel.yaml. ID_FILE is a new file that all ranks can see. The other files are
// as for train.c; each rank takes an equal share of the samples, and rank 0 writes the weights.
#include <cuda.h>
#include <megaaot.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 64, CLASSES = 10 };

static int rank, size;

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "train_parallel, rank %d: %s %s\n", rank, what, detail);
    exit(1);
}

#define CUDA(call) ((call) == CUDA_SUCCESS ? (void)0 : fail(#call, "failed"))
#define MEGAAOT(call) ((call) == MEGAAOT_OK ? (void)0 : fail("megaaot:", megaaot_last_error()))

// Reads this rank's share of a file, and sets the number of samples in it.
static void *read_share(const char *path, long sample_bytes, long *samples) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END) != 0) fail("cannot read", path);
    *samples = ftell(file) / sample_bytes / size;
    const long bytes = *samples * sample_bytes;
    void *share = bytes > 0 ? malloc((size_t)bytes) : NULL;
    if (!share || fseek(file, rank * bytes, SEEK_SET) != 0 || !fread(share, (size_t)bytes, 1, file))
        fail("cannot read a share of", path);
    fclose(file);
    return share;
}

static void download(const megaaot_bundle *bundle, const char *name, void *to) {
    const megaaot_tensor *tensor;
    MEGAAOT(megaaot_find_tensor(bundle, name, &tensor));
    CUDA(cuMemcpyDtoH(to, (CUdeviceptr)tensor->data, tensor->bytes));
}

int main(int argc, char **argv) {
    if (argc != 6 && argc != 7)
        fail("usage:", "train_parallel LOCK ID_FILE PIXELS LABELS WEIGHTS [STEPS]");
    const long steps = argc == 7 ? strtol(argv[6], NULL, 10) : 200;

    int local_rank, gpus;
    CUcontext context;
    megaaot_communicator *world;
    MEGAAOT(megaaot_launcher(&rank, &size, &local_rank));
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&gpus));
    CUDA(cuDevicePrimaryCtxRetain(&context, local_rank % gpus));
    CUDA(cuCtxSetCurrent(context));
    MEGAAOT(megaaot_communicator_from_file(argv[2], rank, size, 0, &world));

    long batch, label_count;
    float *x = read_share(argv[3], FEATURES * sizeof *x, &batch);
    int32_t *labels = read_share(argv[4], sizeof *labels, &label_count);

    // All ranks load together. It is enough that one of them has the bundle in its cache.
    megaaot_request *request;
    megaaot_bundle *bundle;
    megaaot_graph *start, *step;
    megaaot_request_from_lock(argv[1], &request);
    megaaot_request_dim(request, "batch", batch);
    megaaot_request_communicator(request, "world", world);
    MEGAAOT(megaaot_load(request, &bundle));
    megaaot_request_free(request);
    MEGAAOT(megaaot_find_graph(bundle, "start", &start));
    MEGAAOT(megaaot_find_graph(bundle, "step", &step));

    float weights[CLASSES][FEATURES], rate = 0.5F, loss;
    MEGAAOT(megaaot_write_tensor(bundle, "x", x, (size_t)batch * FEATURES * sizeof *x, NULL));
    MEGAAOT(
        megaaot_write_tensor(bundle, "labels", labels, (size_t)label_count * sizeof *labels, NULL));
    MEGAAOT(megaaot_write_tensor(bundle, "rate", &rate, sizeof rate, NULL));
    MEGAAOT(megaaot_launch(start, NULL));
    for (long i = 0; i < steps; i++) MEGAAOT(megaaot_launch(step, NULL));

    // If a rank has died, the copies below would fail too, but this says why.
    MEGAAOT(megaaot_meet(world, NULL, 0));
    if (rank == 0) {
        download(bundle, "loss", &loss);
        download(bundle, "w", weights);
        printf("%ld steps on %d ranks: loss %.6f\n", steps, size, loss);
        FILE *out = fopen(argv[5], "wb");
        if (!out || !fwrite(weights, sizeof weights, 1, out) || fclose(out) != 0)
            fail("cannot write", argv[5]);
    }
    megaaot_unload(bundle);
    megaaot_communicator_free(world);
    free(x);
    free(labels);
    return 0;
}
