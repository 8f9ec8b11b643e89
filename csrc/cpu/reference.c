// The portable kernels, which define what every other variant must compute.
//
// Values are carried as doubles. A sum or quotient of two floats, computed as a double and then
// rounded, equals the float operation. Like torch, a cast from fp64 to 16 bits goes through fp32.
#include <string.h>

#include "cpu/kernels.h"

// bits / 2^shift, to nearest with ties to even.
static uint32_t shift_and_round(uint32_t bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static uint16_t to_bf16(float value) {
    return isnan(value) ? 0x7fc0 : (uint16_t)shift_and_round(bits_of(value), 16);
}

static float from_bf16(uint16_t bits) { return float_of((uint32_t)bits << 16); }

static uint16_t to_f16(float value) {
    if (isnan(value))
        return 0x7e00;
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
    int exponent = (int)(magnitude >> 23) - 127;
    uint32_t half = 0;
    if (exponent > 15)
        half = 0x7c00;
    else if (exponent >= -14) // a carry out of the fraction lands in the exponent, up to infinity
        half = shift_and_round(magnitude - ((127u - 15) << 23), 13);
    else if (exponent >= -25) // subnormal: a count of 2^-24
        half = shift_and_round((magnitude & 0x7fffff) | 0x800000, -1 - exponent);
    return (uint16_t)(sign | half);
}

static float from_f16(uint16_t bits) {
    uint32_t exponent = bits >> 10 & 0x1f, fraction = bits & 0x3ff;
    float magnitude = exponent == 0    ? (float)fraction * 0x1p-24f
                      : exponent == 31 ? float_of(0x7f800000 | fraction << 13)
                                       : float_of((exponent + 127 - 15) << 23 | fraction << 13);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static inline double load(const void *data, fsdpc_dtype dtype, int64_t i) {
    switch (dtype) {
    case FSDPC_F64:
        return ((const double *)data)[i];
    case FSDPC_F32:
        return ((const float *)data)[i];
    case FSDPC_BF16:
        return from_bf16(((const uint16_t *)data)[i]);
    default:
        return from_f16(((const uint16_t *)data)[i]);
    }
}

static inline void store(void *data, fsdpc_dtype dtype, int64_t i, double value) {
    switch (dtype) {
    case FSDPC_F64:
        ((double *)data)[i] = isnan(value) ? (double)NAN : value;
        break;
    case FSDPC_F32:
        ((float *)data)[i] = isnan(value) ? NAN : (float)value;
        break;
    case FSDPC_BF16:
        ((uint16_t *)data)[i] = to_bf16((float)value);
        break;
    default:
        ((uint16_t *)data)[i] = to_f16((float)value);
    }
}

static inline double round_to(fsdpc_dtype dtype, double value) {
    switch (dtype) {
    case FSDPC_F64:
        return value;
    case FSDPC_F32:
        return (float)value;
    case FSDPC_BF16:
        return from_bf16(to_bf16((float)value));
    default:
        return from_f16(to_f16((float)value));
    }
}

void fsdpc_reference_convert(const fsdpc_copy *job, int64_t first) {
    const fsdpc_copy copy = *job;
    for (int64_t i = first; i < copy.count; i++) {
        double value = load(copy.from, copy.from_dtype, i);
        store(copy.to, copy.to_dtype, i, value);
        if (copy.twin)
            store(copy.twin, copy.to_dtype, i, value);
    }
}

void fsdpc_reference_move(const fsdpc_copy *copy) {
    memcpy(copy->to, copy->from, (size_t)copy->count);
    if (copy->twin)
        memcpy(copy->twin, copy->from, (size_t)copy->count);
}

void fsdpc_reference_sum(const fsdpc_sum *job, int64_t first) {
    const fsdpc_sum sum = *job;
    fsdpc_dtype working = fsdpc_working_dtype(sum.reduce, sum.divisor);
    double divisor = round_to(working, sum.divisor);
    for (int64_t i = first; i < sum.count; i++) {
        double total = 0;
        for (int t = 0; t < sum.term_count; t++) {
            double term = round_to(sum.reduce, load(sum.terms[t].data, sum.terms[t].dtype, i));
            total = t == 0 ? term : round_to(working, total + term);
        }
        double mean = round_to(sum.reduce, round_to(working, total / divisor));
        if (sum.accumulate)
            mean = load(sum.to, sum.to_dtype, i) + round_to(sum.to_dtype, mean);
        store(sum.to, sum.to_dtype, i, mean);
    }
}
