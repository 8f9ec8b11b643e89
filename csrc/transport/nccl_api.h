// The part of NCCL that fsdpc uses. The tests compare it with NVIDIA's nccl.h.
#pragma once

#include <stddef.h>

#include "cuda/driver.h"

// 2.14.0, the first with all of these functions.
#define FSDPC_NCCL_OLDEST 21400

typedef unsigned fsdpc_nccl_result;
typedef struct ncclComm *fsdpc_nccl_comm;

enum {
    FSDPC_NCCL_UNIQUE_ID_BYTES = 128,
    FSDPC_ncclSuccess = 0,
    FSDPC_ncclRemoteError = 6,
    FSDPC_ncclInProgress = 7,
    FSDPC_ncclSum = 0,
    FSDPC_ncclUint8 = 1,
    FSDPC_ncclFloat16 = 6,
    FSDPC_ncclFloat32 = 7,
    FSDPC_ncclFloat64 = 8,
    FSDPC_ncclBfloat16 = 9,
};

typedef struct fsdpc_nccl_id {
    char bytes[FSDPC_NCCL_UNIQUE_ID_BYTES];
} fsdpc_nccl_id;

// clang-format off
#define FSDPC_NCCL_FUNCTIONS(X)                                                                    \
    X(fsdpc_nccl_result, ncclGetVersion, (int *version))                                           \
    X(const char *, ncclGetErrorString, (fsdpc_nccl_result))                                       \
    X(const char *, ncclGetLastError, (fsdpc_nccl_comm))                                           \
    X(fsdpc_nccl_result, ncclGetUniqueId, (fsdpc_nccl_id *))                                       \
    X(fsdpc_nccl_result, ncclCommInitRank,                                                         \
      (fsdpc_nccl_comm *, int world, fsdpc_nccl_id, int rank))                                     \
    X(fsdpc_nccl_result, ncclCommFinalize, (fsdpc_nccl_comm))                                      \
    X(fsdpc_nccl_result, ncclCommDestroy, (fsdpc_nccl_comm))                                       \
    X(fsdpc_nccl_result, ncclCommGetAsyncError, (fsdpc_nccl_comm, fsdpc_nccl_result *))            \
    X(fsdpc_nccl_result, ncclGroupStart, (void))                                                   \
    X(fsdpc_nccl_result, ncclGroupEnd, (void))                                                     \
    X(fsdpc_nccl_result, ncclAllGather,                                                            \
      (const void *send, void *receive, size_t count, unsigned type, fsdpc_nccl_comm,              \
       fsdpc_cu_stream))                                                                           \
    X(fsdpc_nccl_result, ncclReduceScatter,                                                        \
      (const void *send, void *receive, size_t count, unsigned type, unsigned operation,           \
       fsdpc_nccl_comm, fsdpc_cu_stream))                                                          \
    X(fsdpc_nccl_result, ncclAllReduce,                                                            \
      (const void *send, void *receive, size_t count, unsigned type, unsigned operation,           \
       fsdpc_nccl_comm, fsdpc_cu_stream))
// clang-format on

typedef struct fsdpc_nccl_api {
    FSDPC_NCCL_FUNCTIONS(FSDPC_LIBRARY_MEMBER)
} fsdpc_nccl_api;

// Fails with FSDPC_UNAVAILABLE, and the reason, unless fsdpc can use `library`.
fsdpc_status fsdpc_nccl_load(const char *library, fsdpc_nccl_api *, int *version, fsdpc_error *);

// Turns a result into a status. `what` names the call or the operation that gave it.
fsdpc_status fsdpc_nccl_check(const fsdpc_nccl_api *, fsdpc_nccl_result, const char *what,
                              fsdpc_error *);
