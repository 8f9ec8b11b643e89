// The CPU kernels. They take one run of real values, at any alignment; device.h states the results.
#pragma once

#include <math.h>
#include <stddef.h>
#include <string.h>

#include "core/device.h"

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// A copy between equal dtypes, whose count is in bytes.
void fsdpc_reference_move(const fsdpc_copy *);

// Each handles the elements from `first` on, so that a vector kernel can hand over its tail.
void fsdpc_reference_convert(const fsdpc_copy *, int64_t first);
void fsdpc_reference_sum(const fsdpc_sum *, int64_t first);

#ifdef __x86_64__
bool fsdpc_avx2_is_usable(void);
void fsdpc_avx2_move(const fsdpc_copy *);
void fsdpc_avx2_convert(const fsdpc_copy *, int64_t first);
void fsdpc_avx2_sum(const fsdpc_sum *, int64_t first);
#endif
