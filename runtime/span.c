#include "runtime/span.h"

#include <inttypes.h>

#include "base/round.h"

static _Atomic uint64_t mapped_bytes;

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

// A driver that doesn't know the attribute doesn't support it.
static bool supports(const Device *device, CUdevice_attribute attribute) {
    int value = 0;
    return device->driver.cuDeviceGetAttribute(&value, attribute, device->ordinal) ==
               CUDA_SUCCESS &&
           value;
}

// Asks for memory that NCCL can register: other processes can map it, and a network card can reach
// it. The driver may refuse what the device supports, as it does fabric handles with no IMEX
// channel. Each refusal then drops one wish, and NCCL copies through its own buffers instead.
static Status create_memory(const Device *device, CUmemLocation location, uint64_t bytes,
                            CUmemGenericAllocationHandle *memory) {
    bool has_files =
             supports(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
         has_fabric = supports(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED),
         has_rdma = supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    for (;;) {
        const CUmemAllocationProp wanted = {
            .type = CU_MEM_ALLOCATION_TYPE_PINNED,
            // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): these are flags
            .requestedHandleTypes = (has_files ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0) |
                                    (has_fabric ? CU_MEM_HANDLE_TYPE_FABRIC : 0),
            .location = location,
            .allocFlags.gpuDirectRDMACapable = has_rdma};
        const CUresult result = device->driver.cuMemCreate(memory, bytes, &wanted, 0);
        bool *wish = has_fabric ? &has_fabric : has_rdma ? &has_rdma : &has_files;
        if (result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY || !*wish)
            return driver_status(&device->driver, result, "cuMemCreate");
        *wish = false;
    }
}

Status addresses_map(const Device *device, uint64_t address, uint64_t bytes, bool zeroed) {
    const Driver *driver = &device->driver;
    const CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    TRY(create_memory(device, access.location, bytes, &memory));
    Status status = CUDA(driver, cuMemMap, address, bytes, 0, memory, 0);
    // From here the mapping alone keeps the memory.
    driver->cuMemRelease(memory);
    TRY(status);
    mapped_bytes += bytes;
    status = CUDA(driver, cuMemSetAccess, address, bytes, &access, 1);
    if (!status && zeroed) status = device_fill(device, address, 0, bytes);
    if (status) addresses_unmap(driver, address, bytes);
    return status;
}

void addresses_unmap(const Driver *driver, uint64_t address, uint64_t bytes) {
    driver->cuMemUnmap(address, bytes);
    mapped_bytes -= bytes;
}

uint64_t addresses_mapped_bytes(void) { return mapped_bytes; }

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

bool span_straddles(const Span *span, uint64_t address, uint64_t bytes) {
    for (size_t i = 0; i < span->piece_count; i++) {
        const uint64_t end = span->address + span->piece_ends[i];
        if (address < end && end < address + bytes) return true;
    }
    return false;
}

void span_empty(const Driver *driver, Span *span) {
    for (uint64_t i = 0, start = 0; i < span->piece_count; start = span->piece_ends[i++])
        addresses_unmap(driver, span->address + start, span->piece_ends[i] - start);
    pool_free(&span->pool);
    *span = (Span){.address = span->address};
}
