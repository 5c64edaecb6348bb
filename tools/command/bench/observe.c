#include "tools/command/bench/observe.h"

#include <link.h>
#include <string.h>

#include "tools/command/cli/items.h"

Status observe_gpu(Pool *pool, const Device *device, megaaot_receipt *receipt) {
    char name[256] = "";
    TRY(CUDA(&device->driver, cuDeviceGetName, name, sizeof name - 1, device->ordinal));
    NEED(receipt->gpu_name = pool_string(pool, name));
    receipt->multiprocessors = device->sm_count;
    receipt->gpu_memory_bytes = (int64_t)device->memory;
    receipt->cuda = device->driver_version;
    return STATUS_OK;
}

Status observe_memory(const Device *device, int64_t *peak) {
    size_t room = 0, total = 0;
    TRY(CUDA(&device->driver, cuMemGetInfo, &room, &total));
    if ((int64_t)(total - room) > *peak) *peak = (int64_t)(total - room);
    return STATUS_OK;
}

Status observe_load(Pool *pool, const char *event, megaaot_receipt *receipt) {
    const Item *root, *attributes;
    NEED(event);
    TRY(document_parse(pool, "after_load", event, &root));
    TRY(item_require(root, "the event", "attributes", &attributes));
    receipt->observed_graphs = item_value(item_member(attributes, "graphs")).string;
    for (size_t i = 0; i < attributes->count; i++) {
        const char *name = attributes->members[i].name->text, *unit = strrchr(name, '_');
        if (!unit || strcmp(unit, "_ms") != 0) continue;
        const megaaot_phase phase = {pool_copy(pool, name, (size_t)(unit - name)),
                                     number_at(attributes, name)};
        NEED(phase.name);
        APPEND(pool, receipt->load, receipt->load_count, phase);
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

Status observe_compilers(Pool *pool, unsigned present_before, megaaot_receipt *receipt) {
    const unsigned opened = compilers_present() & ~present_before;
    for (size_t i = 0; i < LENGTH(compilers); i++)
        if (opened & 1U << i)
            APPEND(pool, receipt->compilers, receipt->compiler_count, compilers[i].name);
    return STATUS_OK;
}
