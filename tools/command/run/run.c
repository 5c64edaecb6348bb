// `megaaot run`: loads a bundle, launches one of its graphs, and prints its small outputs.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "tools/command/cli/output.h"
#include "tools/command/run/files.h"
#include "tools/command/run/stages.h"

enum { SHOWN_ELEMENTS_MAX = 8 };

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
    TRY(run_download(run, run->call->pool, tensor, &image));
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

static Status report(const Run *run, double seconds) {
    Json json = result_begin(run->call);
    Text text = {.pool = run->call->pool};
    text_format(&text, "loaded %s in %.2f ms, and ran %" PRId64 " step%s in %.2f ms\n",
                megaaot_bundle_key(run->bundle), run->load_seconds * 1e3, run->steps,
                plural((size_t)run->steps), seconds * 1e3);
    json_string(&json, "key", megaaot_bundle_key(run->bundle));
    json_value(&json, "steps", value_int(run->steps));
    json_value(&json, "load_ms", value_float(round(run->load_seconds * 1e6) / 1e3));
    json_value(&json, "run_ms", value_float(round(seconds * 1e6) / 1e3));
    json_begin_object(&json, "outputs");
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(run->bundle, i)); i++)
        TRY(report_output(run, tensor, &json, &text));
    json_end_object(&json);
    if (!run->call->json) fputs(text_string(&text), stdout);
    return result_print(run->call, &json);
}

static Status train(Run *run) {
    TRY(run_start(run));
    TRY(run_load(run));
    TRY(run_conclude(run, run_fill(run)));
    const double launched = clock_now();
    TRY(run_conclude(run, run_launch(run, run->graph, run->steps)));
    const double seconds = clock_now() - launched;
    TRY(run_write_files(run));
    return report(run, seconds);
}

static Status run_bundle(Invocation *call) {
    Run run = {.call = call, .steps = 1};
    const Status status = train(&run);
    run_end(&run);
    return status;
}

const Command run_command = {
    .name = "run",
    .operands = "LOCK|KEY",
    .summary = "Load a bundle on the GPU and launch one of its graphs",
    .details =
        "Every input needs a file, and so does a recording's state. Other tensors start as zeros.\n"
        "In the path of --in, --out and --state, %r is the rank.",
    .example = "megaaot run model.lock --set batch=64 --in x=x.npy --steps 10 --out w=w.npy",
    .options =
        (const Option[]){
            RUN_OPTIONS,
            {"steps", "N", .help = "how many times to launch it (1)"},
            {0},
        },
    .run = run_bundle,
};
