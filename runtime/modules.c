#include "runtime/modules.h"

#include <string.h>

#include "base/thread.h"
#include "bundle/cubin.h"

// One plan's use of a loaded module. The module is unloaded when no listed use has its handle.
typedef struct ModuleUse {
    struct ModuleUse *next;
    // Not the context's handle, which the driver gives out again once the context is destroyed.
    unsigned long long context;
    const Module *module;
    const Kernel **kernels; // the plan's, in this module
    size_t kernel_count;
    CUmodule handle; // NULL unless the use is listed
} ModuleUse;

// It is held while a module loads, so that threads which want the same one end with one copy.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static ModuleUse *lists[UINT8_MAX + 1];

static ModuleUse **list_for(const ModuleUse *use) { return &lists[use->module->digest.bytes[0]]; }

static bool is_use_of(const ModuleUse *use, unsigned long long context, CUmodule handle) {
    return use->context == context && use->handle == handle;
}

// `may_be_stale`: a plan that has since gone may have set the carveout.
static Status load_function(const Driver *driver, CUmodule module, const Kernel *kernel,
                            uint32_t shared_limit, bool may_be_stale, CUfunction *function) {
    TRY(CUDA(driver, cuModuleGetFunction, function, module, kernel->symbol));
    if (shared_limit)
        TRY(CUDA(driver, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)shared_limit));
    if (kernel->carveout || may_be_stale)
        TRY(CUDA(driver, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, (int)kernel->carveout - 1));
    // This only allows more, so it does no harm to a plan that doesn't ask for it.
    if (kernel->flags & KERNEL_LARGE_CLUSTERS)
        TRY(CUDA(driver, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    return STATUS_OK;
}

// Kernels can write a __device__ variable, and a plan can write any that it has a region for.
static bool can_be_written(const Plan *plan, size_t module) {
    for (size_t i = 0; i < plan->region_count; i++)
        if (plan->regions[i].kind == REGION_GLOBAL && plan->regions[i].module == module)
            return true;
    Cubin cubin;
    return cubin_open(plan->modules[module].image, &cubin) || cubin.has_variables;
}

// A function's attributes hold for all who launch it. This is what its listed users need.
typedef struct {
    uint32_t shared_limit;
    bool has_other_carveout;
} Demand;

static Demand demand_on(const ModuleUse *use, CUmodule handle, const Kernel *kernel) {
    Demand demand = {0};
    for (const ModuleUse *other = *list_for(use); other; other = other->next) {
        for (size_t i = 0; is_use_of(other, use->context, handle) && i < other->kernel_count; i++) {
            const Kernel *same = other->kernels[i];
            if (strcmp(same->symbol, kernel->symbol) != 0) continue;
            if (same->shared_limit > demand.shared_limit) demand.shared_limit = same->shared_limit;
            demand.has_other_carveout |= same->carveout != kernel->carveout;
        }
    }
    return demand;
}

static CUmodule find_loaded(const ModuleUse *use) {
    for (const ModuleUse *other = *list_for(use); other; other = other->next) {
        // The bytes decide, since a digest is no proof against a bundle made to collide.
        bool fits = other->context == use->context &&
                    digest_equal(other->module->digest, use->module->digest) &&
                    bytes_equal(other->module->image, use->module->image);
        for (size_t i = 0; fits && i < use->kernel_count; i++)
            fits = !demand_on(use, other->handle, use->kernels[i]).has_other_carveout;
        if (fits) return other->handle;
    }
    return NULL;
}

static Status join(const Driver *driver, const Plan *plan, ModuleUse *use, CUfunction *functions) {
    HOLD_MUTEX(&mutex);
    CUmodule handle = find_loaded(use);
    const bool was_loaded = handle != NULL;
    if (!was_loaded) TRY(CUDA(driver, cuModuleLoadData, &handle, use->module->image.data));
    use->handle = handle;
    use->next = *list_for(use);
    *list_for(use) = use;
    for (size_t i = 0; i < use->kernel_count; i++) {
        const Kernel *kernel = use->kernels[i];
        TRY_PREFIXED(load_function(driver, handle, kernel,
                                   demand_on(use, handle, kernel).shared_limit, was_loaded,
                                   &functions[kernel - plan->kernels]),
                     "kernel '%s': ", kernel->name);
    }
    return STATUS_OK;
}

// Returns whether the module has other users.
static bool leave(ModuleUse *use) {
    bool has_others = false;
    HOLD_MUTEX(&mutex);
    for (ModuleUse **at = list_for(use); *at;) {
        if (*at == use) {
            *at = use->next;
        } else {
            has_others |= is_use_of(*at, use->context, use->handle);
            at = &(*at)->next;
        }
    }
    return has_others;
}

static Status load_shared(Pool *pool, const Device *device, const Plan *plan, Modules *modules) {
    unsigned long long context;
    TRY(CUDA(&device->driver, cuCtxGetId, device->context, &context));
    NEW(pool, modules->uses, plan->module_count);
    for (const Kernel *kernel = plan->kernels; kernel < plan->kernels + plan->kernel_count;
         kernel++) {
        ModuleUse *use = &modules->uses[kernel->module];
        APPEND(pool, use->kernels, use->kernel_count, kernel);
    }
    for (size_t i = 0; i < plan->module_count; i++) {
        if (can_be_written(plan, i)) continue;
        ModuleUse *use = &modules->uses[i];
        use->context = context;
        use->module = &plan->modules[i];
        const Status status = join(&device->driver, plan, use, modules->functions);
        modules->handles[i] = use->handle;
        TRY(status);
    }
    return STATUS_OK;
}

static bool is_shared(const Modules *modules, size_t index) {
    return modules->uses && modules->uses[index].handle;
}

Status modules_load(Pool *pool, const Device *device, const Plan *plan, bool shares,
                    Modules *modules) {
    const Driver *driver = &device->driver;
    NEW(pool, modules->handles, plan->module_count);
    NEW(pool, modules->functions, plan->kernel_count);
    if (shares) TRY(load_shared(pool, device, plan, modules));
    for (size_t i = 0; i < plan->module_count; i++) {
        if (is_shared(modules, i)) continue;
        CUmodule handle;
        TRY(CUDA(driver, cuModuleLoadData, &handle, plan->modules[i].image.data));
        modules->handles[i] = handle;
    }
    for (size_t i = 0; i < plan->kernel_count; i++) {
        const Kernel *kernel = &plan->kernels[i];
        if (!is_shared(modules, kernel->module))
            TRY_PREFIXED(load_function(driver, modules->handles[kernel->module], kernel,
                                       kernel->shared_limit, false, &modules->functions[i]),
                         "kernel '%s': ", kernel->name);
    }
    return STATUS_OK;
}

void modules_free(const Device *device, const Plan *plan, Modules *modules) {
    for (size_t i = 0; modules->handles && i < plan->module_count; i++) {
        const bool has_others = is_shared(modules, i) && leave(&modules->uses[i]);
        if (modules->handles[i] && !has_others) device->driver.cuModuleUnload(modules->handles[i]);
    }
    *modules = (Modules){0};
}

void modules_abandon(const Plan *plan, Modules *modules) {
    for (size_t i = 0; i < plan->module_count; i++)
        if (is_shared(modules, i)) leave(&modules->uses[i]);
    *modules = (Modules){0};
}
