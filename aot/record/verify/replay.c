#include "aot/record/verify/replay.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "aot/record/verify/misses.h"
#include "base/clock.h"
#include "base/codec.h"
#include "base/file.h"
#include "megaaot.h"

// The descriptors that the child is given.
enum { FIRST_FILE = 3 };
enum { FILE_JOB, FILE_REPORT, FILE_STATE, FILE_INPUTS, FILE_RESULT, FILE_COUNT };

// The child writes its outcome here, since its exit code is lost if the trainer ignores SIGCHLD.
typedef struct {
    char version[16];
    bool is_done;
    SavedFailure failure;
} Report;

static void code_cut_tensor(Codec *codec, CutTensor *tensor) {
    codec_string(codec, &tensor->name);
    codec_u32(codec, &tensor->type);
    codec_u64(codec, &tensor->address);
    codec_u64(codec, &tensor->bytes);
}

static void code_cut(Codec *codec, Cut *cut) {
    codec_string(codec, &cut->graph);
    codec_u32(codec, &cut->position);
    CODEC_LIST(codec, cut->tensors, cut->tensor_count, code_cut_tensor);
}

static void code_job(Codec *codec, ReplayJob *job) {
    codec_raw(codec, &job->key, sizeof job->key);
    CODEC_LIST(codec, job->parts, job->part_count, codec_bytes);
    CODEC_LIST(codec, job->graphs, job->graph_count, codec_string);
    CODEC_LIST(codec, job->cuts, job->cut_count, code_cut);
    codec_u32(codec, &job->trial_count);
    codec_u32(codec, &job->ordinal);
}

static Status find_command(Pool *pool, const Settings *settings, const char **command) {
    Dl_info library;
    *command = settings_get(settings, SETTING_COMMAND);
    if (*command) return STATUS_OK;
    if (dladdr((void *)replay_serve, &library))
        NEED(*command = path_join(pool, path_directory(pool, library.dli_fname), "../bin/megaaot"));
    if (!*command || !file_is_regular(*command)) *command = "megaaot";
    return STATUS_OK;
}

static Status spawn(const char *command, const MemoryFile *const *files, pid_t *child) {
    posix_spawn_file_actions_t actions;
    if (posix_spawn_file_actions_init(&actions)) return NO_MEMORY();
    // Copies above the child's numbers, so that handing one over can't close another.
    int copies[FILE_COUNT], error = 0;
    for (int i = 0; i < FILE_COUNT; i++) {
        copies[i] = fcntl(files[i]->descriptor, F_DUPFD_CLOEXEC, FIRST_FILE + FILE_COUNT);
        if (!error)
            error = copies[i] < 0
                        ? errno
                        : posix_spawn_file_actions_adddup2(&actions, copies[i], FIRST_FILE + i);
    }
    if (!error)
        error = posix_spawnp(child, command, &actions, NULL,
                             (char *[]){(char *)command, "replay", NULL}, environ);
    for (int i = 0; i < FILE_COUNT; i++)
        if (copies[i] >= 0) close(copies[i]);
    posix_spawn_file_actions_destroy(&actions);
    if (!error) return STATUS_OK;
    failure_set(error, "cannot start %s to verify the recording", command);
    failure_append("; put the megaaot command on PATH, or name it in MEGAAOT_COMMAND");
    return STATUS_ENVIRONMENT;
}

static bool is_fault(int number) {
    return number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE ||
           number == SIGABRT || number == SIGTRAP;
}

static Status await(pid_t child, const char *command, const Report *report, double time_limit,
                    bool *was_stopped) {
    const double deadline = clock_now() + time_limit;
    int ended = 0;
    for (pid_t got; (got = waitpid(child, &ended, WNOHANG)) == 0 || (got < 0 && errno == EINTR);
         clock_sleep(0.005)) {
        if (clock_now() < deadline) continue;
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
        return FAILURE(STATUS_INVALID,
                       "it was still running after %.0f s, as when a kernel waits on memory that "
                       "nothing in the graph sets",
                       time_limit);
    }
    if (report->is_done) return failure_restore(&report->failure);
    *was_stopped = WIFSIGNALED(ended) && !is_fault(WTERMSIG(ended));
    if (*was_stopped)
        return FAILURE(STATUS_ENVIRONMENT,
                       "%s was stopped by signal %d; if nobody stopped it, check that the host has "
                       "memory to spare",
                       command, WTERMSIG(ended));
    return FAILURE(STATUS_ENVIRONMENT,
                   "%s ended with %s %d before it had verified the recording; check that it is "
                   "megaaot " MEGAAOT_VERSION ", and that the host has memory to spare",
                   command, WIFSIGNALED(ended) ? "signal" : "code",
                   WIFSIGNALED(ended) ? WTERMSIG(ended) : WEXITSTATUS(ended));
}

