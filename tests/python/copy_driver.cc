// The driver calls that copy_kernel.py makes. A launch runs the kernel's own source on the CPU.

#include <cuda.h>

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __ldcs(address) (*(address))
#define __stcs(address, value) (streamed++, *(address) = (value))
// NOLINTEND(bugprone-reserved-identifier)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
static uint4 threadIdx, blockIdx;
int streamed; // how many stores gave way in the cache

#include "python/native/copy.cu"

// The test reads and writes these.
int version, generation, load_result, launch_result, overlaps;
CUcontext current, last_context;
CUstream last_stream;

template <class T> static CUresult give(T *place, T value) {
    *place = value;
    return CUDA_SUCCESS;
}

// It fills all of a pointer, so that one cut to an int would show.
template <class T> static T handle() { return reinterpret_cast<T>(&version); }

CUresult cuDriverGetVersion(int *driverVersion) { return give(driverVersion, version); }
CUresult cuCtxGetCurrent(CUcontext *pctx) { return give(pctx, current); }
CUresult cuCtxSetCurrent(CUcontext ctx) { return give(&current, ctx); }
CUresult cuCtxGetDevice(CUdevice *device) { return give(device, 0); }
CUresult cuGetErrorName(CUresult, const char **pStr) { return give(pStr, "CUDA_ERROR_FAKE"); }

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice) {
    return give(pi, attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? generation : 0);
}

CUresult cuModuleLoad(CUmodule *, const char *) { return static_cast<CUresult>(load_result); }

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule, const char *) {
    return give(hfunc, handle<CUfunction>());
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams,
                          void **) {
    if (launch_result) return static_cast<CUresult>(launch_result);
    const unsigned rest =
        config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ;
    if (f != handle<CUfunction>() || !config->gridDimX || rest != 1)
        return CUDA_ERROR_INVALID_VALUE;
    last_context = current;
    last_stream = config->hStream;
    overlaps = config->numAttrs == 1 &&
               config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
               config->attrs->value.programmaticStreamSerializationAllowed == 1;
    for (blockIdx.x = 0; blockIdx.x < config->gridDimX; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < config->blockDimX; threadIdx.x++)
            megaaot_copy(*static_cast<const Table *>(kernelParams[0]));
    return CUDA_SUCCESS;
}
