#include "aot/manifest/lower.h"

#include <math.h>
#include <string.h>

#include "aot/manifest/collectives.h"
#include "aot/manifest/gradients.h"
#include "aot/manifest/sync.h"
#include "aot/passes/layout.h"
#include "bundle/cubin.h"

typedef struct {
    Pool *pool;
    const Manifest *manifest;
    Field *fields;              // with a hook's too
    const PlacedBucket *bucket; // of the step at hand, or NULL
    Target target;
    const CompiledKernel *kernels;
    Cubin *cubins;
    CubinKernel *details;
    Plan *plan;
} Lowering;

// As source text: a string stands for itself, so it can name a type.
static Status write_evaluated(Text *text, const Expression *expression, const Field *fields) {
    Value value;
    TRY(expression_evaluate(expression, fields, false, &value));
    if (value.type == VALUE_STRING)
        text_add(text, value.string);
    else
        value_write(text, value);
    return STATUS_OK;
}

Status kernel_entry(Pool *pool, const KernelSpec *kernel, const Field *fields, const char **entry) {
    Text text = {.pool = pool};
    for (size_t i = 0; i < kernel->entry_count; i++) {
        text_add(&text, kernel->entry[i].text);
        if (kernel->entry[i].expression)
            TRY(write_evaluated(&text, kernel->entry[i].expression, fields));
    }
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] == '\n') text.data[i] = ' ';
    return text_to_string(&text, entry);
}

Status kernel_options(Pool *pool, const KernelSpec *kernel, const Field *fields,
                      const char ***options, size_t *count) {
    *count = kernel->define_count + kernel->option_count;
    NEW(pool, *options, *count);
    for (size_t i = 0; i < kernel->define_count; i++) {
        Text text = {.pool = pool};
        text_format(&text, "-D%s=", kernel->defines[i].name);
        TRY(write_evaluated(&text, kernel->defines[i].value, fields));
        TRY(text_to_string(&text, &(*options)[i]));
        if (strchr((*options)[i], '\n'))
            return MISTAKE(expression_place(kernel->defines[i].value), "a define must be one line");
    }
    for (size_t i = 0; i < kernel->option_count; i++)
        (*options)[kernel->define_count + i] = kernel->options[i];
    return STATUS_OK;
}

static Status lower_kernels(Lowering *lowering) {
    Plan *plan = lowering->plan;
    NEW(lowering->pool, lowering->cubins, plan->module_count);
    for (size_t i = 0; i < plan->module_count; i++)
        TRY(cubin_open(plan->modules[i].image, &lowering->cubins[i]));
    plan->kernel_count = lowering->manifest->kernel_count;
    NEW(lowering->pool, plan->kernels, plan->kernel_count);
    NEW(lowering->pool, lowering->details, plan->kernel_count);
    for (size_t i = 0; i < plan->kernel_count; i++) {
        const KernelSpec *spec = &lowering->manifest->kernels[i];
        const CompiledKernel *compiled = &lowering->kernels[i];
        plan->kernels[i] =
            (Kernel){.name = spec->name, .symbol = compiled->symbol, .module = compiled->module};
        TRY(at_place(spec->entry_place,
                     cubin_kernel(lowering->pool, &lowering->cubins[compiled->module],
                                  compiled->symbol, &lowering->details[i])));
    }
    return STATUS_OK;
}

static Status lower_tensor(const Lowering *lowering, const TensorSpec *spec, Tensor *tensor) {
    *tensor = (Tensor){.name = spec->name,
                       .role = spec->role,
                       .type = spec->type,
                       .rank = spec->rank,
                       .alignment = TENSOR_ALIGNMENT,
                       .region = REGION_NONE};
    NEW(lowering->pool, tensor->axes, spec->rank);
    uint64_t elements = 1;
    for (size_t a = spec->rank; a-- > 0;) {
        int64_t size;
        TRY(expression_integer(spec->shape[a], lowering->fields, "a tensor's size", 1,
                               PLAN_BYTES_MAX, &size));
        tensor->axes[a] = (Axis){(uint64_t)size, elements};
        if (__builtin_mul_overflow(elements, size, &elements) ||
            elements > PLAN_BYTES_MAX / type_size(spec->type))
            return MISTAKE(spec->place, "tensor '%s' is larger than 16 TiB", spec->name);
    }
    while (tensor->alignment > tensor_bytes(tensor)) tensor->alignment /= 2;
    return STATUS_OK;
}

