#include "aot/compile/toolkit.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/file.h"

#define SYMBOL(function) LIBRARY_SYMBOL(Nvrtc, function)

static const char *const library_names[] = {"libnvrtc.so.13", "libnvrtc.so.12"};

// Leaves `handle` NULL if the toolkit at `root` has no NVRTC.
static Status open_below(Pool *pool, const char *root, void **handle) {
    static const char *const folders[] = {"targets/x86_64-linux/lib", "lib64", "lib"};
    for (size_t i = 0; root && root[0] && i < LENGTH(folders) * LENGTH(library_names); i++) {
        const char *path = pool_format(pool, "%s/%s/%s", root, folders[i % LENGTH(folders)],
                                       library_names[i / LENGTH(folders)]);
        char real[PATH_MAX];
        NEED(path);
        if (realpath(path, real)) return library_open(real, handle);
    }
    return STATUS_OK;
}

static Status open_library(Pool *pool, const Settings *settings, void **handle) {
    const char *named = settings_get(settings, SETTING_TOOLKIT);
    const char *roots[] = {getenv("CUDA_HOME"), getenv("CUDA_PATH"), getenv("CONDA_PREFIX"),
                           "/usr/local/cuda"};
    *handle = NULL;
    if (named) {
        TRY(open_below(pool, named, handle));
        return *handle ? STATUS_OK
                       : FAILURE(STATUS_ENVIRONMENT,
                                 "MEGAAOT_TOOLKIT is %s, which has no libnvrtc.so.13 or .12 in "
                                 "lib, lib64 or targets/x86_64-linux/lib",
                                 named);
    }
    for (size_t i = 0; i < LENGTH(roots) && !*handle; i++) TRY(open_below(pool, roots[i], handle));
    for (size_t i = 0; i < LENGTH(library_names) && !*handle; i++)
        library_open(library_names[i], handle);
    return *handle
               ? STATUS_OK
               : FAILURE(STATUS_ENVIRONMENT, "cannot find NVRTC; install CUDA 12 or 13 (no GPU is "
                                             "needed), and set MEGAAOT_TOOLKIT to its directory");
}

typedef struct {
    uintptr_t base;
    Bytes id;
} BuildId;

static int find_build_id(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size;
    BuildId *wanted = context;
    for (int i = 0; object->dlpi_addr == wanted->base && i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        const uint8_t *at = (const uint8_t *)(object->dlpi_addr + segment->p_vaddr),
                      *end = at + segment->p_memsz;
        while (segment->p_type == PT_NOTE && at + sizeof(ElfW(Nhdr)) <= end) {
            ElfW(Nhdr) note;
            memcpy(&note, at, sizeof note);
            const uint8_t *value = at + sizeof note + ((note.n_namesz + 3) & ~3U);
            if (note.n_type == NT_GNU_BUILD_ID && note.n_namesz == sizeof "GNU")
                wanted->id = (Bytes){value, note.n_descsz};
            at = value + ((note.n_descsz + 3) & ~3U);
        }
    }
    return wanted->id.data != NULL;
}

// nvrtcVersion leaves out the patch level, which changes the machine code. The linker's build id
// doesn't, and unlike a hash of the file it costs nothing and survives a packager's patching.
static Status identify(Pool *pool, const struct link_map *library, Toolkit *toolkit) {
    BuildId build = {.base = library->l_addr};
    dl_iterate_phdr(find_build_id, &build);
    if (!build.id.data) TRY(file_read(pool, library->l_name, SIZE_MAX, &build.id));
    NEED(toolkit->identity = pool_format(pool, "nvrtc %d.%d %s", toolkit->major, toolkit->minor,
                                         digest_hex(digest_of(build.id)).text));
    return STATUS_OK;
}

static Status find_neighbours(Pool *pool, const char *library, Toolkit *toolkit) {
    char real[PATH_MAX];
    const char *folder = path_directory(pool, realpath(library, real) ? real : library);
    NEED(folder);
    // NVRTC opens this by name when it first compiles, and the search path may hold another
    // release's.
    const char *builtins =
        pool_format(pool, "%s/libnvrtc-builtins.so.%d.%d", folder, toolkit->major, toolkit->minor);
    void *handle;
    NEED(builtins);
    if (file_is_regular(builtins)) TRY(library_open(builtins, &handle));
    static const char *const headers[] = {"../include", "../include/cccl"};
    for (size_t i = 0; i < LENGTH(headers); i++) {
        const char *path = path_join(pool, folder, headers[i]);
        NEED(path);
        APPEND(pool, toolkit->include, toolkit->include_count, path);
    }
    static const char *const assemblers[] = {"../bin/ptxas", "../../../bin/ptxas"};
    toolkit->ptxas = "ptxas";
    for (size_t i = LENGTH(assemblers); i-- > 0;) {
        const char *path = path_join(pool, folder, assemblers[i]);
        NEED(path);
        if (file_is_regular(path)) toolkit->ptxas = path;
    }
    return STATUS_OK;
}

Status toolkit_open(Pool *pool, const Settings *settings, Toolkit *toolkit) {
    static const LibrarySymbol symbols[] = {NVRTC_FUNCTIONS(SYMBOL)};
    *toolkit = (Toolkit){.python = settings_get(settings, SETTING_PYTHON)};
    void *handle;
    struct link_map *library;
    TRY(open_library(pool, settings, &handle));
    TRY(library_bind(handle, "NVRTC", symbols, LENGTH(symbols), &toolkit->nvrtc));
    if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&library) != 0 ||
        toolkit->nvrtc.nvrtcVersion(&toolkit->major, &toolkit->minor) != NVRTC_SUCCESS)
        return FAILURE(
            STATUS_ENVIRONMENT,
            "NVRTC doesn't give its version; set MEGAAOT_TOOLKIT to a CUDA toolkit that works");
    TRY(identify(pool, library, toolkit));
    return find_neighbours(pool, library->l_name, toolkit);
}
