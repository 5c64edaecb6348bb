#include "aot/manifest/lower/lowering.h"

Address lowering_address(const Lowering *lowering, const Argument *argument) {
    const PlacedBucket *bucket = lowering->bucket;
    if (bucket && argument->tensor == TENSOR_WIRE && bucket->wire != WIRE_NONE)
        return (Address){ADDRESS_TENSOR, bucket->wire, 0};
    if (bucket && argument->tensor >= TENSOR_WIRE)
        return (Address){ADDRESS_REGION, bucket->region, 0};
    const uint32_t size = type_size(lowering->plan->tensors[argument->tensor].type);
    return (Address){ADDRESS_TENSOR, (uint32_t)argument->tensor, argument->view.offset * size};
}

Type lowering_type(const Lowering *lowering, const Argument *argument) {
    if (argument->is_cast) return argument->type;
    const Address address = lowering_address(lowering, argument);
    return address.kind == ADDRESS_TENSOR ? lowering->plan->tensors[address.index].type
                                          : lowering->bucket->type;
}

Status lowering_needs_hopper(const Lowering *lowering, Place place, const char *what) {
    if (lowering->target.sm >= 90) return STATUS_OK;
    return MISTAKE(place, "%s needs sm_90 or later; take %s out of `arch`", what,
                   target_name(lowering->target).text);
}
