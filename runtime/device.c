#include "runtime/device.h"

#include "bundle/cubin.h"

static Status read_attribute(const Device *device, CUdevice_attribute attribute, uint32_t *value) {
    int read = 0;
    TRY(CUDA(&device->driver, cuDeviceGetAttribute, &read, attribute, device->ordinal));
    *value = (uint32_t)read;
    return STATUS_OK;
}

Status device_open(Device *device) {
    *device = (Device){0};
    const Driver *driver = &device->driver;
    TRY(driver_open(&device->driver));
    const CUresult result = driver->cuCtxGetCurrent(&device->context);
    if (result == CUDA_ERROR_NOT_INITIALIZED || (result == CUDA_SUCCESS && !device->context))
        return FAILURE(
            STATUS_INVALID,
            "this thread has no CUDA context; call cudaSetDevice or cuCtxSetCurrent first");
    TRY(driver_status(driver, result, "cuCtxGetCurrent"));
    TRY(CUDA(driver, cuCtxGetDevice, &device->ordinal));
    uint32_t major, minor;
    int version = 0;
    size_t memory = 0;
    TRY(read_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major));
    TRY(read_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor));
    TRY(read_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &device->sm_count));
    TRY(read_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                       &device->shared_limit));
    TRY(CUDA(driver, cuDriverGetVersion, &version));
    TRY(CUDA(driver, cuDeviceTotalMem, &memory, device->ordinal));
    device->sm = 10 * major + minor;
    device->driver_version = (uint32_t)version;
    device->memory = memory;
    return STATUS_OK;
}

Status device_start(Device *device, int ordinal) {
    const Driver *driver = &device->driver;
    TRY(driver_open(&device->driver));
    TRY(CUDA(driver, cuInit, 0));
    TRY(CUDA(driver, cuDeviceGet, &device->ordinal, ordinal));
    TRY(CUDA(driver, cuDevicePrimaryCtxRetain, &device->context, device->ordinal));
    TRY(CUDA(driver, cuCtxSetCurrent, device->context));
    return device_open(device);
}

Status device_enter(const Device *device, bool *pushed) {
    CUcontext current = NULL;
    *pushed = false;
    TRY(CUDA(&device->driver, cuCtxGetCurrent, &current));
    if (current == device->context) return STATUS_OK;
    TRY(CUDA(&device->driver, cuCtxPushCurrent, device->context));
    *pushed = true;
    return STATUS_OK;
}

void device_leave(const Device *device, bool pushed) {
    CUcontext popped;
    if (pushed) device->driver.cuCtxPopCurrent(&popped);
}

Status device_fill(const Device *device, CUdeviceptr address, uint8_t value, uint64_t bytes) {
    const Driver *driver = &device->driver;
    CUstream stream;
    if (bytes == 0) return STATUS_OK;
    TRY(CUDA(driver, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    Status status = CUDA(driver, cuMemsetD8Async, address, value, bytes, stream);
    if (!status) status = CUDA(driver, cuStreamSynchronize, stream);
    driver->cuStreamDestroy(stream);
    return status;
}

Status device_synchronise(const Device *device) {
    return driver_status(&device->driver, device->driver.cuCtxSynchronize(), "work on the GPU");
}

Status device_check_room(const Device *device, uint64_t bytes) {
    size_t room = 0, total = 0;
    uint32_t is_integrated;
    if (bytes) TRY(CUDA(&device->driver, cuMemGetInfo, &room, &total));
    if (bytes <= room) return STATUS_OK;
    // A GPU that shares the host's memory counts the page cache as taken.
    TRY(read_attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED, &is_integrated));
    if (is_integrated) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "it needs %.2f GiB more of GPU memory, and only %.2f of this GPU's %.1f are "
                   "free; free some, or use a smaller shape or a larger GPU",
                   (double)bytes / (1 << 30), (double)room / (1 << 30), (double)total / (1 << 30));
}

Status device_check(const Device *device, const Plan *plan, Target target) {
    const Needs needs = plan->needs;
    if (!target_runs_on(target, device->sm))
        return FAILURE(STATUS_ENVIRONMENT,
                       "it is built for %s, and this GPU is sm_%u; build it with --arch sm_%u",
                       target_name(target).text, device->sm, device->sm);
    // Earlier releases stored code for sm_100a, say, under the plain target.
    const bool is_built_for_another = target.sm != device->sm && !needs.sm_count;
    for (size_t i = 0; is_built_for_another && i < plan->module_count; i++) {
        Cubin cubin;
        TRY(cubin_open(plan->modules[i].image, &cubin));
        if (!target_runs_on(cubin.target, device->sm))
            return FAILURE(STATUS_ENVIRONMENT,
                           "it has code for %s, and this GPU is sm_%u; build it again with --arch "
                           "sm_%ua",
                           target_name(cubin.target).text, device->sm, device->sm);
    }
    if (device->driver_version < needs.driver)
        return FAILURE(
            STATUS_ENVIRONMENT,
            "it needs a driver for CUDA %u.%u, and this one is for %u.%u; upgrade the driver, or "
            "make the bundle with an older toolkit",
            needs.driver / 1000, needs.driver % 1000 / 10, device->driver_version / 1000,
            device->driver_version % 1000 / 10);
    if (needs.sm_count && needs.sm_count != device->sm_count)
        return FAILURE(STATUS_ENVIRONMENT,
                       "it was made for a GPU with %u multiprocessors, and this one has %u; make "
                       "it again on this kind",
                       needs.sm_count, device->sm_count);
    // A recorded library may have chosen machine code that runs on this architecture alone.
    if (needs.sm_count && target.sm != device->sm)
        return FAILURE(
            STATUS_ENVIRONMENT,
            "it was recorded on sm_%u, and this GPU is sm_%u; record it again on this kind",
            target.sm, device->sm);
    if (plan_memory(plan) > device->memory)
        return FAILURE(STATUS_ENVIRONMENT,
                       "it needs %.1f GiB of GPU memory, and this GPU has %.1f; use a smaller "
                       "shape or a larger GPU",
                       (double)plan_memory(plan) / (1 << 30), (double)device->memory / (1 << 30));
    return STATUS_OK;
}