static Status write_float(const Lowering *lowering, const Argument *argument, uint8_t *to) {
    Value value;
    const Place place = expression_place(argument->value);
    TRY(expression_evaluate(argument->value, lowering->fields, true, &value));
    if (value.type != VALUE_INT && value.type != VALUE_FLOAT)
        return MISTAKE(place, "an %s must be a number, and this is %s", type_names[argument->type],
                       value_kind(value));
    const double real = value_real(value);
    if (argument->type == TYPE_F64) {
        memcpy(to, &real, sizeof real);
        return STATUS_OK;
    }
    const float single = (float)real;
    if (isinf(single) || (real != 0 && single == 0))
        return MISTAKE(place, "%s is out of an f32's range", value_show(lowering->pool, value));
    memcpy(to, &single, sizeof single);
    return STATUS_OK;
}

static Status write_integer(const Lowering *lowering, const Argument *argument, uint8_t *to) {
    const uint32_t size = type_size(argument->type);
    const bool is_signed = argument->type >= TYPE_I8 && argument->type <= TYPE_I64;
    const int bits = argument->type == TYPE_BOOL ? 1 : 8 * (int)size - (is_signed || size == 8);
    const int64_t most = (int64_t)((UINT64_C(1) << bits) - 1);
    Value value;
    TRY(expression_evaluate(argument->value, lowering->fields, false, &value));
    if (value.type != VALUE_BOOL) {
        const char *what = pool_format(lowering->pool, "this %s", type_names[argument->type]);
        NEED(what);
        TRY(expression_integer(argument->value, lowering->fields, what, is_signed ? -most - 1 : 0,
                               most, &value.integer));
    }
    for (uint32_t i = 0; i < size; i++) to[i] = (uint8_t)((uint64_t)value.integer >> 8 * i);
    return STATUS_OK;
}

static const char *kind_name(char kind) {
    return kind == PARAMETER_POINTER ? "a pointer"
           : kind == PARAMETER_FLOAT ? "a float"
                                     : "an integer";
}

static Status check_argument(const Lowering *lowering, const Step *step, size_t index) {
    const Argument *argument = &step->arguments[index];
    const char *kernel = lowering->manifest->kernels[step->kernel].name,
               *kinds = lowering->kernels[step->kernel].parameter_kinds;
    const bool is_value = argument->use == USE_VALUE;
    const uint32_t given = is_value ? type_size(argument->type) : sizeof(uint64_t),
                   taken = lowering->details[step->kernel].parameters[index].size;
    if (given != taken)
        return MISTAKE(argument->place, "argument %zu of '%s' is %u byte%s, and this %s is %u",
                       index + 1, kernel, taken, taken == 1 ? "" : "s",
                       is_value ? type_names[argument->type] : "tensor's pointer", given);
    char kind = PARAMETER_POINTER;
    if (is_value)
        kind = argument->type == TYPE_F32 || argument->type == TYPE_F64 ? PARAMETER_FLOAT
                                                                        : PARAMETER_INTEGER;
    if (index < strlen(kinds) && kinds[index] != '?' && kinds[index] != kind)
        return MISTAKE(argument->place, "argument %zu of '%s' is %s, and this is %s", index + 1,
                       kernel, kind_name(kinds[index]), kind_name(kind));
    return STATUS_OK;
}

static Address address_of(const Lowering *lowering, const Argument *argument) {
    const PlacedBucket *bucket = lowering->bucket;
    if (bucket && argument->tensor == TENSOR_WIRE && bucket->wire != WIRE_NONE)
        return (Address){ADDRESS_TENSOR, bucket->wire, 0};
    if (bucket && argument->tensor >= TENSOR_WIRE)
        return (Address){ADDRESS_REGION, bucket->region, 0};
    return (Address){ADDRESS_TENSOR, (uint32_t)argument->tensor, 0};
}

