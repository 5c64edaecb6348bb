#include "aot/record/capture/module_log.h"

#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "aot/compile/toolkit.h"
#include "aot/record/capture/cupti.h"
#include "base/text.h"
#include "base/thread.h"
#include "bundle/cubin.h"
#include "megaaot_aot.h"

#define CUPTI_FUNCTIONS(X) X(cuptiEnableCallback) X(cuptiSubscribe) X(cuptiUnsubscribe)
#define SYMBOL(function) LIBRARY_SYMBOL(Cupti, function)

// A copy of one cubin. A library's has only the handle of that library.
typedef struct Seen {
    struct Seen *next;
    uint32_t id;
    CUcontext context;
    CUmodule module; // if the call that loaded it returned the handle
    CUlibrary library;
    size_t size;
    uint8_t image[];
} Seen;

// `control` is held to start and stop. `mutex` guards the lists, and is never held over a call of
// CUPTI or the driver, which may call back.
static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER, mutex = PTHREAD_MUTEX_INITIALIZER;
static Cupti cupti;
static void *subscriber;
static Seen *modules, *libraries;
static _Thread_local struct {
    bool any;
    uint32_t id;
} loaded_in_call;

static Seen **find_id(uint32_t id) {
    Seen **link = &modules;
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

// A module that can't be copied is simply not seen, and is refused if a recording needs it.
static void on_module(uint32_t event, const CuptiResource *resource) {
    const CuptiModule *module = resource->module;
    Seen **link = find_id(module->id), *known = *link;
    if (event != CUPTI_MODULE_LOADED) {
        if (known) *link = known->next;
        free(known);
        return;
    }
    if (known || !module->cubin || !(*link = malloc(sizeof(Seen) + module->size))) return;
    **link = (Seen){.id = module->id, .context = resource->context, .size = module->size};
    memcpy((*link)->image, module->cubin, module->size);
    loaded_in_call.any = true;
    loaded_in_call.id = module->id;
}

static void on_call(const CuptiCall *call) {
    const bool succeeded = call->site == CUPTI_ON_EXIT && *call->result == CUDA_SUCCESS;
    Seen *loaded = succeeded && loaded_in_call.any ? *find_id(loaded_in_call.id) : NULL;
    if (loaded) loaded->module = **(CUmodule *const *)call->arguments;
    loaded_in_call.any = false;
}

// cuLibraryLoadData takes no size, so it comes from the header, which the driver has accepted.
static size_t elf_size(const uint8_t *image) {
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    size_t size = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
    if (header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr) > size)
        size = header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr);
    return size;
}

// Anything but a cubin is passed over.
static void add_library(CUlibrary library, const void *code) {
    if (strncmp(code, ELFMAG, SELFMAG) != 0) return;
    const size_t size = elf_size(code);
    Seen *added = malloc(sizeof *added + size);
    if (!added) return;
    *added = (Seen){.next = libraries, .library = library, .size = size};
    memcpy(added->image, code, size);
    libraries = added;
}

// Frees the list's copies of that library, or with NULL all of them.
static void forget(Seen **link, CUlibrary library) {
    for (Seen *one; (one = *link);) {
        if (library && one->library != library) {
            link = &one->next;
            continue;
        }
        *link = one->next;
        free(one);
    }
}

static void on_library(uint32_t id, const CuptiCall *call) {
    const CuptiLibraryLoad *load = call->arguments;
    if (call->site != CUPTI_ON_EXIT || *call->result != CUDA_SUCCESS) return;
    if (id == CUPTI_LIBRARY_LOAD_DATA)
        add_library(*load->library, load->code);
    else
        forget(&libraries, *(const CUlibrary *)call->arguments);
}

