// The driver's functions for reading a live graph, which the loader has no use for.
#ifndef AOT_RECORD_READER_H
#define AOT_RECORD_READER_H

#include "runtime/driver.h"

// clang-format off
#define READER_FUNCTIONS(X) \
    X(cuFuncGetAttribute) X(cuFuncGetModule) X(cuFuncGetName) X(cuGraphGetEdges) \
    X(cuGraphGetNodes) X(cuGraphKernelNodeGetAttribute) X(cuGraphKernelNodeGetParams) \
    X(cuGraphMemcpyNodeGetParams) X(cuGraphMemsetNodeGetParams) X(cuGraphNodeGetType) \
    X(cuKernelGetFunction) X(cuLibraryGetModule) X(cuModuleEnumerateFunctions) \
    X(cuModuleGetFunctionCount) X(cuStreamIsCapturing)
// clang-format on

typedef struct {
    READER_FUNCTIONS(LIBRARY_POINTER)
    const Driver *driver;
} Reader;

Status reader_open(const Driver *driver, Reader *reader);

#define READ(reader, function, ...)                                                                \
    driver_status((reader)->driver, (reader)->function(__VA_ARGS__), #function)

#endif