static Status lower_arguments(const Lowering *lowering, const Step *step, Launch *launch) {
    const CubinKernel *kernel = &lowering->details[step->kernel];
    if (step->argument_count != kernel->parameter_count)
        return MISTAKE(step->place, "'%s' takes %zu argument%s, and this gives %zu",
                       lowering->manifest->kernels[step->kernel].name, kernel->parameter_count,
                       kernel->parameter_count == 1 ? "" : "s", step->argument_count);
    uint8_t *block;
    NEW(lowering->pool, block, kernel->argument_bytes);
    launch->arguments = (Bytes){block, kernel->argument_bytes};
    for (size_t i = 0; i < step->argument_count; i++) {
        const Argument *argument = &step->arguments[i];
        const uint32_t at = kernel->parameters[i].offset;
        TRY(check_argument(lowering, step, i));
        if (argument->use != USE_VALUE)
            APPEND(lowering->pool, launch->relocations, launch->relocation_count,
                   (Relocation){.at = at, .address = address_of(lowering, argument)});
        else if (argument->type == TYPE_F32 || argument->type == TYPE_F64)
            TRY(write_float(lowering, argument, block + at));
        else
            TRY(write_integer(lowering, argument, block + at));
    }
    return STATUS_OK;
}

static Status lower_extents(const Lowering *lowering, const Extents *extents, const char *what,
                            uint32_t sizes[3]) {
    for (int i = 0; i < 3; i++) {
        int64_t size = 1;
        if (extents->sizes[i])
            TRY(expression_integer(extents->sizes[i], lowering->fields, what, 1, INT32_MAX, &size));
        sizes[i] = (uint32_t)size;
    }
    return STATUS_OK;
}

static Status lower_launch(const Lowering *lowering, const Step *step, Launch *launch) {
    const CubinKernel *details = &lowering->details[step->kernel];
    *launch = (Launch){.kernel = (uint32_t)step->kernel};
    TRY(lower_arguments(lowering, step, launch));
    TRY(lower_extents(lowering, &step->grid, "a grid's size", launch->grid));
    TRY(at_place(step->grid.place, kernel_check_grid(details, launch->grid)));
    TRY(lower_extents(lowering, &step->block, "a block's size", launch->block));
    TRY(at_place(step->block.place, kernel_check_block(details, launch->block)));
    int64_t shared = 0;
    if (step->shared)
        TRY(expression_integer(step->shared, lowering->fields, "shared", 0, UINT32_MAX, &shared));
    launch->shared = (uint32_t)shared;
    TRY(at_place(step->shared ? expression_place(step->shared) : step->place,
                 kernel_check_shared(details, lowering->target, launch->shared)));
    Kernel *kernel = &lowering->plan->kernels[step->kernel];
    if (launch->shared > kernel->shared_limit) kernel->shared_limit = launch->shared;
    return STATUS_OK;
}

static Memset lower_zero(const Plan *plan, size_t tensor) {
    const uint64_t bytes = tensor_bytes(&plan->tensors[tensor]);
    const uint32_t size = bytes % 4 ? 1 : 4;
    return (Memset){.to = {ADDRESS_TENSOR, (uint32_t)tensor, 0},
                    .element_size = size,
                    .width = bytes / size,
                    .height = 1};
}

static Status note_access(const Lowering *lowering, const Argument *argument, Access access,
                          const bool *written, Accesses *accesses) {
    const Tensor *tensor = &lowering->plan->tensors[access.resource];
    if (argument->use != USE_OUT && tensor->role == ROLE_SCRATCH && !written[access.resource])
        return MISTAKE(argument->place,
                       "'%s' is read before this graph writes it, and scratch doesn't last "
                       "between launches; add a zero step, or make it state",
                       tensor->name);
    APPEND(lowering->pool, accesses->items, accesses->count, access);
    return STATUS_OK;
}

