#include "aot/record/prune/prune.h"

#include <string.h>

#include "aot/record/prune/prune_cubin.h"
#include "bundle/bundle.h"

static Status prune_module(Pool *pool, const Plan *plan, size_t index, Pruning *pruning,
                           Module *module) {
    Symbols kernels = {0}, variables = {0};
    Bytes image;
    for (size_t i = 0; i < plan->kernel_count; i++)
        if (plan->kernels[i].module == index)
            APPEND(pool, kernels.items, kernels.count, plan->kernels[i].symbol);
    for (const Region *region = plan->regions; region < plan->regions + plan->region_count;
         region++)
        if (region->kind == REGION_GLOBAL && region->module == index)
            APPEND(pool, variables.items, variables.count, region->symbol);
    *module = plan->modules[index];
    const Status status = prune_cubin(pool, module->image, kernels, variables, &image);
    if (status == STATUS_INVALID) {
        const char *why = pool_format(pool, "module %zu: %s", index, failure_message());
        NEED(why);
        pruning->skipped[pruning->skipped_count++] = why;
        return STATUS_OK;
    }
    TRY(status);
    if (image.size < module->size) *module = (Module){digest_of(image), image.size, image};
    return STATUS_OK;
}

static uint64_t module_bytes(const Module *modules, size_t count) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += modules[i].size;
    return bytes;
}

static Status prune_modules(Pool *pool, const Plan *plan, Pruning *pruning) {
    const size_t count = plan->module_count;
    Plan pruned = *plan;
    size_t part_count;
    NEW(pool, pruning->skipped, count + 1);
    NEW(pool, pruned.modules, count);
    for (size_t i = 0; i < count; i++)
        TRY(prune_module(pool, plan, i, pruning, &pruned.modules[i]));
    if (module_bytes(pruned.modules, count) == module_bytes(plan->modules, count)) return STATUS_OK;
    pruning->modules = pruned.modules;
    return bundle_parts(pool, &pruned, &pruning->parts, &part_count);
}

void prune_plan(Pool *pool, const Plan *plan, Pruning *pruning) {
    failure_save(&pruning->fault, prune_modules(pool, plan, pruning));
}

bool prune_is_usable(const Pruning *pruning) { return pruning->parts && !pruning->fault.status; }

void prune_announce(const Events *events, const Plan *plan, const Pruning *pruning) {
    const bool is_used = prune_is_usable(pruning);
    const char *status = is_used ? "pruned" : pruning->fault.status ? "fallback" : "unchanged";
    const uint64_t original = module_bytes(plan->modules, plan->module_count),
                   kept = is_used ? module_bytes(pruning->modules, plan->module_count) : original;
    EVENT(events, "after_prune", ATTRIBUTE("status", value_string(status)),
          ATTRIBUTE("original_bytes", value_int((int64_t)original)),
          ATTRIBUTE("bytes", value_int((int64_t)kept)),
          {.name = "skipped", .list = pruning->skipped ? pruning->skipped : (const char *[]){NULL}},
          ATTRIBUTE("cause", value_string(pruning->fault.status ? pruning->fault.message : NULL)));
}
