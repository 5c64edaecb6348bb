#include "examples/trainer/train.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "examples/trainer/checkpoint.h"
#include "examples/trainer/files.h"
#include "examples/trainer/options.h"
#include "examples/trainer/support.h"
#include "examples/trainer/tokens.h"

// The last twentieth of the tokens is held out.
enum { HELD_OUT_SHARE = 20, EVALUATION_BATCHES = 8 };

// A range of the file's tokens.
typedef struct {
    size_t first, count;
} Part;

typedef struct {
    const Model *model;
    Options options;
    Job job;
    Tokens tokens;
    Part training, held_out;
    size_t batch, sequence;
    int64_t vocabulary;
    int32_t *ids, *targets, *offsets;
    uint64_t seed;
} Trainer;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// SplitMix64's.
static uint64_t mix(uint64_t x) {
    x += UINT64_C(0x9e3779b97f4a7c15);
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

// Tells one run from another by a hash of its checkpoint's full path. It is 0 if there is no such
// file.
static uint64_t run_number(const Options *options) {
    char path[PATH_MAX];
    uint64_t number = 0;
    if (!options->checkpoint || !realpath(options->checkpoint, path)) return 0;
    for (const char *next = path; *next; next++) number = mix(number + (unsigned char)*next);
    return number;
}

static bool is_same_file(const char *one, const char *other) {
    struct stat a, b;
    return stat(one, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

// Refuses a checkpoint that would replace another run's, or that can't be written.
static void check_checkpoint(const Options *options) {
    if (!options->resume && access(options->checkpoint, F_OK) == 0)
        fail("%s exists; add --resume, or remove it", options->checkpoint);
    draft_check_writable(options->checkpoint);
}

static void prepare_folder(const Trainer *trainer) {
    const Options *options = &trainer->options;
    if (options->from && is_same_file(options->from, options->to))
        fail("--to would replace the model in --from; give it a new folder");
    if (mkdir(options->to, 0777) != 0 && errno != EEXIST)
        fail("cannot make %s: %s", options->to, strerror(errno));
    trainer->model->check_folder(&trainer->job, options->to,
                                 options->resume ? run_number(options) : 0);
}

static Job load(const Options *options) {
    Job job = {.lock = options->lock};
    int local_rank, gpus;
    CUcontext context;
    MEGAAOT(megaaot_launcher(&job.rank, &job.size, &local_rank));
    if (job.size > 1 && !options->id_file) fail("several ranks need --id-file");
    if (job.rank == 0 && options->checkpoint) check_checkpoint(options);
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&gpus));
    CUDA(cuDevicePrimaryCtxRetain(&context, local_rank % gpus));
    CUDA(cuCtxSetCurrent(context));
    if (job.size > 1)
        MEGAAOT(
            megaaot_communicator_from_file(options->id_file, job.rank, job.size, 0, &job.world));
    else
        MEGAAOT(megaaot_communicator_from_id(NULL, 0, 1, 0, &job.world));
    megaaot_request *request;
    megaaot_request_from_lock(options->lock, &request);
    if (options->batch) megaaot_request_dim(request, "batch", options->batch);
    megaaot_request_dim(request, "micro_batches", options->micro_batches);
    megaaot_request_communicator(request, "world", job.world);
    MEGAAOT(megaaot_load(request, &job.bundle));
    megaaot_request_free(request);
    return job;
}

static void split_tokens(Trainer *trainer) {
    const megaaot_tensor *ids = tensor_named(trainer->job.bundle, "ids");
    trainer->vocabulary = tensor_named(trainer->job.bundle, "tokens.half")->shape[0];
    if (trainer->options.end_token >= trainer->vocabulary)
        fail("--end-token is not in the model's vocabulary");
    trainer->batch = (size_t)ids->shape[0];
    trainer->sequence = (size_t)ids->shape[1];
    trainer->ids = allocate(ids->bytes);
    trainer->targets = allocate(ids->bytes);
    trainer->offsets = allocate(ids->bytes);
    const size_t count = trainer->tokens.count, window = trainer->sequence + 1,
                 share = count / HELD_OUT_SHARE, held = share > window ? share : window;
    if (count < 2 * window)
        fail("%s has %zu tokens, and this sequence length needs %zu", trainer->options.text, count,
             2 * window);
    trainer->training = (Part){0, count - held};
    trainer->held_out = (Part){count - held, held};
}

static void launch(const Trainer *trainer, const char *name) {
    megaaot_graph *graph;
    MEGAAOT(megaaot_find_graph(trainer->job.bundle, name, &graph));
    MEGAAOT(megaaot_launch(graph, NULL));
}

// Launches a graph on this rank's share of the job's batch `number`. That is a function of the seed
// and the number alone, so a checkpoint needn't say where in the text it was.
static void launch_on(const Trainer *trainer, const char *graph, Part part, long number) {
    const Job *job = &trainer->job;
    const size_t sequence = trainer->sequence, bytes = trainer->batch * sequence * sizeof(int32_t);
    const uint64_t first = (uint64_t)(number * job->size + job->rank) * trainer->batch;
    for (size_t row = 0, at = 0; row < trainer->batch; row++) {
        const size_t window =
            part.first + mix(mix(trainer->seed) + first + row) % (part.count - sequence);
        for (size_t i = window; i < window + sequence; i++, at++) {
            trainer->ids[at] = tokens_at(&trainer->tokens, i, trainer->vocabulary);
            trainer->targets[at] = tokens_at(&trainer->tokens, i + 1, trainer->vocabulary);
            const bool ends_document = trainer->ids[at] == trainer->options.end_token;
            trainer->offsets[at] = ends_document ? (int32_t)at + 1 : 0;
        }
    }
    upload(job->bundle, "ids", trainer->ids, bytes);
    upload(job->bundle, "targets", trainer->targets, bytes);
    if (trainer->options.end_token >= 0) upload(job->bundle, "offsets", trainer->offsets, bytes);
    launch(trainer, graph);
}

// Returns the steps that are already done.
static long start(Trainer *trainer) {
    int32_t step = 0;
    trainer->seed = (uint64_t)trainer->options.seed;
    if (trainer->options.resume) {
        checkpoint_restore(&trainer->job, trainer->model, trainer->options.checkpoint);
        download(trainer->job.bundle, "seed", &trainer->seed, sizeof trainer->seed);
        download(trainer->job.bundle, "step", &step, sizeof step);
    } else {
        // One seed gives every rank the same weights.
        upload(trainer->job.bundle, "seed", &trainer->seed, sizeof trainer->seed);
        if (trainer->options.from)
            trainer->model->read_folder(&trainer->job, trainer->options.from);
        else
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
    MEGAAOT(megaaot_meet(trainer->job.world, NULL, 0));
    download(trainer->job.bundle, "loss", &loss, sizeof loss);
    if (!isfinite(loss)) fail("the loss is %f; resume with a lower --rate", loss);
    return loss;
}

static void write_folder(const Trainer *trainer) {
    if (trainer->options.to && trainer->job.rank == 0)
        trainer->model->write_folder(&trainer->job, trainer->options.to, trainer->options.from,
                                     run_number(&trainer->options));
}

static void evaluate_and_save(const Trainer *trainer, long step) {
    double loss = 0;
    for (long i = 0; i < EVALUATION_BATCHES; i++) {
        launch_on(trainer, "eval", trainer->held_out, i);
        loss += read_loss(trainer) / EVALUATION_BATCHES;
    }
    const Options *options = &trainer->options;
    const Job *job = &trainer->job;
    if (job->rank == 0) printf("step %ld held-out loss %.6f\n", step, loss);
    if (options->checkpoint) checkpoint_save(job, trainer->model, options->checkpoint);
    write_folder(trainer);
}

static void take_steps(const Trainer *trainer, long done) {
    const Options *options = &trainer->options;
    double since = seconds();
    // A run that is resumed after its last step only writes the folder. Its earlier try may have
    // failed to, or had no --to.
    if (done >= options->stop) write_folder(trainer);
    for (long step = done + 1, reported = done; step <= options->stop; step++) {
        const float rate = rate_at(options, step);
        upload(trainer->job.bundle, "rate", &rate, sizeof rate);
        for (long i = 1; i <= options->micro_batches; i++)
            launch_on(trainer, i < options->micro_batches ? "accumulate" : "train",
                      trainer->training, (step - 1) * options->micro_batches + i - 1);
        const bool saves = step % options->save == 0 || step == options->stop;
        if (!saves && step != done + 1 && step % options->report) continue;
        const float loss = read_loss(trainer);
        if (trainer->job.rank == 0)
            printf("step %ld loss %.6f rate %.3g ms %.3f\n", step, loss, rate,
                   1e3 * (seconds() - since) / (double)(step - reported));
        if (saves) evaluate_and_save(trainer, step);
        since = seconds();
        reported = step;
    }
}

void train(const Model *model, int argc, char **argv) {
    const Options options = options_read(argc, argv);
    if (!model->read_folder && (options.from || options.to || options.end_token >= 0))
        fail("--from, --to and --end-token are not for this model; see --help");
    Trainer trainer = {.model = model,
                       .options = options,
                       .tokens = tokens_open(options.text, (size_t)options.token_bytes)};
    if (options.from && trainer.tokens.is_text)
        fail("the model in --from has its own tokens, and %s is text; tokenize it first, or if "
             "its bytes are the tokens, give --token-bytes 1",
             options.text);
    setvbuf(stdout, NULL, _IOLBF, 0);
    trainer.job = load(&options);
    if (options.to && trainer.job.rank == 0) prepare_folder(&trainer);
    split_tokens(&trainer);
    take_steps(&trainer, start(&trainer));
    MEGAAOT(megaaot_meet(trainer.job.world, NULL, 0));
    megaaot_unload(trainer.job.bundle);
    megaaot_communicator_free(trainer.job.world);
    free(trainer.ids);
    free(trainer.targets);
    free(trainer.offsets);
}