static void on_event(void *user, int domain, uint32_t id, const void *data) {
    (void)user;
    HOLD_MUTEX(&mutex);
    if (domain == CUPTI_DOMAIN_RESOURCE)
        on_module(id, data);
    else if (id == CUPTI_LIBRARY_LOAD_DATA || id == CUPTI_LIBRARY_UNLOAD)
        on_library(id, data);
    else
        on_call(data);
}

static Status subscribe(void) {
    static const uint32_t calls[] = {CUPTI_MODULE_LOAD,         CUPTI_MODULE_LOAD_DATA,
                                     CUPTI_MODULE_LOAD_DATA_EX, CUPTI_MODULE_LOAD_FAT_BINARY,
                                     CUPTI_LIBRARY_GET_MODULE,  CUPTI_LIBRARY_LOAD_DATA,
                                     CUPTI_LIBRARY_UNLOAD};
    static const LibrarySymbol symbols[] = {CUPTI_FUNCTIONS(SYMBOL)};
    void *library, *handle = NULL;
    TRY(toolkit_open_cupti(&library));
    TRY(library_bind(library, "CUPTI", symbols, LENGTH(symbols), &cupti));
    // Look for the driver first: without one, CUPTI 13.2 overflows its stack as it subscribes.
    Driver driver;
    TRY(driver_open_recording(&driver));
    int result = cupti.cuptiSubscribe(&handle, on_event, NULL);
    const bool subscribed = result == 0;
    if (!result)
        result = cupti.cuptiEnableCallback(1, handle, CUPTI_DOMAIN_RESOURCE, CUPTI_MODULE_LOADED);
    if (!result)
        result =
            cupti.cuptiEnableCallback(1, handle, CUPTI_DOMAIN_RESOURCE, CUPTI_MODULE_UNLOADING);
    for (size_t i = 0; i < LENGTH(calls) && !result; i++)
        result = cupti.cuptiEnableCallback(1, handle, CUPTI_DOMAIN_DRIVER, calls[i]);
    if (result && subscribed) cupti.cuptiUnsubscribe(handle);
    if (result)
        return FAILURE(STATUS_ENVIRONMENT,
                       "CUPTI won't report modules (error %d); it needs a GPU, and takes one "
                       "subscriber, so record without a profiler",
                       result);
    subscriber = handle;
    return STATUS_OK;
}

megaaot_status megaaot_watch_modules(void) {
    HOLD_MUTEX(&control);
    return subscriber ? MEGAAOT_OK : (megaaot_status)subscribe();
}

void megaaot_stop_watching(void) {
    HOLD_MUTEX(&control);
    if (subscriber) cupti.cuptiUnsubscribe(subscriber);
    subscriber = NULL;
    pthread_mutex_lock(&mutex);
    forget(&libraries, NULL);
    forget(&modules, NULL);
    pthread_mutex_unlock(&mutex);
}

Status module_log_require(void) {
    HOLD_MUTEX(&control);
    if (subscriber) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "modules aren't being watched; call megaaot_watch_modules, or import "
                   "megaaot.torch, before any GPU work, and don't stop before recording");
}

typedef struct {
    CUcontext context;
    CUmodule module;
    const char *symbol, **names; // `names` are those of all the live module's kernels
    size_t name_count;
} Search;

static Status list_names(Pool *pool, const Driver *driver, Search *search) {
    unsigned count = 0;
    CUfunction *functions;
    TRY(CUDA(driver, cuModuleGetFunctionCount, &count, search->module));
    NEW(pool, functions, count);
    NEW(pool, search->names, count);
    TRY(CUDA(driver, cuModuleEnumerateFunctions, functions, count, search->module));
    for (; search->name_count < count; search->name_count++)
        TRY(CUDA(driver, cuFuncGetName, &search->names[search->name_count],
                 functions[search->name_count]));
    return STATUS_OK;
}

// How many kernels one has and the other hasn't.
static size_t unlikeness(const Search *search, const Cubin *cubin) {
    size_t shared = 0;
    for (size_t i = 0; i < search->name_count; i++)
        shared += cubin_has_kernel(cubin, search->names[i]);
    return search->name_count - shared + cubin_kernel_count(cubin) - shared;
}

