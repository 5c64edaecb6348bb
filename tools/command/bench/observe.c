#include "tools/command/bench/observe.h"

#include <link.h>
#include <string.h>

#include "base/document.h"

// NVML's, each of which returns 0 for success.
typedef struct {
    int (*nvmlInit_v2)(void);
    int (*nvmlSystemGetDriverVersion)(char *version, unsigned length);
    int (*nvmlShutdown)(void);
} Nvml;

// CUDA tells only its own version, which many releases of the driver share.
static void read_release(Gpu *gpu) {
    static const LibrarySymbol symbols[] = {LIBRARY_SYMBOL(Nvml, nvmlInit_v2) LIBRARY_SYMBOL(
        Nvml, nvmlSystemGetDriverVersion) LIBRARY_SYMBOL(Nvml, nvmlShutdown)};
    void *handle;
    Nvml nvml;
    if (library_open("libnvidia-ml.so.1", &handle) ||
        library_bind(handle, "NVML", symbols, LENGTH(symbols), &nvml) || nvml.nvmlInit_v2())
        return;
    if (nvml.nvmlSystemGetDriverVersion(gpu->driver, sizeof gpu->driver)) gpu->driver[0] = '\0';
    nvml.nvmlShutdown();
}

Status observe_gpu(const Device *device, Gpu *gpu) {
    *gpu = (Gpu){
        .sm_count = device->sm_count, .cuda = device->driver_version, .memory = device->memory};
    read_release(gpu);
    return CUDA(&device->driver, cuDeviceGetName, gpu->name, sizeof gpu->name - 1, device->ordinal);
}

Status observe_memory(const Device *device, uint64_t *peak) {
    size_t room = 0, total = 0;
    TRY(CUDA(&device->driver, cuMemGetInfo, &room, &total));
    if (total - room > *peak) *peak = total - room;
    return STATUS_OK;
}

Status observe_load(Pool *pool, const char *event, Receipt *receipt) {
    const Item *root, *attributes;
    NEED(event);
    TRY(document_parse(pool, "after_load", event, &root));
    TRY(item_require(root, "the event", "attributes", &attributes));
    for (size_t i = 0; i < attributes->count; i++) {
        const char *name = attributes->members[i].name->text,
                   *text = attributes->members[i].value->text, *unit = strrchr(name, '_');
        Value time;
        if (strcmp(name, "graphs") == 0) receipt->observed_graphs = text;
        if (!unit || strcmp(unit, "_ms") != 0) continue;
        TRY(value_parse(text, &time));
        NEED(name = pool_copy(pool, name, (size_t)(unit - name)));
        APPEND(pool, receipt->load.items, receipt->load.count, (Phase){name, value_real(time)});
    }
    return STATUS_OK;
}

static const struct {
    const char *name, *library;
} compilers[] = {{"driver", "libnvidia-ptxjitcompiler."}, {"nvrtc", "libnvrtc-builtins."}};

static int note_library(struct dl_phdr_info *library, size_t size, void *present) {
    (void)size;
    for (size_t i = 0; i < LENGTH(compilers); i++)
        if (strstr(library->dlpi_name, compilers[i].library)) *(unsigned *)present |= 1U << i;
    return 0;
}

unsigned compilers_present(void) {
    unsigned present = 0;
    dl_iterate_phdr(note_library, &present);
    return present;
}

Status observe_compilers(Pool *pool, unsigned present_before, Receipt *receipt) {
    const unsigned opened = compilers_present() & ~present_before;
    for (size_t i = 0; i < LENGTH(compilers); i++)
        if (opened & 1U << i)
            APPEND(pool, receipt->compilers, receipt->compiler_count, compilers[i].name);
    return STATUS_OK;
}
