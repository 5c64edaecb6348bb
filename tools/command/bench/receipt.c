#include "tools/command/bench/receipt.h"

#include <math.h>
#include <string.h>

const char *receipt_unmet(Pool *pool, const Receipt *receipt) {
    Text text = {.pool = pool};
    const char *graphs = receipt->observed_graphs ? receipt->observed_graphs : "unknown";
    if (strcmp(graphs, receipt->requested_graphs) != 0)
        text_format(&text, "; the graph mode was %s, not %s", graphs, receipt->requested_graphs);
    for (size_t i = 0; i < receipt->kernel_count; i++)
        if (!receipt->kernels[i].runs)
            text_format(&text, "; no kernel named '%s' ran", receipt->kernels[i].pattern);
    for (size_t i = 0; i < receipt->compiler_count; i++)
        text_format(&text, "; the compiler '%s' was used", receipt->compilers[i]);
    if (receipt->compiled_while_timed) text_add(&text, "; it compiled during the timed steps");
    return text_string(&text) + (text.size && !text.failed ? 2 : 0);
}

static void write_number(Json *json, const char *name, double number) {
    json_value(json, name, value_rounded(number));
}

static void write_phases(Json *json, const char *name, Phases phases) {
    json_begin_object(json, name);
    for (size_t i = 0; i < phases.count; i++)
        write_number(json, phases.items[i].name, phases.items[i].milliseconds);
    json_end_object(json);
}

static void begin(Json *json, const char *label, const char *status) {
    json_begin_object(json, NULL);
    json_count(json, "receipt", RECEIPT_VERSION);
    json_string(json, "label", label);
    json_string(json, "status", status);
}

static void write_work(Json *json, const Receipt *receipt) {
    const Identity *identity = receipt->identity;
    json_string(json, "key", receipt->key);
    json_begin_object(json, "shapes");
    for (size_t i = 0; i < identity->field_count; i++)
        if (identity->fields[i].kind == FIELD_DIM)
            json_value(json, identity->fields[i].name, identity->fields[i].value);
    json_end_object(json);
    json_value(json, "ranks", value_int(receipt->ranks));
    json_value(json, "warmup", value_int(receipt->warmup));
    json_value(json, "steps", value_int(receipt->steps));
}

static void write_figures(Json *json, const Receipt *receipt) {
    const double step_ms = receipt->elapsed_ms / (double)receipt->steps;
    write_number(json, "elapsed_ms", receipt->elapsed_ms);
    write_number(json, "step_ms", step_ms);
    json_begin_array(json, "lap_step_ms");
    for (size_t i = 0; i < RECEIPT_LAPS; i++) write_number(json, NULL, receipt->lap_step_ms[i]);
    json_end_array(json);
    write_number(json, "tokens_per_second",
                 receipt->tokens ? 1e3 * (double)receipt->tokens / step_ms : NAN);
    json_count(json, "peak_memory_bytes", receipt->peak_memory);
    write_phases(json, "startup_ms", receipt->startup);
    write_phases(json, "load_ms", receipt->load);
    write_number(json, "first_step_at", receipt->first_step_at);
}

static void write_machine(Json *json, const Gpu *gpu) {
    json_begin_object(json, "gpu");
    json_string(json, "name", gpu->name);
    json_count(json, "multiprocessors", gpu->sm_count);
    json_count(json, "memory_bytes", gpu->memory);
    json_end_object(json);
    json_begin_object(json, "driver");
    json_string(json, "release", gpu->driver[0] ? gpu->driver : NULL);
    json_count(json, "cuda", gpu->cuda);
    json_end_object(json);
}

static void write_path(Json *json, const Receipt *receipt) {
    json_begin_object(json, "requested");
    json_string(json, "graphs", receipt->requested_graphs);
    json_begin_array(json, "kernels");
    for (size_t i = 0; i < receipt->kernel_count; i++)
        json_string(json, NULL, receipt->kernels[i].pattern);
    json_end_array(json);
    json_value(json, "compiled", value_bool(false));
    json_value(json, "compiled_while_timed", value_bool(false));
    json_end_object(json);

    json_begin_object(json, "observed");
    json_string(json, "graphs", receipt->observed_graphs);
    json_begin_object(json, "kernels");
    for (size_t i = 0; i < receipt->kernel_count; i++)
        json_count(json, receipt->kernels[i].pattern, receipt->kernels[i].runs);
    json_end_object(json);
    json_value(json, "compiled", value_bool(receipt->compiler_count));
    json_value(json, "compiled_while_timed", value_bool(receipt->compiled_while_timed));
    json_begin_array(json, "compilers");
    for (size_t i = 0; i < receipt->compiler_count; i++)
        json_string(json, NULL, receipt->compilers[i]);
    json_end_array(json);
    json_end_object(json);
}

void receipt_write(Json *json, const Receipt *receipt) {
    begin(json, receipt->label, receipt_unmet(json->text.pool, receipt)[0] ? "unmet" : "ok");
    write_work(json, receipt);
    write_figures(json, receipt);
    write_machine(json, &receipt->gpu);
    write_path(json, receipt);
    json_end_object(json);
}

void receipt_write_failure(Json *json, const char *label, const char *error) {
    begin(json, label, "failed");
    json_string(json, "error", error);
    json_end_object(json);
}
