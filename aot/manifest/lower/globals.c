// Binds a manifest's `globals` to the __device__ and __constant__ variables of its modules.
#include <inttypes.h>
#include <string.h>

#include "aot/manifest/lower/launch_parts.h"
#include "aot/manifest/lower/nodes.h"

enum { VALUE_BYTES_MAX = 256 << 20 };

static Status find_variable(const Lowering *lowering, const TensorSpec *spec, uint32_t module,
                            CubinVariable *variable) {
    Suggestion suggestion = {.wanted = spec->global->symbol};
    for (size_t next = 0; cubin_next_variable(&lowering->cubins[module], &next, variable);) {
        if (strcmp(variable->symbol, suggestion.wanted) == 0) return STATUS_OK;
        suggestion_offer(&suggestion, variable->symbol);
    }
    return SUGGESTING(&suggestion,
                      MISTAKE(spec->place, "the module of kernel '%s' has no variable '%s'",
                              lowering->plan->kernels[spec->global->kernel].name,
                              suggestion.wanted));
}

static Status add_values(const Lowering *lowering, const TensorSpec *spec, const Tensor *tensor) {
    const GlobalSpec *global = spec->global;
    const uint64_t size = type_size(tensor->type), count = tensor_bytes(tensor) / size;
    const Place place = expression_place(global->values[0]);
    Plan *plan = lowering->plan;
    uint8_t *bytes;
    if (name_index(value_types, type_names[tensor->type]) < 0)
        return MISTAKE(
            place,
            "a manifest has no %s values; declare it as integers of that size, and give their bits",
            type_names[tensor->type]);
    if (global->value_count != 1 && global->value_count != count)
        return MISTAKE(place,
                       "'%s' has %" PRIu64
                       " elements, and this gives %zu; give one for each, or one for all",
                       tensor->name, count, global->value_count);
    if (count * size > VALUE_BYTES_MAX)
        return MISTAKE(place, "a global with a value can have at most %d MiB; fill '%s' in a graph",
                       VALUE_BYTES_MAX >> 20, tensor->name);
    NEW(lowering->pool, bytes, count * size);
    for (size_t i = 0; i < count; i++)
        TRY(value_encode(lowering, spec->type, global->values[i % global->value_count],
                         bytes + i * size));
    APPEND(lowering->pool, plan->constants, plan->constant_count,
           (Constant){{ADDRESS_REGION, tensor->region, 0}, {bytes, count * size}});
    return STATUS_OK;
}

// The name of the global that is already bound to this variable, or NULL.
static const char *bound_name(const Lowering *lowering, uint32_t module, const char *symbol) {
    for (size_t i = 0; i < lowering->global_count; i++) {
        const TensorSpec *spec = lowering->program->specs[lowering->globals[i].tensor];
        if (lowering->globals[i].module == module && strcmp(spec->global->symbol, symbol) == 0)
            return spec->name;
    }
    return NULL;
}

static Status lower_global(Lowering *lowering, uint32_t index) {
    const TensorSpec *spec = lowering->program->specs[index];
    Plan *plan = lowering->plan;
    Tensor *tensor = &plan->tensors[index];
    const uint32_t module = plan->kernels[spec->global->kernel].module;
    CubinVariable variable;
    TRY(find_variable(lowering, spec, module, &variable));
    if (variable.size != tensor_bytes(tensor))
        return MISTAKE(spec->place, "the variable '%s' has %" PRIu64 " bytes, and %s has %" PRIu64,
                       variable.symbol, variable.size, tensor_show(lowering->pool, tensor),
                       tensor_bytes(tensor));
    const char *other = bound_name(lowering, module, variable.symbol);
    if (other) return MISTAKE(spec->place, "'%s' already names this variable; keep one", other);
    tensor->region = (uint32_t)plan->region_count;
    // Its declaration promises no more.
    tensor->alignment = type_size(tensor->type);
    APPEND(lowering->pool, plan->regions, plan->region_count,
           (Region){REGION_GLOBAL, module, spec->global->symbol, .size = variable.size});
    APPEND(lowering->pool, lowering->globals, lowering->global_count,
           (PlacedGlobal){index, module, variable.is_constant});
    return spec->global->value_count ? add_values(lowering, spec, tensor) : STATUS_OK;
}

// A file that is compiled twice has each of its variables twice.
static Status check_other_modules(const Lowering *lowering, const TensorSpec *spec) {
    const KernelSpec *kernels = lowering->manifest->kernels, *own = &kernels[spec->global->kernel];
    for (size_t k = 0; k < lowering->plan->kernel_count; k++) {
        const uint32_t module = lowering->plan->kernels[k].module;
        CubinVariable variable;
        if (strcmp(kernels[k].source, own->source) == 0 &&
            !bound_name(lowering, module, spec->global->symbol) &&
            find_variable(lowering, spec, module, &variable) == STATUS_OK)
            return MISTAKE(spec->place,
                           "'%s' has other defines or options than '%s', and so a '%s' of its own; "
                           "make them alike, or add a global for that one too",
                           kernels[k].name, own->name, spec->global->symbol);
    }
    return STATUS_OK;
}

Status globals_lower(Lowering *lowering) {
    for (uint32_t i = 0; i < lowering->program->tensor_count; i++)
        if (lowering->program->specs[i]->global) TRY(lower_global(lowering, i));
    for (size_t i = 0; i < lowering->global_count; i++)
        TRY(check_other_modules(lowering, lowering->program->specs[lowering->globals[i].tensor]));
    return STATUS_OK;
}
