// Trains a step that was recorded in PyTorch, with no Python and no PyTorch.
//
//     train LOCK DIR [STEPS]
//
// DIR holds a file of raw bytes for each input and each tensor of the state, as record.py saves
// them.
#include <cuda.h>
#include <megaaot.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "train: %s\n", what);
    exit(1);
}

static void check(megaaot_status status) { require(status == MEGAAOT_OK, megaaot_last_error()); }

// A tensor that has no file is left unwritten, and the launch then names it.
static void write_from_file(megaaot_bundle *bundle, const megaaot_tensor *tensor,
                            const char *folder) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, tensor->name);
    FILE *file = fopen(path, "rb");
    if (!file) return;
    char *data = malloc(tensor->bytes + 1);
    require(data != NULL, "out of memory");
    const size_t bytes = fread(data, 1, tensor->bytes + 1, file);
    check(megaaot_write_tensor(bundle, tensor->name, data, bytes, NULL));
    require(cuStreamSynchronize(NULL) == CUDA_SUCCESS, "a copy failed");
    free(data);
    fclose(file);
}

int main(int argc, char **argv) {
    require(argc == 3 || argc == 4, "usage: train LOCK DIR [STEPS]");
    const long steps = argc == 4 ? strtol(argv[3], NULL, 10) : 10;
    CUcontext context;
    require(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context),
            "no GPU");

    megaaot_request *request;
    megaaot_bundle *bundle;
    megaaot_graph *step;
    const megaaot_tensor *tensor, *output;
    megaaot_request_from_lock(argv[1], &request);
    check(megaaot_load(request, &bundle));
    megaaot_request_free(request);
    check(megaaot_find_graph(bundle, "step", &step));
    check(megaaot_find_tensor(bundle, "output", &output));

    for (size_t i = 0; (tensor = megaaot_tensor_at(bundle, i)); i++)
        if (strcmp(tensor->role, "output") != 0) write_from_file(bundle, tensor, argv[2]);
    megaaot_set_random(bundle, 0, 0);

    for (long i = 0; i < steps; i++) {
        float loss = 0;
        check(megaaot_launch(step, NULL));
        require(!cuMemcpyDtoH(&loss, (CUdeviceptr)output->data, sizeof loss), "the step failed");
        printf("step %ld: loss %.5f\n", i, loss);
    }
    megaaot_unload(bundle);
    return 0;
}
