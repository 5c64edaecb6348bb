// megaaot run
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/launcher.h"
#include "loader/load.h"
#include "tools/command/npy.h"
#include "tools/command/output.h"
#include "tools/command/selection.h"

enum { SHOWN_ELEMENTS_MAX = 8 };

typedef struct {
    const char *name, *path;
    const megaaot_tensor *tensor;
} Transfer;

typedef struct {
    Transfer *items;
    size_t count;
} Transfers;

typedef struct {
    const Invocation *call;
    Device device;
    Place place;
    megaaot_communicator *communicator;
    megaaot_request *request;
    megaaot_bundle *bundle;
    Transfers inputs, outputs;
    int64_t steps, seed;
    double load_seconds, run_seconds;
} Run;

static bool has_transfer(const Transfers *transfers, const char *name) {
    for (size_t i = 0; i < transfers->count; i++)
        if (strcmp(transfers->items[i].name, name) == 0) return true;
    return false;
}

// Files are checked now, so that a typing error doesn't cost a whole run.
static Status read_transfers(const Run *run, const char *option, Transfers *transfers) {
    const Invocation *call = run->call;
    const bool is_input = strcmp(option, "in") == 0;
    for (size_t i = 0; option_at(call, option, i); i++) {
        Transfer transfer = {0};
        TRY(assignment_split(call->pool, option_at(call, option, i), &transfer.name,
                             &transfer.path));
        TRY(rank_expand(call->pool, transfer.path, run->place.rank, &transfer.path));
        if (is_input && has_transfer(transfers, transfer.name))
            return FAILURE(STATUS_INVALID, "'%s' is given twice", transfer.name);
        const char *checked = is_input || access(transfer.path, F_OK) == 0
                                  ? transfer.path
                                  : path_directory(call->pool, transfer.path);
        NEED(checked);
        if (access(checked, is_input ? R_OK : W_OK) != 0)
            return (failure_set(errno, "cannot %s %s", is_input ? "read" : "write", transfer.path),
                    STATUS_INVALID);
        APPEND(call->pool, transfers->items, transfers->count, transfer);
    }
    return STATUS_OK;
}

static Status find_tensors(const Run *run, const char *option, Transfers *transfers) {
    for (size_t i = 0; i < transfers->count; i++)
        TRY(about_option(option, (Status)megaaot_find_tensor(run->bundle, transfers->items[i].name,
                                                             &transfers->items[i].tensor)));
    return STATUS_OK;
}

// A recording has hundreds of tensors in its state, so they can come as a directory.
static Status add_state_files(Run *run) {
    const char *directory;
    TRY(rank_expand(run->call->pool, option_value(run->call, "state"), run->place.rank,
                    &directory));
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(run->bundle, i)); i++) {
        const int role = name_index(role_names, tensor->role);
        if ((role != ROLE_PARAMETER && role != ROLE_STATE) ||
            has_transfer(&run->inputs, tensor->name))
            continue;
        if (!directory && run->bundle->program.memory.arena)
            return FAILURE(STATUS_INVALID,
                           "a recording holds no weights, and '%s' has no value; give --state DIR, "
                           "with a NAME.npy for each parameter and state tensor",
                           tensor->name);
        if (!directory) continue;
        const char *path = pool_format(run->call->pool, "%s/%s.npy", directory, tensor->name);
        NEED(path);
        if (!file_is_regular(path))
            return FAILURE(STATUS_INVALID,
                           "--state: there is no %s; save that tensor there, or give it with --in",
                           path);
        APPEND(run->call->pool, run->inputs.items, run->inputs.count,
               (Transfer){tensor->name, path, tensor});
    }
    return STATUS_OK;
}

// Training on inputs that are all zeros would look as if it worked.
static Status check_inputs_given(const Run *run) {
    Text missing = {.pool = run->call->pool};
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(run->bundle, i)); i++)
        if (strcmp(tensor->role, role_names[ROLE_INPUT]) == 0 &&
            !has_transfer(&run->inputs, tensor->name))
            text_format(&missing, " --in %s=FILE.npy", tensor->name);
    return missing.size || missing.failed
               ? FAILURE(STATUS_INVALID, "every input needs a file; add%s", text_string(&missing))
               : STATUS_OK;
}

