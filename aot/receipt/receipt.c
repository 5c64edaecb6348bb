#include "aot/receipt/receipt.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/library.h"

// Each item starts with "; ".
static void list_unmet(Text *text, const megaaot_receipt *receipt) {
    const char *graphs = receipt->observed_graphs ? receipt->observed_graphs : "unknown";
    if (receipt->requested_graphs && strcmp(graphs, receipt->requested_graphs) != 0)
        text_format(text, "; graphs was requested as %s, and observed as %s",
                    receipt->requested_graphs, graphs);
    for (size_t i = 0; i < receipt->kernel_count; i++)
        if (!receipt->kernels[i].count)
            text_format(text, "; no kernel named '%s' ran", receipt->kernels[i].name);
    if (receipt->requested_compiled > 0 && !receipt->compiler_count)
        text_add(text, "; compiled was requested as true, and no compiler was used");
    for (size_t i = 0; receipt->requested_compiled == 0 && i < receipt->compiler_count; i++)
        text_format(text, "; the compiler '%s' was used", receipt->compilers[i]);
    if (receipt->compiled_while_timed) text_add(text, "; it compiled during the timed steps");
}

static void write_counts(Json *json, const char *name, const megaaot_count *items, size_t count) {
    json_begin_object(json, name);
    for (size_t i = 0; i < count; i++) json_value(json, items[i].name, value_int(items[i].count));
    json_end_object(json);
}

static void write_phases(Json *json, const char *name, const megaaot_phase *items, size_t count) {
    json_begin_object(json, name);
    for (size_t i = 0; i < count; i++) json_value(json, items[i].name, value_rounded(items[i].ms));
    json_end_object(json);
}

static void write_figures(Json *json, const megaaot_receipt *receipt) {
    const double step_ms = receipt->elapsed_ms / (double)receipt->steps;
    json_value(json, "ranks", value_int(receipt->ranks));
    json_value(json, "warmup", value_int(receipt->warmup));
    json_value(json, "steps", value_int(receipt->steps));
    json_value(json, "elapsed_ms", value_rounded(receipt->elapsed_ms));
    json_value(json, "step_ms", value_rounded(step_ms));
    json_begin_array(json, "lap_step_ms");
    for (size_t i = 0; i < MEGAAOT_RECEIPT_LAPS; i++)
        json_value(json, NULL, value_rounded(receipt->lap_step_ms[i]));
    json_end_array(json);
    json_value(json, "tokens_per_second",
               value_rounded(receipt->tokens ? 1e3 * (double)receipt->tokens / step_ms : NAN));
    json_value(json, "peak_memory_bytes", value_int(receipt->peak_memory_bytes));
    write_phases(json, "startup_ms", receipt->startup, receipt->startup_count);
    write_phases(json, "load_ms", receipt->load, receipt->load_count);
    json_value(json, "first_step_at", value_rounded(receipt->first_step_at));
}

// NVML's, each of which returns 0 for success.
typedef struct {
    int (*nvmlInit_v2)(void);
    int (*nvmlSystemGetDriverVersion)(char *version, unsigned length);
    int (*nvmlShutdown)(void);
} Nvml;

// Writes the driver's release, or null without NVML. CUDA tells only its own version, which many
// releases share.
static void write_release(Json *json) {
    static const LibrarySymbol symbols[] = {LIBRARY_SYMBOL(Nvml, nvmlInit_v2) LIBRARY_SYMBOL(
        Nvml, nvmlSystemGetDriverVersion) LIBRARY_SYMBOL(Nvml, nvmlShutdown)};
    void *handle;
    Nvml nvml;
    char release[80] = "";
    if (!library_open("libnvidia-ml.so.1", &handle) &&
        !library_bind(handle, "NVML", symbols, LENGTH(symbols), &nvml) && !nvml.nvmlInit_v2()) {
        if (nvml.nvmlSystemGetDriverVersion(release, sizeof release)) release[0] = '\0';
        nvml.nvmlShutdown();
    }
    json_string(json, "release", release[0] ? release : NULL);
}

static void write_machine(Json *json, const megaaot_receipt *receipt) {
    json_begin_object(json, "gpu");
    json_string(json, "name", receipt->gpu_name);
    json_value(json, "multiprocessors", value_int(receipt->multiprocessors));
    json_value(json, "memory_bytes", value_int(receipt->gpu_memory_bytes));
    json_end_object(json);
    json_begin_object(json, "driver");
    write_release(json);
    json_value(json, "cuda", value_int(receipt->cuda));
    json_end_object(json);
}

static void write_requested_and_observed(Json *json, const megaaot_receipt *receipt) {
    const int compiled = receipt->requested_compiled;
    json_begin_object(json, "requested");
    json_string(json, "graphs", receipt->requested_graphs);
    json_begin_array(json, "kernels");
    for (size_t i = 0; i < receipt->kernel_count; i++)
        json_string(json, NULL, receipt->kernels[i].name);
    json_end_array(json);
    json_value(json, "compiled", compiled < 0 ? value_string(NULL) : value_bool(compiled));
    json_value(json, "compiled_while_timed", value_bool(false));
    json_end_object(json);

    json_begin_object(json, "observed");
    json_string(json, "graphs", receipt->observed_graphs);
    write_counts(json, "kernels", receipt->kernels, receipt->kernel_count);
    json_value(json, "compiled", value_bool(receipt->compiler_count));
    json_value(json, "compiled_while_timed", value_bool(receipt->compiled_while_timed));
    json_begin_array(json, "compilers");
    for (size_t i = 0; i < receipt->compiler_count; i++)
        json_string(json, NULL, receipt->compilers[i]);
    json_end_array(json);
    json_end_object(json);
}

Status receipt_format(Pool *pool, const megaaot_receipt *receipt, Bytes *text, const char **unmet) {
    Text items = {.pool = pool};
    if (!receipt->error) list_unmet(&items, receipt);
    TRY(text_to_string(&items, unmet));
    if (items.size) *unmet += strlen("; ");
    Json json = {.text = {.pool = pool}, .expand = 1};
    json_begin_object(&json, NULL);
    json_count(&json, "receipt", RECEIPT_VERSION);
    json_string(&json, "label", receipt->label);
    json_string(&json, "status", receipt->error ? "failed" : items.size ? "unmet" : "ok");
    if (receipt->error) {
        json_string(&json, "error", receipt->error);
    } else {
        json_string(&json, "key", receipt->key);
        write_counts(&json, "shapes", receipt->shapes, receipt->shape_count);
        write_figures(&json, receipt);
        write_machine(&json, receipt);
        write_requested_and_observed(&json, receipt);
    }
    json_end_object(&json);
    return text_to_bytes(&json.text, text);
}

megaaot_status megaaot_format_receipt(const megaaot_receipt *receipt, size_t receipt_size,
                                      char **json, char **unmet) {
    if (!receipt || !json || !unmet || receipt_size < sizeof *receipt)
        return (megaaot_status)FAILURE(
            STATUS_INVALID,
            "no pointer may be NULL, and receipt_size must be sizeof(megaaot_receipt)");
    LOCAL_POOL(pool);
    Bytes text;
    const char *reasons;
    Status status = receipt_format(&pool, receipt, &text, &reasons);
    *json = status ? NULL : strndup((const char *)text.data, text.size);
    *unmet = *json ? strdup(reasons) : NULL;
    if (*unmet) return MEGAAOT_OK;
    free(*json);
    *json = NULL;
    return (megaaot_status)(status ? status : NO_MEMORY());
}
