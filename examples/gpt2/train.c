// Trains GPT-2 on the bytes of a text file, on one rank or on as many as torchrun, mpirun or srun
// starts. `train --help` lists its options, and docs/guide/gpt2.md is its manual.
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "examples/gpt2/checkpoint.h"
#include "examples/gpt2/options.h"
#include "examples/gpt2/support.h"

// The last twentieth of the text is held out.
enum { HELD_OUT_SHARE = 20, EVALUATION_BATCHES = 8, BYTE_VALUES = 256 };

typedef struct {
    const unsigned char *bytes;
    size_t size;
} Text;

typedef struct {
    Options options;
    int rank, size;
    megaaot_communicator *world;
    megaaot_bundle *bundle;
    Text training, held_out;
    size_t batch, sequence;
    int32_t *ids, *targets;
    uint64_t seed;
} Trainer;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static Text map_text(const char *path) {
    struct stat status;
    const int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &status) != 0) fail("cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(status.st_mode) || status.st_size == 0) fail("%s is empty, or not a file", path);
    const void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (bytes == MAP_FAILED) fail("cannot read %s: %s", path, strerror(errno));
    close(file);
    return (Text){bytes, (size_t)status.st_size};
}

static void load(Trainer *trainer) {
    const Options *options = &trainer->options;
    int local_rank, gpus;
    CUcontext context;
    MEGAAOT(megaaot_launcher(&trainer->rank, &trainer->size, &local_rank));
    if (trainer->size > 1 && !options->id_file) fail("several ranks need --id-file");
    if (trainer->rank == 0 && options->checkpoint && !options->resume &&
        access(options->checkpoint, F_OK) == 0)
        fail("%s exists; add --resume, or remove it", options->checkpoint);
    if (trainer->rank == 0 && options->checkpoint) checkpoint_check_writable(options->checkpoint);
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&gpus));
    CUDA(cuDevicePrimaryCtxRetain(&context, local_rank % gpus));
    CUDA(cuCtxSetCurrent(context));
    if (trainer->size > 1)
        MEGAAOT(megaaot_communicator_from_file(options->id_file, trainer->rank, trainer->size, 0,
                                               &trainer->world));
    else
        MEGAAOT(megaaot_communicator_from_id(NULL, 0, 1, 0, &trainer->world));
    megaaot_request *request;
    megaaot_request_from_lock(options->lock, &request);
    if (options->batch) megaaot_request_dim(request, "batch", options->batch);
    megaaot_request_dim(request, "micro_batches", options->micro_batches);
    megaaot_request_communicator(request, "world", trainer->world);
    MEGAAOT(megaaot_load(request, &trainer->bundle));
    megaaot_request_free(request);
}

static void split_text(Trainer *trainer, Text text) {
    const megaaot_tensor *ids, *tokens;
    MEGAAOT(megaaot_find_tensor(trainer->bundle, "ids", &ids));
    MEGAAOT(megaaot_find_tensor(trainer->bundle, "tokens.value", &tokens));
    if (tokens->shape[0] < BYTE_VALUES)
        fail("each byte is a token; build with a vocabulary of %d or more", BYTE_VALUES);
    trainer->batch = (size_t)ids->shape[0];
    trainer->sequence = (size_t)ids->shape[1];
    trainer->ids = allocate(ids->bytes);
    trainer->targets = allocate(ids->bytes);
    const size_t window = trainer->sequence + 1, share = text.size / HELD_OUT_SHARE,
                 held = share > window ? share : window;
    if (text.size < 2 * window)
        fail("%s has %zu bytes, and this sequence length needs %zu", trainer->options.text,
             text.size, 2 * window);
    trainer->training = (Text){text.bytes, text.size - held};
    trainer->held_out = (Text){text.bytes + text.size - held, held};
}

