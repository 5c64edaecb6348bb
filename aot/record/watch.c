#include "aot/record/watch.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "aot/compile/toolkit.h"
#include "aot/record/cupti.h"
#include "aot/record/libraries.h"
#include "base/text.h"
#include "bundle/cubin.h"
#include "megaaot_aot.h"

#define CUPTI_FUNCTIONS(X) X(cuptiEnableCallback) X(cuptiSubscribe) X(cuptiUnsubscribe)
#define SYMBOL(function) LIBRARY_SYMBOL(Cupti, function)

typedef struct Seen {
    struct Seen *next;
    uint32_t id;
    CUcontext context;
    CUmodule module; // if the call that loaded it returned the handle
    size_t size;
    uint8_t image[];
} Seen;

// `control` is held to start and stop. `mutex` guards the list, and is never held over a call of
// CUPTI or the driver, which may call back.
static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER, mutex = PTHREAD_MUTEX_INITIALIZER;
static Cupti cupti;
static void *subscriber;
static Seen *seen;
static _Thread_local struct {
    bool any;
    uint32_t id;
} loaded_in_call;

static Seen **find_id(uint32_t id) {
    Seen **link = &seen;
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

static void on_library(uint32_t id, const CuptiCall *call) {
    const CuptiLibraryLoad *load = call->arguments;
    if (call->site != CUPTI_ON_EXIT || *call->result != CUDA_SUCCESS) return;
    if (id == CUPTI_LIBRARY_LOAD_DATA)
        libraries_add(*load->library, load->code);
    else
        libraries_remove(*(const CUlibrary *)call->arguments);
}

static void on_event(void *user, int domain, uint32_t id, const void *data) {
    (void)user;
    pthread_mutex_lock(&mutex);
    if (domain == CUPTI_DOMAIN_RESOURCE)
        on_module(id, data);
    else if (id == CUPTI_LIBRARY_LOAD_DATA || id == CUPTI_LIBRARY_UNLOAD)
        on_library(id, data);
    else
        on_call(data);
    pthread_mutex_unlock(&mutex);
}

static Status open_cupti(void) {
    static const LibrarySymbol symbols[] = {CUPTI_FUNCTIONS(SYMBOL)};
    void *handle;
    TRY(toolkit_open_cupti(&handle));
    return library_bind(handle, "CUPTI", symbols, LENGTH(symbols), &cupti);
}

static Status subscribe(void) {
    static const uint32_t calls[] = {CUPTI_MODULE_LOAD,         CUPTI_MODULE_LOAD_DATA,
                                     CUPTI_MODULE_LOAD_DATA_EX, CUPTI_MODULE_LOAD_FAT_BINARY,
                                     CUPTI_LIBRARY_GET_MODULE,  CUPTI_LIBRARY_LOAD_DATA,
                                     CUPTI_LIBRARY_UNLOAD};
    TRY(open_cupti());
    void *handle = NULL;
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
    pthread_mutex_lock(&control);
    const Status status = subscriber ? STATUS_OK : subscribe();
    pthread_mutex_unlock(&control);
    return (megaaot_status)status;
}

void megaaot_stop_watching(void) {
    pthread_mutex_lock(&control);
    if (subscriber) cupti.cuptiUnsubscribe(subscriber);
    subscriber = NULL;
    libraries_remove(NULL);
    pthread_mutex_lock(&mutex);
    for (Seen *next; seen; seen = next) {
        next = seen->next;
        free(seen);
    }
    pthread_mutex_unlock(&mutex);
    pthread_mutex_unlock(&control);
}

Status watch_require(void) {
    pthread_mutex_lock(&control);
    const bool watching = subscriber != NULL;
    pthread_mutex_unlock(&control);
    if (watching) return STATUS_OK;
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

static Status list_names(Pool *pool, const Reader *reader, Search *search) {
    unsigned count = 0;
    CUfunction *functions;
    TRY(READ(reader, cuModuleGetFunctionCount, &count, search->module));
    NEW(pool, functions, count);
    NEW(pool, search->names, count);
    TRY(READ(reader, cuModuleEnumerateFunctions, functions, count, search->module));
    for (; search->name_count < count; search->name_count++)
        TRY(READ(reader, cuFuncGetName, &search->names[search->name_count],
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

static Status ambiguous(const Search *search) {
    return FAILURE(STATUS_INVALID,
                   "two modules with the same kernels have different code for '%.200s', and the "
                   "driver doesn't say which one ran; "
                   "give those kernels different names",
                   search->symbol);
}

// The runtime loads its modules inside calls that return no handle, and many hold kernels of one
// name. So failing the handle, a module is known by the whole list of its kernels.
static Status choose(Pool *pool, const Search *search, Bytes *image) {
    Cubin cubin, best = {0};
    size_t least = SIZE_MAX;
    bool is_tied = false;
    for (const Seen *one = seen; one; one = one->next) {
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
    if (is_tied) return ambiguous(search);
    // A module that wasn't seen may share this one kernel with another that was.
    if (least > 1)
        return FAILURE(STATUS_INVALID,
                       "the module of kernel '%.200s' was loaded before megaaot began watching; "
                       "import megaaot.torch, or call "
                       "megaaot_watch_modules, before any GPU work",
                       search->symbol);
    *image = (Bytes){pool_copy(pool, best.image.data, best.image.size), best.image.size};
    NEED(image->data);
    return STATUS_OK;
}

Status watch_find(Pool *pool, const Reader *reader, CUcontext context, CUmodule module,
                  const char *symbol, Bytes *image) {
    Search search = {.context = context, .module = module, .symbol = symbol};
    TRY(libraries_find(pool, reader, module, symbol, image));
    if (image->data) return STATUS_OK;
    TRY(list_names(pool, reader, &search));
    pthread_mutex_lock(&mutex);
    const Status status = choose(pool, &search, image);
    pthread_mutex_unlock(&mutex);
    return status;
}
