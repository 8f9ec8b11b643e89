// The part of the CUDA driver API that fsdpc uses. The tests compare it with cuda.h.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "cuda/library.h"

typedef unsigned fsdpc_cu_result;
typedef struct CUctx_st *fsdpc_cu_context;
typedef struct CUmod_st *fsdpc_cu_module;
typedef struct CUfunc_st *fsdpc_cu_function;
typedef struct CUstream_st *fsdpc_cu_stream;
typedef struct CUevent_st *fsdpc_cu_event;

enum {
    FSDPC_CUDA_SUCCESS = 0,
    FSDPC_CUDA_ERROR_OUT_OF_MEMORY = 2,
    FSDPC_CUDA_ERROR_DEINITIALIZED = 4,
    FSDPC_CUDA_ERROR_NOT_READY = 600,
    FSDPC_CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
    FSDPC_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    FSDPC_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    FSDPC_CU_STREAM_NON_BLOCKING = 1,
    FSDPC_CU_EVENT_DISABLE_TIMING = 2,
    FSDPC_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
    FSDPC_CU_STREAM_CAPTURE_STATUS_NONE = 0,
};

// clang-format off
#define FSDPC_DRIVER_FUNCTIONS(X)                                                                  \
    X(fsdpc_cu_result, cuInit, (unsigned flags))                                                   \
    X(fsdpc_cu_result, cuDriverGetVersion, (int *version))                                         \
    X(fsdpc_cu_result, cuGetErrorString, (fsdpc_cu_result, const char **text))                     \
    X(fsdpc_cu_result, cuDeviceGet, (int *device, int ordinal))                                    \
    X(fsdpc_cu_result, cuDeviceGetAttribute, (int *value, unsigned attribute, int device))         \
    X(fsdpc_cu_result, cuDevicePrimaryCtxRetain, (fsdpc_cu_context *, int device))                 \
    X(fsdpc_cu_result, cuCtxPushCurrent_v2, (fsdpc_cu_context))                                    \
    X(fsdpc_cu_result, cuCtxPopCurrent_v2, (fsdpc_cu_context *))                                   \
    X(fsdpc_cu_result, cuCtxGetStreamPriorityRange, (int *least, int *greatest))                   \
    X(fsdpc_cu_result, cuModuleLoadData, (fsdpc_cu_module *, const void *image))                   \
    X(fsdpc_cu_result, cuModuleGetFunction, (fsdpc_cu_function *, fsdpc_cu_module, const char *))  \
    X(fsdpc_cu_result, cuLaunchKernel,                                                             \
      (fsdpc_cu_function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,     \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, fsdpc_cu_stream,                 \
       void **parameters, void **extra))                                                           \
    X(fsdpc_cu_result, cuStreamCreateWithPriority,                                                 \
      (fsdpc_cu_stream *, unsigned flags, int priority))                                           \
    X(fsdpc_cu_result, cuStreamWaitEvent, (fsdpc_cu_stream, fsdpc_cu_event, unsigned flags))       \
    X(fsdpc_cu_result, cuStreamIsCapturing, (fsdpc_cu_stream, unsigned *status))                   \
    X(fsdpc_cu_result, cuEventCreate, (fsdpc_cu_event *, unsigned flags))                          \
    X(fsdpc_cu_result, cuEventRecord, (fsdpc_cu_event, fsdpc_cu_stream))                           \
    X(fsdpc_cu_result, cuEventQuery, (fsdpc_cu_event))                                             \
    X(fsdpc_cu_result, cuThreadExchangeStreamCaptureMode, (unsigned *mode))
// clang-format on

typedef struct fsdpc_driver {
    FSDPC_DRIVER_FUNCTIONS(FSDPC_LIBRARY_MEMBER)
} fsdpc_driver;

// Loads `library` without initialising CUDA. The version is 1000 * major + 10 * minor.
fsdpc_status fsdpc_driver_load(const char *library, fsdpc_driver *, int *version, fsdpc_error *);

// Turns the result of the call named `call` into a status.
fsdpc_status fsdpc_driver_check(const fsdpc_driver *, fsdpc_cu_result, const char *call,
                                fsdpc_error *);

// Calls the driver, and gives a status.
#define FSDPC_CU(driver, error, function, ...)                                                     \
    fsdpc_driver_check(driver, (driver)->function(__VA_ARGS__), #function, error)

// One GPU, by its primary context, which torch uses too. That is never released, so a copy of this
// stays valid for as long as the process.
typedef struct fsdpc_card {
    fsdpc_driver driver;
    fsdpc_cu_context context;
    struct fsdpc_event_pool *spare_events; // it too lasts as long as the process
    pid_t process;
} fsdpc_card;

// Fills in all but the driver, which is loaded. `architecture` becomes 90 for sm_90.
fsdpc_status fsdpc_card_open(fsdpc_card *, int ordinal, int *architecture, fsdpc_error *);

// CUDA does not survive a fork. The second makes that an error.
bool fsdpc_card_is_inherited(const fsdpc_card *);
fsdpc_status fsdpc_card_check_process(const fsdpc_card *, fsdpc_error *);

// Make the context current on this thread, and put back the one that was. `leave` returns `status`
// if that is a failure. The calls below belong between the two.
fsdpc_status fsdpc_card_enter(const fsdpc_card *, fsdpc_error *);
fsdpc_status fsdpc_card_leave(const fsdpc_card *, fsdpc_status status, fsdpc_error *);

// A new stream with a high priority, on which work starts as soon as it can, not after the queued
// compute.
fsdpc_status fsdpc_card_new_side_stream(const fsdpc_card *, fsdpc_cu_stream *, fsdpc_error *);

// An event that happens when the work queued so far on the stream is done. `*event` is set only on
// success. Give it back once all waits for it are queued: a later use does not disturb those.
fsdpc_status fsdpc_card_mark(const fsdpc_card *, fsdpc_cu_stream, fsdpc_cu_event *event,
                             fsdpc_error *);
void fsdpc_card_recycle(const fsdpc_card *, fsdpc_cu_event);

// Makes `then` wait for the work queued so far on `first`.
fsdpc_status fsdpc_card_order(const fsdpc_card *, fsdpc_cu_stream first, fsdpc_cu_stream then,
                              fsdpc_error *);
