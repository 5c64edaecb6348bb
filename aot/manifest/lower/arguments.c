// Lays a launch's arguments out as its kernel's machine code takes them.
#include <math.h>
#include <string.h>

#include "aot/manifest/lower/declarations.h"
#include "aot/manifest/lower/launch_parts.h"

static Status write_float(const Lowering *lowering, Type type, const Expression *expression,
                          uint8_t *to) {
    Value value;
    const Place place = expression_place(expression);
    TRY(expression_evaluate(expression, lowering->fields, true, &value));
    if (!value_is_number(value))
        return MISTAKE(place, "an %s must be a number, and this is %s", type_names[type],
                       value_kind(value));
    const double real = value_real(value);
    if (type == TYPE_F64) {
        memcpy(to, &real, sizeof real);
        return STATUS_OK;
    }
    const float single = (float)real;
    if (isinf(single) || (real != 0 && single == 0))
        return MISTAKE(place, "%s is out of an f32's range", value_show(lowering->pool, value));
    memcpy(to, &single, sizeof single);
    return STATUS_OK;
}

static Status write_integer(const Lowering *lowering, Type type, const Expression *expression,
                            uint8_t *to) {
    const uint32_t size = type_size(type);
    const bool is_signed = type >= TYPE_I8 && type <= TYPE_I64;
    const int bits = type == TYPE_BOOL ? 1 : 8 * (int)size - (is_signed || size == 8);
    const int64_t most = (int64_t)((UINT64_C(1) << bits) - 1);
    Value value;
    TRY(expression_evaluate(expression, lowering->fields, false, &value));
    if (value.type != VALUE_BOOL) {
        const char *what = pool_format(lowering->pool, "this %s", type_names[type]);
        NEED(what);
        TRY(expression_integer(expression, lowering->fields, what, is_signed ? -most - 1 : 0, most,
                               &value.integer));
    }
    for (uint32_t i = 0; i < size; i++) to[i] = (uint8_t)((uint64_t)value.integer >> 8 * i);
    return STATUS_OK;
}

static bool is_float(Type type) { return type == TYPE_F32 || type == TYPE_F64; }

Status value_encode(const Lowering *lowering, Type type, const Expression *expression,
                    uint8_t *to) {
    return (is_float(type) ? write_float : write_integer)(lowering, type, expression, to);
}

static Status write_leaf(const Lowering *lowering, const Argument *argument, uint32_t at,
                         uint8_t *bytes, Launch *launch) {
    if (argument->use == USE_VALUE)
        return value_encode(lowering, argument->type, argument->value, bytes + at);
    if (argument->use == USE_NULL) return STATUS_OK;
    Relocation relocation = {.at = at, .address = lowering_address(lowering, argument)};
    if (argument->map) {
        TRY(lowering_needs_hopper(lowering, argument->place, "a tensor map"));
        TRY(tensor_map_lower(lowering, argument, relocation.address));
        relocation = (Relocation){RELOCATE_TENSOR_MAP, at,
                                  .tensor_map = (uint32_t)lowering->plan->tensor_map_count - 1};
    }
    APPEND(lowering->pool, launch->relocations, launch->relocation_count, relocation);
    return STATUS_OK;
}

// A Triton signature can promise multiples of 16, which the machine code then relies on.
static Status check_multiple_of_16(const Lowering *lowering, const Argument *argument, size_t index,
                                   const uint8_t *written) {
    uint64_t bits = written[0];
    if (is_tensor(argument)) {
        const Address address = lowering_address(lowering, argument);
        bits = address.offset;
        if (address.kind == ADDRESS_TENSOR)
            bits |= lowering->plan->tensors[address.index].alignment;
    }
    if (bits % 16 == 0) return STATUS_OK;
    return MISTAKE(
        argument->place,
        "argument %zu may not be a multiple of 16; take :16 out of the kernel's signature",
        index + 1);
}

Status arguments_lower(const Lowering *lowering, const Step *step, Launch *launch) {
    const CubinKernel *kernel = &lowering->details[step->kernel];
    const Prototype *prototype = &lowering->kernels[step->kernel].prototype;
    Leaf *leaves;
    size_t count;
    uint8_t *bytes;
    TRY(leaves_list(lowering->step_pool, step, &leaves, &count));
    TRY(declarations_check(lowering, step, leaves, count));
    NEW(lowering->pool, bytes, kernel->argument_bytes);
    launch->arguments = (Bytes){bytes, kernel->argument_bytes};
    for (const Leaf *leaf = leaves; leaf < leaves + count; leaf++) {
        const uint32_t at = kernel->parameters[leaf->parameter].offset + (uint32_t)leaf->offset;
        TRY(write_leaf(lowering, leaf->argument, at, bytes, launch));
        if (leaf->parameter < prototype->count &&
            prototype->parameters[leaf->parameter].flags & DECLARED_16)
            TRY(check_multiple_of_16(lowering, leaf->argument, leaf->parameter, bytes + at));
    }
    return STATUS_OK;
}
