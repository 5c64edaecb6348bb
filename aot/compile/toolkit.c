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

static Status open_library(Pool *pool, const Settings *settings, void **handle) {
    const char *named = settings_get(settings, SETTING_TOOLKIT), *path;
    TRY(toolkit_search(pool, settings, "nvrtc", &path));
    if (path) return library_open(path, handle);
    if (named)
        return FAILURE(STATUS_ENVIRONMENT,
                       "MEGAAOT_TOOLKIT is %s, which has no libnvrtc.so.13 or .12; name a CUDA "
                       "toolkit, a conda prefix, or a Python environment with NVIDIA's packages",
                       named);
    for (size_t i = 0; i < LENGTH(library_names); i++)
        if (library_open(library_names[i], handle) == STATUS_OK) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "cannot find NVRTC; install megaaot's wheel with [cuda13] or [cuda12], or set "
                   "MEGAAOT_TOOLKIT to the directory of CUDA 12 or 13 (no GPU is needed)");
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
    // NVRTC's undocumented variables. The first chooses its optimizer as the library is opened.
    static const char *const variables[] = {"NV_NVVM_VERSION", "NVRTC_APPEND_FLAGS", "NVRTCWIZ"};
    for (size_t i = 0; i < LENGTH(variables); i++) {
        const char *value = getenv(variables[i]);
        if (value)
            NEED(toolkit->identity =
                     pool_format(pool, "%s %s=%s", toolkit->identity, variables[i], value));
    }
    return STATUS_OK;
}

static Status find_neighbours(Pool *pool, const char *library, Toolkit *toolkit) {
    char real[PATH_MAX];
    NEED(toolkit->path = pool_string(pool, realpath(library, real) ? real : library));
    const char *folder = path_directory(pool, toolkit->path);
    NEED(folder);
    // NVRTC opens this by name when it first compiles, and the search path may hold another
    // release's.
    const char *builtins =
        pool_format(pool, "%s/libnvrtc-builtins.so.%d.%d", folder, toolkit->major, toolkit->minor);
    void *handle;
    NEED(builtins);
    if (file_is_regular(builtins)) TRY(library_open(builtins, &handle));
    return toolkit_files(pool, toolkit->path, &toolkit->files);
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

Status toolkit_open_cupti(void **handle) {
    static const char *const names[] = {"libcupti.so.13", "libcupti.so.12"};
    *handle = NULL;
    // A framework brings its own copy, and two in one process don't work.
    for (size_t i = 0; i < LENGTH(names) && !*handle; i++)
        *handle = dlopen(names[i], RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; i < LENGTH(names) && !*handle; i++) library_open(names[i], handle);
    if (*handle) return STATUS_OK;
    LOCAL_POOL(pool);
    const char *path;
    TRY(toolkit_search(&pool, &(Settings){0}, "cupti", &path));
    if (path) return library_open(path, handle);
    return FAILURE(STATUS_ENVIRONMENT,
                   "there is no CUPTI here; install megaaot's wheel with [cuda13] or [cuda12], or "
                   "put libcupti.so.13 or .12 on the library path");
}