Status replay_in_child(Pool *pool, const Settings *settings, ReplayJob job, ReplayFiles files,
                       double time_limit, bool *was_stopped) {
    const char *command;
    Bytes encoded;
    Codec codec = codec_writer(pool);
    code_job(&codec, &job);
    TRY(codec_written(&codec, &encoded));
    TRY(find_command(pool, settings, &command));
    __attribute__((cleanup(memory_file_free))) MemoryFile given = {0}, report = {0};
    pid_t child = 0;
    TRY(memory_file_create(encoded.size, &given));
    TRY(memory_file_create(sizeof(Report), &report));
    memcpy(given.data, encoded.data, encoded.size);
    memcpy(report.data, MEGAAOT_VERSION, sizeof MEGAAOT_VERSION);
    TRY(spawn(command,
              (const MemoryFile *[]){&given, &report, files.state, files.inputs, files.result},
              &child));
    return await(child, command, (const Report *)report.data, time_limit, was_stopped);
}

// Each graph is launched in pieces, from one cut or stop to the next.
static Status split_at_cuts(Pool *pool, const ReplayJob *job, Program *program) {
    for (size_t graph = 0; graph < program->plan->graph_count; graph++) {
        uint32_t *positions = NULL;
        size_t count = 0;
        for (size_t i = 0; i < job->cut_count; i++)
            if (strcmp(job->cuts[i].graph, program->plan->graphs[graph].name) == 0)
                APPEND(pool, positions, count, job->cuts[i].position);
        TRY(program_split(pool, program, graph, positions, count));
    }
    return STATUS_OK;
}

static Status launch(void *context, Trial *trial, size_t index) {
    (void)index;
    ReplayCall call;
    TRY(replay_call_start(context, trial, &call));
    for (const Cut *cut; (cut = trial_next_cut(trial));) {
        TRY(replay_call_run_to(&call, cut->position));
        TRY(trial_cut(trial, cut));
    }
    return replay_call_run_to(&call, call.graph->planned->node_count);
}

// Refuses a graph that writes a constant. That would be state which no checkpoint holds.
static Status check_constants(Pool *pool, const Program *program) {
    for (size_t i = 0; i < program->plan->constant_count; i++) {
        const Constant *constant = &program->plan->constants[i];
        const Region *region = &program->plan->regions[constant->address.index];
        uint8_t *held;
        NEW(pool, held, constant->bytes.size);
        TRY(CUDA(&program->device.driver, cuMemcpyDtoH, held,
                 memory_address(&program->memory, constant->address), constant->bytes.size));
        if (bytes_equal(constant->bytes, (Bytes){held, constant->bytes.size})) continue;
        if (region->kind == REGION_GLOBAL)
            return FAILURE(STATUS_INVALID,
                           "it changes the module variable '%s'; keep that value in a state tensor",
                           region->symbol);
        return FAILURE(STATUS_INVALID,
                       "it changes a tensor of %zu bytes that was made during the warm-up; make "
                       "that tensor first, as part of the state",
                       constant->bytes.size);
    }
    return STATUS_OK;
}

static Status replay(Pool *pool, const MemoryFile *files, Bundle *bundle, Program *program) {
    ReplayJob job = {0};
    Device device;
    Codec codec = codec_reader(pool, (Bytes){files[FILE_JOB].data, files[FILE_JOB].size});
    code_job(&codec, &job);
    TRY(codec_read_all(&codec));
    // The driver wants a module's image aligned.
    for (size_t i = 0; i < job.part_count; i++)
        NEED(job.parts[i].data = pool_copy(pool, job.parts[i].data, job.parts[i].size));
    TRY(bundle_open(pool, job.key, job.parts, job.part_count, bundle));
    TRY(device_start(&device, (int)job.ordinal));
    // The plain step ran the stand-ins too.
    TRY(program_prepare(pool, &device, bundle, NULL, 0,
                        &(Communicators){.missing = MISSING_STANDS_IN}, program));
    TRY(split_at_cuts(pool, &job, program));
    TRY(program_build(program));
    Trial trial = {.device = &device,
                   .plan = &bundle->plan,
                   .graphs = job.graphs,
                   .cuts = job.cuts,
                   .cut_count = job.cut_count,
                   .initial_state = files[FILE_STATE].data,
                   .inputs = files[FILE_INPUTS].data,
                   .scratch_bytes = program->memory.arena->scratch.bytes};
    Status status = trial_open(pool, &trial);
    program->has_seed = true;
    program->seed = TRIAL_SEED;
    if (!status) status = misses_check(program, &trial);
    for (size_t i = 0; i < job.trial_count && !status; i++) {
        program->offset = 0;
        status = trial_run(&trial, launch, program, false,
                           (Summary *)files[FILE_RESULT].data + i * trial.item_count);
    }
    trial_close(&trial);
    TRY(status);
    return check_constants(pool, program);
}

Status replay_serve(Pool *pool) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    MemoryFile files[FILE_COUNT] = {{0}};
    for (int i = 0; i < FILE_COUNT; i++)
        if (memory_file_open(FIRST_FILE + i, &files[i]))
            return FAILURE(STATUS_INVALID, "`megaaot replay` is only for the recorder to start");
    Report *report = (Report *)files[FILE_REPORT].data;
    if (files[FILE_REPORT].size != sizeof *report ||
        strncmp(report->version, MEGAAOT_VERSION, sizeof report->version) != 0)
        return FAILURE(STATUS_ENVIRONMENT, "this is megaaot " MEGAAOT_VERSION
                                           ", and the recorder is of another version");
    Bundle bundle;
    Program program = {0};
    failure_save(&report->failure, replay(pool, files, &bundle, &program));
    report->is_done = true;
    program_unload(&program);
    return STATUS_OK;
}
