// The CUDA driver, opened at run time. Every call to it goes through this table.
#pragma once

#include <cuda.h>

#include "base/library.h"

#define DRIVER_LIBRARY "libcuda.so.1"

// All are in CUDA 12.4's driver. The second list reads live graphs, which only recording needs.
// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxGetId) X(cuCtxPopCurrent) X(cuCtxPushCurrent) \
    X(cuCtxSetCurrent) X(cuCtxSynchronize) X(cuDeviceGet) X(cuDeviceGetAttribute) \
    X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDevicePrimaryCtxRetain) X(cuDeviceTotalMem) \
    X(cuDriverGetVersion) X(cuFuncSetAttribute) X(cuGetErrorName) X(cuGetErrorString) \
    X(cuGraphAddDependencies) X(cuGraphAddEmptyNode) X(cuGraphAddKernelNode) \
    X(cuGraphAddMemcpyNode) X(cuGraphAddMemsetNode) X(cuGraphCreate) X(cuGraphDestroy) \
    X(cuGraphExecDestroy) X(cuGraphInstantiateWithFlags) X(cuGraphKernelNodeSetAttribute) \
    X(cuGraphLaunch) X(cuInit) X(cuLaunchKernelEx) X(cuMemAddressFree) X(cuMemAddressReserve) \
    X(cuMemAlloc) X(cuMemCreate) X(cuMemFree) X(cuMemFreeHost) X(cuMemGetInfo) X(cuMemHostAlloc) \
    X(cuMemMap) X(cuMemRelease) X(cuMemSetAccess) X(cuMemUnmap) X(cuMemcpy3DAsync) \
    X(cuMemcpyAsync) X(cuMemcpyDtoH) X(cuMemcpyDtoHAsync) X(cuMemcpyHtoD) X(cuMemcpyHtoDAsync) \
    X(cuMemsetD16Async) X(cuMemsetD2D16Async) X(cuMemsetD2D32Async) X(cuMemsetD2D8Async) \
    X(cuMemsetD32Async) X(cuMemsetD8Async) X(cuModuleGetFunction) X(cuModuleGetGlobal) \
    X(cuModuleLoadData) X(cuModuleUnload) X(cuPointerGetAttributes) X(cuStreamBeginCaptureToGraph) \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamEndCapture) X(cuStreamGetCaptureInfo) \
    X(cuStreamQuery) X(cuStreamSynchronize) X(cuStreamUpdateCaptureDependencies) \
    X(cuStreamWriteValue32) X(cuTensorMapEncodeTiled) \
    X(cuGraphNodeGetDependentNodes) X(cuGraphNodeGetType)
#define DRIVER_RECORDING_FUNCTIONS(X) \
    X(cuFuncGetAttribute) X(cuFuncGetModule) X(cuFuncGetName) X(cuGraphGetEdges) \
    X(cuGraphGetNodes) X(cuGraphKernelNodeGetAttribute) X(cuGraphKernelNodeGetParams) \
    X(cuGraphMemcpyNodeGetParams) X(cuGraphMemsetNodeGetParams) \
    X(cuKernelGetFunction) X(cuLibraryGetModule) X(cuModuleEnumerateFunctions) \
    X(cuModuleGetFunctionCount) X(cuStreamIsCapturing) X(cuCtxGetDevResource)
// clang-format on

typedef struct {
    DRIVER_FUNCTIONS(LIBRARY_POINTER)
    DRIVER_RECORDING_FUNCTIONS(LIBRARY_POINTER)
} Driver;

// Each fills in one list, so a driver that is too old for recording can still load bundles.
Status driver_open(Driver *driver);
Status driver_open_recording(Driver *driver);
// Sets the failure for a result that isn't success.
void driver_explain(const Driver *driver, CUresult result, const char *function);

static inline Status driver_status(const Driver *driver, CUresult result, const char *function) {
    if (result == CUDA_SUCCESS) return STATUS_OK;
    driver_explain(driver, result, function);
    return STATUS_ENVIRONMENT;
}

// Calls the driver, and is a Status.
#define CUDA(driver, function, ...)                                                                \
    driver_status((driver), (driver)->function(__VA_ARGS__), #function)