static Status download(const Run *run, Pool *pool, const megaaot_tensor *tensor, uint8_t **image) {
    NEW(pool, *image, tensor->bytes);
    return CUDA(&run->device.driver, cuMemcpyDtoH, *image, (CUdeviceptr)tensor->data,
                tensor->bytes);
}

static Status load_file(const Run *run, Pool *pool, const Transfer *transfer) {
    const megaaot_tensor *tensor = transfer->tensor;
    Bytes file;
    uint8_t *image;
    TRY(file_read(pool, transfer->path, SIZE_MAX, &file));
    // What lies between a strided tensor's elements must stay as it is.
    TRY(download(run, pool, tensor, &image));
    const Status status = npy_decode(pool, file, tensor, image);
    if (status) failure_prefix("%s: ", transfer->path);
    TRY(status);
    TRY((Status)megaaot_write_tensor(run->bundle, tensor->name, image, tensor->bytes, NULL));
    return device_synchronise(&run->device);
}

static Status save_file(const Run *run, Pool *pool, const Transfer *transfer) {
    Bytes file;
    uint8_t *image;
    TRY(download(run, pool, transfer->tensor, &image));
    TRY(npy_encode(pool, transfer->tensor, image, &file));
    return file_replace(transfer->path, file);
}

static Status transfer_all(const Run *run, const Transfers *transfers,
                           Status (*move)(const Run *, Pool *, const Transfer *)) {
    Status status = STATUS_OK;
    for (size_t i = 0; i < transfers->count && !status; i++) {
        Pool pool = {0};
        status = move(run, &pool, &transfers->items[i]);
        pool_free(&pool);
    }
    return status;
}

// Only the types that a loss or a count comes in.
static bool read_element(const megaaot_tensor *tensor, const uint8_t *at, Value *value) {
    union {
        float f32;
        double f64;
        int32_t i32;
        int64_t i64;
    } element;
    const int type = name_index(type_names, tensor->type);
    if (type != TYPE_F32 && type != TYPE_F64 && type != TYPE_I32 && type != TYPE_I64) return false;
    memcpy(&element, at, type_size((uint32_t)type));
    if (type == TYPE_F32 || type == TYPE_F64)
        *value = value_float(type == TYPE_F32 ? element.f32 : element.f64);
    else
        *value = value_int(type == TYPE_I32 ? element.i32 : element.i64);
    return true;
}

static Status report_output(const Run *run, const megaaot_tensor *tensor, Json *json, Text *text) {
    const size_t size = type_size((uint32_t)name_index(type_names, tensor->type)),
                 count = tensor->bytes / size;
    uint8_t *image;
    Value value;
    if (strcmp(tensor->role, role_names[ROLE_OUTPUT]) != 0 || count == 0 ||
        count > SHOWN_ELEMENTS_MAX)
        return STATUS_OK;
    TRY(download(run, run->call->pool, tensor, &image));
    if (!read_element(tensor, image, &value)) return STATUS_OK;
    json_begin_array(json, tensor->name);
    text_format(text, "%s =", tensor->name);
    for (size_t i = 0; i < count && read_element(tensor, image + i * size, &value); i++) {
        json_value(json, NULL, value);
        if (value.type == VALUE_FLOAT)
            text_format(text, " %.7g", value.real);
        else
            text_format(text, " %" PRId64, value.integer);
    }
    json_end_array(json);
    text_add(text, "\n");
    return STATUS_OK;
}

static Status report(const Run *run) {
    Json json = {.text = {.pool = run->call->pool}};
    Text text = {.pool = run->call->pool};
    text_format(&text, "loaded %s in %.2f ms, and ran %" PRId64 " step%s in %.2f ms\n",
                megaaot_bundle_key(run->bundle), run->load_seconds * 1e3, run->steps,
                plural((size_t)run->steps), run->run_seconds * 1e3);
    json_begin_object(&json, NULL);
    json_string(&json, "key", megaaot_bundle_key(run->bundle));
    json_value(&json, "steps", value_int(run->steps));
    json_value(&json, "load_ms", value_float(round(run->load_seconds * 1e6) / 1e3));
    json_value(&json, "run_ms", value_float(round(run->run_seconds * 1e6) / 1e3));
    json_begin_object(&json, "outputs");
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(run->bundle, i)); i++)
        TRY(report_output(run, tensor, &json, &text));
    json_end_object(&json);
    json_end_object(&json);
    if (run->call->json) return print_json(&json);
    fputs(text_string(&text), stdout);
    return STATUS_OK;
}

