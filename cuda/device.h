// The CUDA device. Its memory and its current stream belong to the program that embeds the core.
#pragma once

#include "core/device.h"
#include "cuda/driver.h"

// What that program lends. Both contexts outlive the device.
typedef struct fsdpc_cuda_lender {
    const void *context;
    void *results_context;
    int32_t type, index; // the lender's name for the card, as a DLDevice
    // Memory for use on the current stream: the core's own, and that for sharded gradients.
    fsdpc_status (*allocate)(const struct fsdpc_cuda_lender *, int64_t bytes, fsdpc_memory *,
                             fsdpc_error *);
    fsdpc_status (*allocate_results)(const struct fsdpc_cuda_lender *, int64_t bytes,
                                     fsdpc_memory *, fsdpc_error *);
    fsdpc_status (*stream)(const struct fsdpc_cuda_lender *, void **stream, fsdpc_error *);
} fsdpc_cuda_lender;

// `nvrtc_libraries` ends with NULL. Fails with FSDPC_UNAVAILABLE if the driver, the card or the
// kernels do not load.
fsdpc_status fsdpc_cuda_open(const fsdpc_cuda_lender *, int ordinal, const char *driver_library,
                             const char *const *nvrtc_libraries, const fsdpc_device **,
                             fsdpc_error *);

// The card of a device that fsdpc_cuda_open made.
const fsdpc_card *fsdpc_cuda_card(const fsdpc_device *);
