// NCCL, opened at run time. Every call to it goes through this table. The little of its interface
// that is used has been the same since release 2.18, and declaring it here spares the build a
// package of hundreds of megabytes.
#pragma once

#include <cuda.h>
#include <limits.h>
#include <stdbool.h>

#include "base/library.h"

typedef struct ncclComm *NcclComm;

typedef struct {
    char bytes[128];
} NcclId;

// ncclConfig_t as of release 2.17. Later releases go by `size` and `version`.
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, least_blocks, most_blocks;
    const char *network;
} NcclConfig;

enum { NCCL_DEFAULT = INT_MIN };
enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7 };
enum { NCCL_SCALAR_ON_DEVICE, NCCL_SCALAR_ON_HOST };
enum { NCCL_SUM, NCCL_PRODUCT, NCCL_MAX, NCCL_MIN, NCCL_AVERAGE };
enum {
    NCCL_I8,
    NCCL_U8,
    NCCL_I32,
    NCCL_U32,
    NCCL_I64,
    NCCL_U64,
    NCCL_F16,
    NCCL_F32,
    NCCL_F64,
    NCCL_BF16,
    NCCL_F8E4M3, // these two are from release 2.24
    NCCL_F8E5M2
};

// These declarations give the table its types. Nothing links against them.
int ncclGetVersion(int *version);
int ncclGetUniqueId(NcclId *id);
int ncclCommInitRankConfig(NcclComm *comm, int size, NcclId id, int rank, NcclConfig *config);
int ncclCommDestroy(NcclComm comm);
int ncclCommAbort(NcclComm comm);
int ncclCommCount(NcclComm comm, int *size);
int ncclCommUserRank(NcclComm comm, int *rank);
int ncclCommCuDevice(NcclComm comm, int *ordinal);
int ncclCommGetAsyncError(NcclComm comm, int *result);
const char *ncclGetErrorString(int result);
const char *ncclGetLastError(NcclComm comm);
int ncclAllReduce(const void *from, void *to, size_t count, int type, int reduction, NcclComm comm,
                  CUstream stream);
int ncclReduceScatter(const void *from, void *to, size_t count, int type, int reduction,
                      NcclComm comm, CUstream stream);
int ncclAllGather(const void *from, void *to, size_t count, int type, NcclComm comm,
                  CUstream stream);
int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, NcclComm comm,
                  CUstream stream);
int ncclSend(const void *from, size_t count, int type, int peer, NcclComm comm, CUstream stream);
int ncclRecv(void *to, size_t count, int type, int peer, NcclComm comm, CUstream stream);
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclRedOpCreatePreMulSum(int *reduction, void *scalar, int type, int residence, NcclComm comm);
int ncclRedOpDestroy(int reduction, NcclComm comm);

// clang-format off
#define NCCL_FUNCTIONS(X) \
    X(ncclAllGather) X(ncclAllReduce) X(ncclBroadcast) X(ncclCommAbort) X(ncclCommCount) \
    X(ncclCommCuDevice) X(ncclCommDestroy) X(ncclCommGetAsyncError) X(ncclCommInitRankConfig) \
    X(ncclCommUserRank) X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) \
    X(ncclGetVersion) X(ncclGroupEnd) X(ncclGroupStart) X(ncclRecv) X(ncclRedOpCreatePreMulSum) \
    X(ncclRedOpDestroy) X(ncclReduceScatter) X(ncclSend)
// clang-format on

typedef struct {
    NCCL_FUNCTIONS(LIBRARY_POINTER)
} Nccl;

// Takes the copy that the process already has. Without `must_be_loaded`, it opens one if there is
// none; a communicator means nothing to any copy but the one that made it.
Status nccl_open(Nccl *nccl, bool must_be_loaded);
// Starts to make a non-blocking communicator, and returns NCCL's result. `thread_blocks` is how
// many its kernels have, or NCCL_DEFAULT.
int nccl_start_joining(const Nccl *nccl, const NcclId *id, int rank, int size, int thread_blocks,
                       NcclComm *made);
// A result as a Status. `function` is for the message.
Status nccl_status(const Nccl *nccl, int result, const char *function);

// Calls NCCL, and is a Status.
#define NCCL(nccl, function, ...) nccl_status((nccl), (nccl)->function(__VA_ARGS__), #function)