// SplitMix64's.
static uint64_t mix(uint64_t x) {
    x += UINT64_C(0x9e3779b97f4a7c15);
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

static void launch(const Trainer *trainer, const char *name) {
    megaaot_graph *graph;
    MEGAAOT(megaaot_find_graph(trainer->bundle, name, &graph));
    MEGAAOT(megaaot_launch(graph, NULL));
}

// Launches a graph on this rank's share of the job's batch `number`. That is a function of the seed
// and the number alone, so a checkpoint needn't say where in the text it was.
static void launch_on(const Trainer *trainer, const char *graph, Text text, long number) {
    const size_t sequence = trainer->sequence, bytes = trainer->batch * sequence * sizeof(int32_t);
    const uint64_t first = (uint64_t)(number * trainer->size + trainer->rank) * trainer->batch;
    for (size_t row = 0; row < trainer->batch; row++) {
        const unsigned char *window =
            text.bytes + mix(mix(trainer->seed) + first + row) % (text.size - sequence);
        for (size_t i = 0; i < sequence; i++) {
            trainer->ids[row * sequence + i] = window[i];
            trainer->targets[row * sequence + i] = window[i + 1];
        }
    }
    upload(trainer->bundle, "ids", trainer->ids, bytes);
    upload(trainer->bundle, "targets", trainer->targets, bytes);
    launch(trainer, graph);
}

// Returns the steps that are already done.
static long start(Trainer *trainer) {
    int32_t step = 0;
    trainer->seed = (uint64_t)trainer->options.seed;
    if (trainer->options.resume) {
        checkpoint_restore(trainer->bundle, trainer->options.checkpoint);
        download(trainer->bundle, "seed", &trainer->seed, sizeof trainer->seed);
        download(trainer->bundle, "step", &step, sizeof step);
    } else {
        // One seed gives every rank the same weights.
        upload(trainer->bundle, "seed", &trainer->seed, sizeof trainer->seed);
        launch(trainer, "init");
    }
    return step;
}

// Steps count from 1.
static float rate_at(const Options *options, long step) {
    if (step <= options->warmup)
        return (float)(options->rate * (double)step / (double)options->warmup);
    const double done =
        (double)(step - options->warmup) / (double)(options->steps - options->warmup);
    return (float)(options->rate * (0.55 + 0.45 * cos(M_PI * done)));
}

// If another rank has died, the copy would fail too, but the meeting says why.
static float read_loss(const Trainer *trainer) {
    float loss;
    MEGAAOT(megaaot_meet(trainer->world, NULL, 0));
    download(trainer->bundle, "loss", &loss, sizeof loss);
    if (!isfinite(loss)) fail("the loss is %f; resume with a lower --rate", loss);
    return loss;
}

static void evaluate_and_save(const Trainer *trainer, long step) {
    double loss = 0;
    for (long i = 0; i < EVALUATION_BATCHES; i++) {
        launch_on(trainer, "eval", trainer->held_out, i);
        loss += read_loss(trainer) / EVALUATION_BATCHES;
    }
    if (trainer->rank != 0) return;
    printf("step %ld held-out loss %.6f\n", step, loss);
    if (trainer->options.checkpoint) checkpoint_save(trainer->bundle, trainer->options.checkpoint);
}

static void train(const Trainer *trainer, long done) {
    const Options *options = &trainer->options;
    double since = seconds();
    for (long step = done + 1, reported = done; step <= options->stop; step++) {
        const float rate = rate_at(options, step);
        upload(trainer->bundle, "rate", &rate, sizeof rate);
        for (long i = 1; i <= options->micro_batches; i++)
            launch_on(trainer, i < options->micro_batches ? "accumulate" : "train",
                      trainer->training, (step - 1) * options->micro_batches + i - 1);
        const bool saves = step % options->save == 0 || step == options->stop;
        if (!saves && step != done + 1 && step % options->report) continue;
        const float loss = read_loss(trainer);
        if (trainer->rank == 0)
            printf("step %ld loss %.6f rate %.3g ms %.3f\n", step, loss, rate,
                   1e3 * (seconds() - since) / (double)(step - reported));
        if (saves) evaluate_and_save(trainer, step);
        since = seconds();
        reported = step;
    }
}

int main(int argc, char **argv) {
    Trainer trainer = {.options = options_read(argc, argv)};
    const Text text = map_text(trainer.options.text);
    setvbuf(stdout, NULL, _IOLBF, 0);
    load(&trainer);
    split_text(&trainer, text);
    train(&trainer, start(&trainer));
    MEGAAOT(megaaot_meet(trainer.world, NULL, 0));
    megaaot_unload(trainer.bundle);
    megaaot_communicator_free(trainer.world);
    free(trainer.ids);
    free(trainer.targets);
    return 0;
}
