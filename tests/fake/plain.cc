// The fake driver's plain launches, memsets and copies. Each runs as the like node of a graph does.
#include "tests/fake/driver.h"

namespace {

CUresult enqueue(const CUgraphNode_st &node, CUstream stream) {
    fake_enqueue(stream, [node] { return fake_run(node); });
    return CUDA_SUCCESS;
}

CUresult fill(const CUDA_MEMSET_NODE_PARAMS &parameters, CUstream stream) {
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_MEMSET;
    node.fill = parameters;
    return enqueue(node, stream);
}

} // namespace

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **one_by_one,
                          void **extra) {
    FAKE_CALL();
    CUgraphNode_st node = {};
    fake_take_kernel({function, config->gridDimX, config->gridDimY, config->gridDimZ,
                      config->blockDimX, config->blockDimY, config->blockDimZ,
                      config->sharedMemBytes, one_by_one, extra, nullptr, nullptr},
                     &node);
    for (unsigned i = 0; i < config->numAttrs; i++)
        node.attributes[config->attrs[i].id] = config->attrs[i].value;
    if (extra && node.attributes.count(CU_LAUNCH_ATTRIBUTE_COOPERATIVE))
        return CUDA_ERROR_INVALID_VALUE;
    return fake_capture(config->hStream, node) ? CUDA_SUCCESS : enqueue(node, config->hStream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
    FAKE_CALL();
    return fill({to, 0, value, sizeof value, count, 1}, stream);
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                           size_t height, CUstream stream) {
    FAKE_CALL();
    return fill({to, pitch, value, sizeof value, width, height}, stream);
}

CUresult cuMemsetD2D16Async(CUdeviceptr to, size_t pitch, unsigned short value, size_t width,
                            size_t height, CUstream stream) {
    FAKE_CALL();
    return fill({to, pitch, value, sizeof value, width, height}, stream);
}

CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned value, size_t width,
                            size_t height, CUstream stream) {
    FAKE_CALL();
    return fill({to, pitch, value, sizeof value, width, height}, stream);
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D *copy, CUstream stream) {
    FAKE_CALL();
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_MEMCPY;
    node.copy = *copy;
    return enqueue(node, stream);
}

// For the simulated GPU, which runs its operators at memsets of its own. NULL ends it.
extern "C" void fake_watch_memsets(void (*watch)(unsigned value)) {
    const FakeLock lock;
    fake_driver().watch = [watch](const CUgraphNode_st &node) {
        if (watch && node.type == CU_GRAPH_NODE_TYPE_MEMSET) watch(node.fill.value);
    };
}

// And for its stand-ins, whose tensors are anywhere in the host's memory.
extern "C" void fake_reach_heap(bool can) { fake_driver().reaches_heap = can; }
