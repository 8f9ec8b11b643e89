// The real kernels, compiled for the host. The compiler reports each access to launch.cpp.
#include <bit>
#include <math.h>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)

static struct {
    unsigned x;
} blockIdx, threadIdx;

// The two instructions that the kernels name. What they make of a NaN never reaches memory.

static float cvt_f32_f16(unsigned short bits) {
    // In fp32's fields the exponent is 112 too small, for subnormals too.
    unsigned moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
    return (bits & 0x7c00) == 0x7c00 ? std::bit_cast<float>(moved | 0x7f800000)
                                     : std::bit_cast<float>(moved) * 0x1p112f;
}

static unsigned short cvt_rn_f16_f32(float value) {
    if (value != value)
        return 0x7fff;
    unsigned bits = std::bit_cast<unsigned>(value), magnitude = bits & 0x7fffffff;
    // Beside 0.5, fp32 counts in steps of 2^-24, as a subnormal fp16 does.
    unsigned subnormal = std::bit_cast<unsigned>(fabsf(value) + 0.5f) - (126u << 23);
    unsigned normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    unsigned half = magnitude < 113u << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return (unsigned short)((bits >> 16 & 0x8000) | half);
}

#include "cuda/kernels.cu"

extern "C" void double_select_thread(unsigned block, unsigned thread) {
    blockIdx.x = block;
    threadIdx.x = thread;
}
