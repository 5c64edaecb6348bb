#include "runtime/routes.h"

#include "base/round.h"

enum { STAGING_ALIGNMENT = 512 };

// Where NCCL is to find these bytes: where they are, or next in the staging memory.
static CUdeviceptr place_for(const Memory *memory, CUdeviceptr staging, CollectiveBuffer buffer,
                             Route *route) {
    if (!memory_straddles(memory, buffer.address->offset, buffer.bytes))
        return buffer.address->offset;
    const CUdeviceptr staged = staging + route->staged_bytes;
    route->staged_bytes += round_up(buffer.bytes, STAGING_ALIGNMENT);
    return staged;
}

static Status redirect(Pool *pool, CollectiveBuffer buffer, CUdeviceptr to, Route *route) {
    const CUdeviceptr own = buffer.address->offset;
    buffer.address->offset = to;
    return buffer.is_written
               ? local_copies_add(pool, &route->after, (LocalCopy){own, to, buffer.bytes})
               : local_copies_add(pool, &route->before, (LocalCopy){to, own, buffer.bytes});
}

Status route_choose(Pool *pool, const Memory *memory, uint32_t place, CUdeviceptr staging,
                    Collective *collective, Route *route) {
    LOCAL_POOL(brief);
    CollectiveBuffer *buffers;
    size_t count;
    *route = (Route){0};
    TRY(collective_buffers(&brief, collective, &buffers, &count));
    if (!collective_is_in_place(collective)) {
        for (size_t i = 0; i < count; i++)
            TRY(redirect(pool, buffers[i], place_for(memory, staging, buffers[i], route), route));
        return STATUS_OK;
    }
    const bool is_gather = collective->kind == COLLECTIVE_ALL_GATHER;
    const CollectiveBuffer whole = buffers[is_gather], part = buffers[!is_gather];
    const CUdeviceptr start = place_for(memory, staging, whole, route);
    const uint64_t offset = collective_has_pieces(collective->kind) ? place * part.bytes : 0;
    TRY(redirect(pool, whole, start, route));
    return redirect(pool, part, start + offset, route);
}
