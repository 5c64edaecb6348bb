#include "aot/manifest/arguments.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#include "aot/manifest/launch.h"
#include "aot/manifest/tensor_maps.h"
#include "base/round.h"

// As CUDA 13 declares CUtensorMap.
enum { TENSOR_MAP_ALIGNMENT = 128 };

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

// An argument as C lays it out. A struct is `length` of the step's arguments.
typedef struct {
    uint64_t size, alignment;
    size_t length;
} Layout;

static Layout layout_of(const Argument *argument) {
    if (argument->map) return (Layout){TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT, 1};
    if (argument->use == USE_VALUE)
        return (Layout){type_size(argument->type), type_size(argument->type), 1};
    if (argument->use != USE_OPEN) return (Layout){sizeof(uint64_t), sizeof(uint64_t), 1};
    Layout whole = {0, 1, 1};
    while (argument[whole.length].use != USE_CLOSE) {
        const Layout member = layout_of(&argument[whole.length]);
        whole.size = round_up(whole.size, member.alignment) + member.size;
        whole.length += member.length;
        if (member.alignment > whole.alignment) whole.alignment = member.alignment;
    }
    return (Layout){round_up(whole.size, whole.alignment), whole.alignment, whole.length + 1};
}

static Status write_argument(const Lowering *lowering, const Argument *argument, uint32_t at,
                             uint8_t *block, Launch *launch) {
    if (argument->use == USE_VALUE)
        return value_encode(lowering, argument->type, argument->value, block + at);
    if (argument->use == USE_NULL) return STATUS_OK;
    if (argument->use == USE_OPEN) {
        uint64_t offset = 0;
        for (const Argument *member = argument + 1; member->use != USE_CLOSE;) {
            const Layout layout = layout_of(member);
            offset = round_up(offset, layout.alignment);
            TRY(write_argument(lowering, member, at + (uint32_t)offset, block, launch));
            offset += layout.size;
            member += layout.length;
        }
        return STATUS_OK;
    }
    Relocation relocation = {.at = at, .address = lowering_address(lowering, argument)};
    if (argument->map) {
        TRY(launch_needs_hopper(lowering, argument->place, "a tensor map"));
        TRY(tensor_map_lower(lowering->pool, argument, relocation.address, lowering->fields,
                             lowering->plan));
        relocation = (Relocation){RELOCATE_TENSOR_MAP, at,
                                  .tensor_map = (uint32_t)lowering->plan->tensor_map_count - 1};
    }
    APPEND(lowering->pool, launch->relocations, launch->relocation_count, relocation);
    return STATUS_OK;
}

static char kind_of(const Argument *argument) {
    if (argument->use == USE_VALUE)
        return is_float(argument->type) ? PARAMETER_FLOAT : PARAMETER_INTEGER;
    return argument->map || argument->use == USE_OPEN ? PARAMETER_OTHER : PARAMETER_POINTER;
}

static const char *kind_name(char kind) {
    switch (kind) {
    case PARAMETER_POINTER: return "a pointer";
    case PARAMETER_FLOAT: return "a float";
    case PARAMETER_INTEGER: return "an integer";
    default: return "a struct";
    }
}

static const char *argument_name(const Argument *argument) {
    if (argument->map) return "tensor map";
    if (argument->use == USE_VALUE) return type_names[argument->type];
    if (argument->use == USE_NULL) return "null pointer";
    return argument->use == USE_OPEN ? "struct" : "tensor's pointer";
}

static Status check_argument(const Lowering *lowering, const Step *step, const Argument *argument,
                             size_t index) {
    const char *kernel = lowering->manifest->kernels[step->kernel].name,
               *kinds = lowering->kernels[step->kernel].parameter_kinds;
    const uint64_t given = layout_of(argument).size;
    const uint32_t taken = lowering->details[step->kernel].parameters[index].size;
    if (given != taken)
        return MISTAKE(argument->place, "argument %zu of '%s' is %u byte%s, and this %s is %zu",
                       index + 1, kernel, taken, taken == 1 ? "" : "s", argument_name(argument),
                       (size_t)given);
    if (index < strlen(kinds) && kinds[index] != PARAMETER_OTHER &&
        tolower(kinds[index]) != kind_of(argument))
        return MISTAKE(argument->place, "argument %zu of '%s' is %s, and this is %s", index + 1,
                       kernel, kind_name((char)tolower(kinds[index])),
                       kind_name(kind_of(argument)));
    return STATUS_OK;
}

// A capital letter is a promise in a Triton signature, which the machine code relies on.
static Status check_promise(const Lowering *lowering, const Step *step, const Argument *argument,
                            size_t index, const uint8_t *written) {
    const char *kinds = lowering->kernels[step->kernel].parameter_kinds;
    if (index >= strlen(kinds) || !isupper(kinds[index])) return STATUS_OK;
    uint64_t bits = written[0];
    if (argument->use != USE_VALUE && argument->use != USE_NULL) {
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
    size_t count = 0;
    for (size_t i = 0; i < step->argument_count; i += layout_of(&step->arguments[i]).length)
        count++;
    if (count != kernel->parameter_count)
        return MISTAKE(step->place, "'%s' takes %zu argument%s, and this gives %zu",
                       lowering->manifest->kernels[step->kernel].name, kernel->parameter_count,
                       kernel->parameter_count == 1 ? "" : "s", count);
    uint8_t *block;
    NEW(lowering->pool, block, kernel->argument_bytes);
    launch->arguments = (Bytes){block, kernel->argument_bytes};
    const Argument *argument = step->arguments;
    for (size_t i = 0; i < count; i++, argument += layout_of(argument).length) {
        TRY(check_argument(lowering, step, argument, i));
        TRY(write_argument(lowering, argument, kernel->parameters[i].offset, block, launch));
        TRY(check_promise(lowering, step, argument, i, block + kernel->parameters[i].offset));
    }
    return STATUS_OK;
}
