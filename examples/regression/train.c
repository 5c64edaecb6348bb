// Trains the regression example from its bundle, with the trainer's own memory and stream.
//
//     train LOCK PIXELS LABELS WEIGHTS [STEPS]
//
// PIXELS holds 64 float32 for each sample and LABELS one int32, as NumPy's tofile writes them. The
// trained weights are written to WEIGHTS in the same way.
#include <cuda.h>
#include <megaaot.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FEATURES = 64, CLASSES = 10 };

static void require(int holds, const char *what, const char *detail) {
    if (holds) return;
    fprintf(stderr, "train: %s %s\n", what, detail);
    exit(1);
}

#define CUDA(call) require((call) == CUDA_SUCCESS, #call, "failed")

static void check(megaaot_status status) {
    require(status == MEGAAOT_OK, "megaaot:", megaaot_last_error());
}

static CUdeviceptr upload(const void *data, size_t bytes) {
    CUdeviceptr device;
    CUDA(cuMemAlloc(&device, bytes));
    CUDA(cuMemcpyHtoD(device, data, bytes));
    return device;
}

static CUdeviceptr upload_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0 && ftell(file) > 0, "cannot read", path);
    *bytes = (size_t)ftell(file);
    void *data = malloc(*bytes);
    require(data && fseek(file, 0, SEEK_SET) == 0 && fread(data, *bytes, 1, file) == 1,
            "cannot read", path);
    const CUdeviceptr device = upload(data, *bytes);
    free(data);
    fclose(file);
    return device;
}

static double milliseconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
    require(argc == 5 || argc == 6, "usage:", "train LOCK PIXELS LABELS WEIGHTS [STEPS]");
    const long steps = argc == 6 ? strtol(argv[5], NULL, 10) : 200;

    CUcontext context;
    CUstream stream;
    CUDA(cuInit(0));
    CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CUDA(cuCtxSetCurrent(context));
    CUDA(cuStreamCreate(&stream, CU_STREAM_DEFAULT));

    float weights[CLASSES][FEATURES] = {{0}}, rate = 0.5F, loss;
    size_t pixel_bytes, label_bytes;
    const CUdeviceptr x = upload_file(argv[2], &pixel_bytes),
                      labels = upload_file(argv[3], &label_bytes);
    const CUdeviceptr w = upload(weights, sizeof weights), device_rate = upload(&rate, sizeof rate);

    // A request remembers a failure, so only the load needs checking.
    const double start = milliseconds();
    megaaot_request *request;
    megaaot_bundle *bundle;
    megaaot_graph *step;
    const megaaot_tensor *device_loss;
    megaaot_request_from_lock(argv[1], &request);
    megaaot_request_dim(request, "batch", (int64_t)(label_bytes / sizeof(int32_t)));
    megaaot_request_bind(request, "x", (void *)x, pixel_bytes);
    megaaot_request_bind(request, "labels", (void *)labels, label_bytes);
    megaaot_request_bind(request, "rate", (void *)device_rate, sizeof rate);
    megaaot_request_bind(request, "w", (void *)w, sizeof weights);
    check(megaaot_load(request, &bundle));
    megaaot_request_free(request);
    check(megaaot_find_graph(bundle, "step", &step));
    check(megaaot_find_tensor(bundle, "loss", &device_loss));
    printf("ready to launch in %.2f ms\n", milliseconds() - start);

    for (long i = 1; i <= steps; i++) {
        check(megaaot_launch(step, stream));
        if (i > 1 && i % 50 != 0) continue;
        CUDA(cuStreamSynchronize(stream));
        CUDA(cuMemcpyDtoH(&loss, (CUdeviceptr)device_loss->data, sizeof loss));
        printf("step %ld: loss %.6f\n", i, loss);
    }

    CUDA(cuStreamSynchronize(stream));
    CUDA(cuMemcpyDtoH(weights, w, sizeof weights));
    FILE *out = fopen(argv[4], "wb");
    require(out && fwrite(weights, sizeof weights, 1, out) == 1 && fclose(out) == 0, "cannot write",
            argv[4]);
    megaaot_unload(bundle);
    return 0;
}