static Status read_options(Run *run) {
    const Invocation *call = run->call;
    TRY(option_integer(call, "steps", 0, INT64_MAX, &run->steps));
    TRY(option_integer(call, "seed", 0, INT64_MAX, &run->seed));
    TRY(about_option("in", read_transfers(run, "in", &run->inputs)));
    return about_option("out", read_transfers(run, "out", &run->outputs));
}

// A process that a launcher started stands alone only if its bundle has no collectives.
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
    run->request->communicators.is_alone = is_only_rank;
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

// One rank's failure is every rank's, so that none waits for it and none saves what it has.
static Status conclude_together(const Run *run, Status status) {
    if (!run->communicator) return status;
    SavedFailure own;
    failure_save(&own, status);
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
    return conclude_together(run, ask_as_rank(run));
}

static Status fill_tensors(Run *run, megaaot_graph **graph) {
    TRY(about_option(
        "graph", (Status)megaaot_find_graph(run->bundle, option_value(run->call, "graph"), graph)));
    TRY(find_tensors(run, "in", &run->inputs));
    TRY(find_tensors(run, "out", &run->outputs));
    TRY(add_state_files(run));
    if (run->steps) TRY(check_inputs_given(run));
    megaaot_set_random(run->bundle, (uint64_t)run->seed, 0);
    return transfer_all(run, &run->inputs, load_file);
}

static Status train(Run *run) {
    const char *id_file = option_value(run->call, "id-file");
    megaaot_graph *graph = NULL;
    TRY(id_file ? start_rank(run, id_file) : start_alone(run));
    const double start = clock_now();
    TRY((Status)megaaot_load(run->request, &run->bundle));
    run->load_seconds = clock_now() - start;
    TRY(conclude_together(run, fill_tensors(run, &graph)));
    const double launched = clock_now();
    for (int64_t step = 0; step < run->steps; step++) TRY((Status)megaaot_launch(graph, NULL));
    TRY(conclude_together(run, device_synchronise(&run->device)));
    run->run_seconds = clock_now() - launched;
    TRY(transfer_all(run, &run->outputs, save_file));
    return report(run);
}

static Status run_bundle(Invocation *call) {
    Run run = {.call = call, .steps = 1};
    const Status status = train(&run);
    megaaot_unload(run.bundle);
    megaaot_request_free(run.request);
    megaaot_communicator_free(run.communicator);
    return status;
}

const Command run_command = {
    .name = "run",
    .operands = "LOCK|KEY",
    .summary = "Load a bundle on the GPU and launch one of its graphs",
    .details =
        "Every input needs a file, and so does a recording's state. Other tensors start as zeros.\n"
        "In the path of --in, --out and --state, %r is the rank.",
    .least_operands = 1,
    .most_operands = 1,
    .options =
        (const Option[]){
            SET_OPTION,
            {.name = "graph", .value = "NAME", .help = "which graph, if there are several"},
            {.name = "steps", .value = "N", .help = "how many times to launch it (1)"},
            {.name = "in",
             .value = "NAME=FILE",
             .help = "fill a tensor from a .npy file first",
             .repeats = true},
            {.name = "state",
             .value = "DIR",
             .help = "fill each parameter and state tensor from DIR/NAME.npy"},
            {.name = "seed", .value = "N", .help = "for a recording's random numbers (0)"},
            {.name = "out",
             .value = "NAME=FILE",
             .help = "save a tensor to a .npy file afterwards",
             .repeats = true},
            {.name = "id-file",
             .value = "FILE",
             .help = "run as one of a launcher's ranks, which meet through this new file"},
            {.name = "communicator",
             .value = "NAME",
             .help = "what the bundle calls those ranks (world)",
             .repeats = true},
            {0},
        },
    .run = run_bundle,
};