// The resources are the tensors, then the modules, and then the groups of gradients.
static Status note_accesses(const Lowering *lowering, const Step *step, uint32_t node,
                            bool *written, Accesses *accesses) {
    Plan *plan = lowering->plan;
    const PlacedBucket *bucket = lowering->bucket;
    const size_t first = accesses->count;
    for (size_t i = 0; i < step->argument_count; i++) {
        const Argument *argument = &step->arguments[i];
        if (argument->use == USE_VALUE) continue;
        const Address address = address_of(lowering, argument);
        const bool is_bucket = bucket && address.kind == ADDRESS_REGION;
        for (size_t t = 0; t < (is_bucket ? bucket->tensor_count : 1); t++) {
            const Access access = {node, is_bucket ? bucket->tensors[t] : address.index,
                                   argument->use != USE_IN};
            TRY(note_access(lowering, argument, access, written, accesses));
        }
    }
    for (size_t i = first; i < accesses->count; i++) {
        if (!accesses->items[i].writes) continue;
        written[accesses->items[i].resource] = true;
        plan->tensors[accesses->items[i].resource].flags |= TENSOR_WRITTEN;
    }
    // Nothing says which of a module's __device__ variables a kernel uses, so its kernels keep
    // their order.
    const uint32_t module = step->kind == STEP_LAUNCH ? plan->kernels[step->kernel].module : 0;
    if (step->kind == STEP_LAUNCH && lowering->cubins[module].has_variables)
        APPEND(lowering->pool, accesses->items, accesses->count,
               (Access){node, (uint32_t)plan->tensor_count + module, true});
    // So do a group's buckets, whatever else the schedule may reorder.
    if (step->kind == STEP_COLLECTIVE && bucket)
        APPEND(lowering->pool, accesses->items, accesses->count,
               (Access){node, (uint32_t)(plan->tensor_count + plan->module_count + step->group),
                        true});
    return STATUS_OK;
}

static Status lower_step(const Lowering *lowering, const Step *step, Node *node, double *flops) {
    if (step->kind == STEP_ZERO) {
        *node = (Node){.kind = NODE_MEMSET,
                       .memset = lower_zero(lowering->plan, step->arguments[0].tensor)};
        return STATUS_OK;
    }
    if (step->kind == STEP_COLLECTIVE) {
        const Address from = address_of(lowering, &step->arguments[0]),
                      to = address_of(lowering, &step->arguments[step->argument_count - 1]);
        return collective_lower(lowering->pool, lowering->manifest, lowering->fields, step,
                                lowering->plan, from, to, lowering->bucket, node);
    }
    if (step->flops) TRY(expression_real(step->flops, lowering->fields, "flops", 0, 1e21, flops));
    return lower_launch(lowering, step, &node->launch);
}

static Status lower_graph(Lowering *lowering, const Lowered *lowered, size_t index) {
    const Manifest *manifest = lowering->manifest;
    const Plan *plan = lowering->plan;
    Graph *graph = &plan->graphs[index];
    Accesses *accesses = &lowered->accesses[index];
    BoundStep *steps;
    bool *written;
    *graph = (Graph){.name = manifest->graphs[index].name};
    TRY(sync_expand(lowering->pool, manifest, lowered->gradients, &manifest->graphs[index], &steps,
                    &graph->node_count));
    accesses->resource_count = plan->tensor_count + plan->module_count + manifest->gradient_count;
    NEW(lowering->pool, graph->nodes, graph->node_count);
    NEW(lowering->pool, lowered->flops[index], graph->node_count);
    NEW(lowering->pool, written, plan->tensor_count);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        lowering->bucket = steps[i].bucket;
        if (steps[i].bucket)
            lowering->fields[manifest->field_count].value =
                value_int((int64_t)steps[i].bucket->length);
        TRY(lower_step(lowering, steps[i].step, &graph->nodes[i], &lowered->flops[index][i]));
        TRY(note_accesses(lowering, steps[i].step, i, written, accesses));
    }
    return STATUS_OK;
}

Status manifest_lower(Pool *pool, const Manifest *manifest, const Identity *identity,
                      const CompiledKernel *kernels, Plan *plan, Lowered *lowered) {
    Lowering lowering = {.pool = pool,
                         .manifest = manifest,
                         .target = identity->target,
                         .kernels = kernels,
                         .plan = plan};
    TRY(gradients_hook_fields(pool, identity->fields, identity->field_count, &lowering.fields));
    TRY(lower_kernels(&lowering));
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        APPEND(pool, plan->tensors, plan->tensor_count, (Tensor){0});
        TRY(lower_tensor(&lowering, &manifest->tensors[i], &plan->tensors[i]));
    }
    TRY(sync_place(pool, manifest, identity->fields, plan, &lowered->gradients));
    plan->graph_count = manifest->graph_count;
    NEW(pool, plan->graphs, plan->graph_count);
    NEW(pool, lowered->accesses, plan->graph_count);
    NEW(pool, lowered->flops, plan->graph_count);
    for (size_t i = 0; i < plan->graph_count; i++) TRY(lower_graph(&lowering, lowered, i));
    return STATUS_OK;
}
