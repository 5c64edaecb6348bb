#include "aot/record/capture/kernel_node.h"

#include <string.h>

#include "aot/record/capture/launch_attributes.h"
#include "aot/record/capture/module_log.h"

Digest digest_of_handle(const void *handle) {
    return digest_of((Bytes){(const uint8_t *)&handle, sizeof handle});
}

static Status find_module(Capture *capture, CUfunction function, const char *symbol,
                          uint32_t *index) {
    Plan *plan = capture->plan;
    LiveModule live;
    TRY(CUDA(&capture->device->driver, cuFuncGetModule, &live.handle, function));
    for (*index = 0; *index < plan->module_count; ++*index)
        if (capture->modules[*index].handle == live.handle) return STATUS_OK;
    Bytes image;
    TRY(module_log_find(capture->pool, capture->device, live.handle, symbol, &image));
    TRY(cubin_open(image, &live.cubin));
    size_t count = plan->module_count;
    APPEND(capture->pool, capture->modules, count, live);
    APPEND(capture->pool, plan->modules, plan->module_count,
           (Module){digest_of(image), image.size, image});
    return STATUS_OK;
}

static Status check_not_nccl(const char *symbol) {
    if (!strstr(symbol, "ncclDevKernel") && !strstr(symbol, "ncclKernel") &&
        !strstr(symbol, "ncclSym"))
        return STATUS_OK;
    return FAILURE(
        STATUS_INVALID,
        "it runs a kernel of NCCL's, which belongs to one live communicator. In PyTorch, "
        "take DDP away and pass data_parallel=True; in C, use megaaot_mark_collective in "
        "place of NCCL's call");
}

static Status add_kernel(Capture *capture, CUfunction function) {
    const Driver *driver = &capture->device->driver;
    Plan *plan = capture->plan;
    const char *symbol;
    int carveout = -1, large_clusters = 0;
    TRY(CUDA(driver, cuFuncGetName, &symbol, function));
    TRY(check_not_nccl(symbol));
    TRY(CUDA(driver, cuFuncGetAttribute, &carveout,
             CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, function));
    TRY(CUDA(driver, cuFuncGetAttribute, &large_clusters,
             CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, function));
    // Mangled names run to thousands of characters.
    Kernel kernel = {.name = pool_format(capture->pool, "%.*s", RECORDED_NAME_MAX, symbol),
                     .symbol = pool_string(capture->pool, symbol),
                     .carveout = (uint32_t)(carveout + 1),
                     .flags = large_clusters ? KERNEL_LARGE_CLUSTERS : 0};
    NEED(kernel.name && kernel.symbol);
    TRY(find_module(capture, function, symbol, &kernel.module));
    CubinKernel details;
    TRY(cubin_kernel(capture->pool, &capture->modules[kernel.module].cubin, symbol, &details));
    size_t count = plan->kernel_count;
    TRY(digest_map_put(&capture->kernel_of_function, digest_of_handle(function), count));
    APPEND(capture->pool, capture->details, count, details);
    APPEND(capture->pool, plan->kernels, plan->kernel_count, kernel);
    return STATUS_OK;
}

// A launch gives its arguments one by one, or as one block.
static Status read_arguments(Pool *pool, const CUDA_KERNEL_NODE_PARAMS *parameters,
                             const CubinKernel *kernel, Bytes *arguments) {
    uint8_t *block;
    NEW(pool, block, kernel->argument_bytes);
    *arguments = (Bytes){block, kernel->argument_bytes};
    if (parameters->kernelParams) {
        for (size_t i = 0; i < kernel->parameter_count; i++)
            memcpy(block + kernel->parameters[i].offset, parameters->kernelParams[i],
                   kernel->parameters[i].size);
        return STATUS_OK;
    }
    Bytes given = {0};
    for (void **extra = parameters->extra; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) given.data = extra[1];
        if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) given.size = *(const size_t *)extra[1];
    }
    if (given.data)
        memcpy(block, given.data, given.size < arguments->size ? given.size : arguments->size);
    return given.data || arguments->size == 0
               ? STATUS_OK
               : FAILURE(STATUS_INVALID,
                         "the driver doesn't give its arguments; upgrade the driver");
}

static Status read_parameters(const Driver *driver, CUgraphNode node,
                              CUDA_KERNEL_NODE_PARAMS *live) {
    *live = (CUDA_KERNEL_NODE_PARAMS){0};
    TRY(CUDA(driver, cuGraphKernelNodeGetParams, node, live));
    return live->func ? STATUS_OK : CUDA(driver, cuKernelGetFunction, &live->func, live->kern);
}

Status capture_refuse_nccl(const Capture *capture, CUgraphNode node) {
    CUgraphNodeType type;
    CUDA_KERNEL_NODE_PARAMS live;
    const char *symbol;
    TRY(CUDA(&capture->device->driver, cuGraphNodeGetType, node, &type));
    if (type != CU_GRAPH_NODE_TYPE_KERNEL) return STATUS_OK;
    TRY(read_parameters(&capture->device->driver, node, &live));
    TRY(CUDA(&capture->device->driver, cuFuncGetName, &symbol, live.func));
    return check_not_nccl(symbol);
}

Status capture_launch(Capture *capture, CUgraphNode node, Launch *launch) {
    CUDA_KERNEL_NODE_PARAMS live;
    TRY(read_parameters(&capture->device->driver, node, &live));
    // First, since another context's module wouldn't be found, and that has another cure.
    TRY(capture_check_context(capture->device, live.ctx));
    if (!digest_map_find(&capture->kernel_of_function, digest_of_handle(live.func)))
        TRY(add_kernel(capture, live.func));
    *launch = (Launch){
        .kernel =
            (uint32_t)*digest_map_find(&capture->kernel_of_function, digest_of_handle(live.func)),
        .grid = {live.gridDimX, live.gridDimY, live.gridDimZ},
        .block = {live.blockDimX, live.blockDimY, live.blockDimZ},
        .shared = live.sharedMemBytes,
    };
    Kernel *kernel = &capture->plan->kernels[launch->kernel];
    if (launch->shared > kernel->shared_limit) kernel->shared_limit = launch->shared;
    TRY(read_arguments(capture->pool, &live, &capture->details[launch->kernel],
                       &launch->arguments));
    return capture_attributes(capture, node, &live, launch);
}
