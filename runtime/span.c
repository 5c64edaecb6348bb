#include "runtime/span.h"

#include <inttypes.h>

#include "base/round.h"

uint64_t whole_pages(uint64_t bytes) { return round_up(bytes, ARENA_PAGE_BYTES); }

// The driver takes the address as a hint, and gives another without an error.
Status addresses_reserve(const Driver *driver, uint64_t address, uint64_t bytes) {
    CUdeviceptr given = 0;
    TRY(CUDA(driver, cuMemAddressReserve, &given, bytes, ARENA_PAGE_BYTES, address, 0));
    if (given == address) return STATUS_OK;
    driver->cuMemAddressFree(given, bytes);
    return FAILURE(STATUS_ENVIRONMENT,
                   "something else in this process has the addresses from 0x%" PRIx64, address);
}

Status addresses_map(const Device *device, uint64_t address, uint64_t bytes, bool zeroed) {
    const Driver *driver = &device->driver;
    const CUmemAllocationProp where = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal}};
    const CUmemAccessDesc access = {where.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    TRY(CUDA(driver, cuMemCreate, &memory, bytes, &where, 0));
    Status status = CUDA(driver, cuMemMap, address, bytes, 0, memory, 0);
    // From here the mapping alone keeps the memory.
    driver->cuMemRelease(memory);
    TRY(status);
    status = CUDA(driver, cuMemSetAccess, address, bytes, &access, 1);
    if (!status && zeroed) status = device_fill(device, address, 0, bytes);
    if (status) driver->cuMemUnmap(address, bytes);
    return status;
}

Status span_grow(const Device *device, Span *span, uint64_t bytes, bool zeroed) {
    bytes = whole_pages(bytes);
    if (bytes <= span->bytes) return STATUS_OK;
    APPEND(&span->pool, span->piece_ends, span->piece_count, bytes);
    const Status status =
        addresses_map(device, span->address + span->bytes, bytes - span->bytes, zeroed);
    if (status)
        span->piece_count--;
    else
        span->bytes = bytes;
    return status;
}

void span_empty(const Driver *driver, Span *span) {
    for (uint64_t i = 0, start = 0; i < span->piece_count; start = span->piece_ends[i++])
        driver->cuMemUnmap(span->address + start, span->piece_ends[i] - start);
    pool_free(&span->pool);
    *span = (Span){.address = span->address};
}
