// Loads the kernels, and turns the core's runs into launches. The card's context must be current.
#pragma once

#include "core/device.h"
#include "cuda/driver.h"
#include "cuda/table.h"

#define FSDPC_PLUS_ONE(...) +1
enum {
    FSDPC_PACKS = FSDPC_PACK_KERNELS(FSDPC_PLUS_ONE),
    FSDPC_SUMS = FSDPC_SUM_KERNELS(FSDPC_PLUS_ONE),
    FSDPC_ADAMWS = FSDPC_ADAMW_KERNELS(FSDPC_PLUS_ONE),
};

typedef struct fsdpc_kernels {
    // In the order of the lists in table.h.
    fsdpc_cu_function pack[FSDPC_PACKS], sum[FSDPC_SUMS], adamw[FSDPC_ADAMWS], advance;
    const char *compiler; // "nvcc" or "NVRTC"
} fsdpc_kernels;

// The build's fatbin if the driver takes it, or else what the first NVRTC that works compiles.
// `nvrtc_libraries` ends with NULL. If none works, the message says how to mend that.
fsdpc_status fsdpc_kernels_load(const fsdpc_driver *, int driver_version, int architecture,
                                const char *const *nvrtc_libraries, fsdpc_kernels *, fsdpc_error *);

// Runs whose types need different kernels take a launch for each, in no particular order.

fsdpc_status fsdpc_launch_copies(const fsdpc_driver *, const fsdpc_kernels *, fsdpc_cu_stream,
                                 const fsdpc_copy *, int count, fsdpc_error *);

// Each sum has one term at most. That may be `to` itself, in the same dtype.
fsdpc_status fsdpc_launch_sums(const fsdpc_driver *, const fsdpc_kernels *, fsdpc_cu_stream,
                               const fsdpc_sum *, int count, fsdpc_error *);

fsdpc_status fsdpc_launch_adamw(const fsdpc_driver *, const fsdpc_kernels *, fsdpc_cu_stream,
                                const fsdpc_adamw *, const fsdpc_adamw_run *, int count,
                                fsdpc_error *);