// Picks the logged cubin with the module's handle, or else the one with the same list of kernels.
// CUDA's runtime loads modules inside calls that return no handle, and many share a kernel's name.
static Status choose(Pool *pool, const Search *search, Bytes *image) {
    Cubin cubin, best = {0};
    size_t least = SIZE_MAX;
    bool is_tied = false;
    for (const Seen *one = modules; one; one = one->next) {
        const bool is_other = one->module && one->module != search->module;
        if (is_other || one->context != search->context ||
            cubin_open((Bytes){one->image, one->size}, &cubin) ||
            !cubin_has_kernel(&cubin, search->symbol))
            continue;
        const size_t distance = one->module ? 0 : 1 + unlikeness(search, &cubin);
        if (distance == least) {
            CubinKernel a, b;
            TRY(cubin_kernel(pool, &best, search->symbol, &a));
            TRY(cubin_kernel(pool, &cubin, search->symbol, &b));
            is_tied |= !bytes_equal(a.code, b.code);
        } else if (distance < least) {
            best = cubin;
            least = distance;
            is_tied = false;
        }
    }
    if (is_tied)
        return FAILURE(
            STATUS_INVALID,
            "two modules with the same kernels have different code for '%.200s', and the "
            "driver doesn't say which one ran; give those kernels different names",
            search->symbol);
    // A module that wasn't seen may share this one kernel with another that was.
    if (least > 1)
        return FAILURE(STATUS_INVALID,
                       "the module of kernel '%.200s' was loaded before megaaot began watching; "
                       "import megaaot.torch, or call megaaot_watch_modules, before any GPU work",
                       search->symbol);
    *image = (Bytes){pool_copy(pool, best.image.data, best.image.size), best.image.size};
    NEED(image->data);
    return STATUS_OK;
}

typedef struct {
    CUlibrary handle;
    Bytes image;
} Candidate;

static Status list_candidates(Pool *pool, const char *symbol, Candidate **candidates,
                              size_t *count) {
    HOLD_MUTEX(&mutex);
    for (const Seen *one = libraries; one; one = one->next) {
        Cubin cubin;
        if (cubin_open((Bytes){one->image, one->size}, &cubin) || !cubin_has_kernel(&cubin, symbol))
            continue;
        const Bytes image = {pool_copy(pool, one->image, one->size), one->size};
        NEED(image.data);
        APPEND(pool, *candidates, *count, (Candidate){one->library, image});
    }
    return STATUS_OK;
}

// The driver makes a library's module later, inside some other call, so only asking each library
// ties the two together. cuDNN needs this: it compiles one kernel name to different code for each
// shape. `image` stays empty if no known library made the module.
static Status find_in_libraries(Pool *pool, const Driver *driver, CUmodule module,
                                const char *symbol, Bytes *image) {
    Candidate *candidates = NULL;
    size_t count = 0;
    *image = (Bytes){0};
    TRY(list_candidates(pool, symbol, &candidates, &count));
    for (size_t i = 0; i < count && !image->data; i++) {
        CUmodule made = NULL;
        // A library for another GPU has no module here.
        if (driver->cuLibraryGetModule(&made, candidates[i].handle) == CUDA_SUCCESS &&
            made == module)
            *image = candidates[i].image;
    }
    return STATUS_OK;
}

Status module_log_find(Pool *pool, const Device *device, CUmodule module, const char *symbol,
                       Bytes *image) {
    Search search = {.context = device->context, .module = module, .symbol = symbol};
    TRY(find_in_libraries(pool, &device->driver, module, symbol, image));
    if (image->data) return STATUS_OK;
    TRY(list_names(pool, &device->driver, &search));
    HOLD_MUTEX(&mutex);
    return choose(pool, &search, image);
}
