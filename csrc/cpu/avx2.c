// The kernels for x86-64 with AVX2 and F16C. They work on blocks of 32 elements held in four
// registers, so that choosing a dtype costs one predictable branch per block.
#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,f16c")))
#define INLINE static inline __attribute__((always_inline)) AVX2
#define EACH_REGISTER _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++)

enum { BLOCK = 32, AHEAD = 1024 }; // elements, and bytes

typedef struct block {
    __m256 v[4];
} block;

bool fsdpc_avx2_is_usable(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

INLINE __m256 quiet(__m256 v) {
    return _mm256_blendv_ps(v, _mm256_set1_ps(NAN), _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
}

INLINE __m256d quiet_f64(__m256d v) {
    return _mm256_blendv_pd(v, _mm256_set1_pd(NAN), _mm256_cmp_pd(v, v, _CMP_UNORD_Q));
}

// Each lane's low half holds the result. Integer rounding keeps subnormals.
INLINE __m256i to_bf16(__m256 v) {
    __m256i bits = _mm256_castps_si256(quiet(v));
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    return _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
}

INLINE __m256 from_bf16(__m256i bits) { return _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16)); }

INLINE __m128i to_f16(__m256 v) { return _mm256_cvtps_ph(quiet(v), _MM_FROUND_TO_NEAREST_INT); }

INLINE __m256 narrow(__m256d low, __m256d high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

INLINE __m256d widen(__m256 v, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
}

// The processor's own prefetcher stops at the end of each page.
INLINE void read_ahead(const void *from) { _mm_prefetch((const char *)from + AHEAD, _MM_HINT_T0); }

INLINE block load(const void *data, fsdpc_dtype dtype, int64_t i) {
    block b;
    if (dtype == FSDPC_BF16) {
        const __m128i_u *from = (const void *)((const uint16_t *)data + i);
        read_ahead(from);
        EACH_REGISTER b.v[k] = from_bf16(_mm256_cvtepu16_epi32(_mm_loadu_si128(from + k)));
    } else if (dtype == FSDPC_F32) {
        const float *from = (const float *)data + i;
        read_ahead(from);
        read_ahead(from + 16);
        EACH_REGISTER b.v[k] = _mm256_loadu_ps(from + 8 * k);
    } else if (dtype == FSDPC_F16) {
        const __m128i_u *from = (const void *)((const uint16_t *)data + i);
        read_ahead(from);
        EACH_REGISTER b.v[k] = _mm256_cvtph_ps(_mm_loadu_si128(from + k));
    } else {
        const double *from = (const double *)data + i;
        EACH_REGISTER b.v[k] =
            narrow(_mm256_loadu_pd(from + 8 * k), _mm256_loadu_pd(from + 8 * k + 4));
    }
    return b;
}

// A streaming store spares memory the read of a line that is about to be overwritten. It needs an
// aligned address, and a fence before another thread reads the line.
INLINE void put(void *to, __m256i bits, bool streaming) {
    if (streaming)
        _mm256_stream_si256(to, bits);
    else
        _mm256_storeu_si256(to, bits);
}

static bool can_stream(const void *to) { return (uintptr_t)to % 32 == 0; }

static void move_plainly(const fsdpc_copy *copy, int64_t begin, int64_t end) {
    fsdpc_reference_move(&(fsdpc_copy){.to = (char *)copy->to + begin,
                                       .from = (const char *)copy->from + begin,
                                       .count = end - begin,
                                       .twin = copy->twin ? (char *)copy->twin + begin : NULL});
}

// Faster than memcpy for what comes from memory or from another core, since it reads ahead.
AVX2 void fsdpc_avx2_move(const fsdpc_copy *job) {
    const fsdpc_copy copy = *job;
    int64_t i = copy.streaming ? (int64_t)(-(uintptr_t)copy.to % 64) : 0;
    if (i > copy.count) {
        fsdpc_reference_move(job);
        return;
    }
    move_plainly(job, 0, i);
    bool twin_streaming = copy.twin && copy.twin_streaming && can_stream((char *)copy.twin + i);
    for (; i + 64 <= copy.count; i += 64) {
        const __m256i_u *from = (const void *)((const char *)copy.from + i);
        read_ahead(from);
        __m256i line[] = {_mm256_loadu_si256(from), _mm256_loadu_si256(from + 1)};
        for (int k = 0; k < 2; k++)
            put((char *)copy.to + i + 32 * k, line[k], copy.streaming);
        for (int k = 0; copy.twin && k < 2; k++)
            put((char *)copy.twin + i + 32 * k, line[k], twin_streaming);
    }
    if (copy.streaming || twin_streaming)
        _mm_sfence();
    move_plainly(job, i, copy.count);
}

INLINE void store(void *data, fsdpc_dtype dtype, int64_t i, block b, bool streaming) {
    if (dtype == FSDPC_F32) {
        float *to = (float *)data + i;
        EACH_REGISTER put(to + 8 * k, _mm256_castps_si256(quiet(b.v[k])), streaming);
    } else if (dtype == FSDPC_BF16) {
        __m256i_u *to = (void *)((uint16_t *)data + i);
        for (int k = 0; k < 2; k++) { // packing interleaves the 128-bit halves
            __m256i packed = _mm256_packus_epi32(to_bf16(b.v[2 * k]), to_bf16(b.v[2 * k + 1]));
            put(to + k, _mm256_permute4x64_epi64(packed, 0xd8), streaming);
        }
    } else if (dtype == FSDPC_F16) {
        __m128i_u *to = (void *)((uint16_t *)data + i);
        EACH_REGISTER _mm_storeu_si128(to + k, to_f16(b.v[k]));
    } else {
        for (int k = 0; k < 8; k++)
            _mm256_storeu_pd((double *)data + i + 4 * k, quiet_f64(widen(b.v[k / 2], k % 2)));
    }
}

INLINE block round_to(fsdpc_dtype dtype, block b) {
    if (dtype == FSDPC_BF16) {
        EACH_REGISTER b.v[k] = from_bf16(to_bf16(b.v[k]));
    } else if (dtype == FSDPC_F16) {
        EACH_REGISTER b.v[k] = _mm256_cvtph_ps(to_f16(b.v[k]));
    }
    return b;
}

INLINE block add(block a, block b) {
    EACH_REGISTER a.v[k] = _mm256_add_ps(a.v[k], b.v[k]);
    return a;
}

// The dtypes differ, so at most one is fp64, and passing through fp32 changes nothing.
AVX2 void fsdpc_avx2_convert(const fsdpc_copy *job, int64_t first) {
    const fsdpc_copy copy = *job;
    bool streaming = copy.streaming && first == 0 && can_stream(copy.to);
    bool twin_streaming = copy.twin_streaming && first == 0 && can_stream(copy.twin);
    int64_t i = first;
    for (; i + BLOCK <= copy.count; i += BLOCK) {
        block values = load(copy.from, copy.from_dtype, i);
        store(copy.to, copy.to_dtype, i, values, streaming);
        if (copy.twin)
            store(copy.twin, copy.to_dtype, i, values, twin_streaming);
    }
    if (streaming || twin_streaming)
        _mm_sfence();
    fsdpc_reference_convert(job, i);
}

INLINE block load_term(const fsdpc_term *term, fsdpc_dtype reduce, int64_t i) {
    block b = load(term->data, term->dtype, i);
    return term->dtype == reduce ? b : round_to(reduce, b);
}

// Writes a block of results that are fp32 at most.
INLINE void deliver(const fsdpc_sum *sum, int64_t i, block mean) {
    if (sum->accumulate && sum->to_dtype == FSDPC_F64) {
        double *to = (double *)sum->to + i;
        for (int k = 0; k < 8; k++) {
            __m256d total = _mm256_add_pd(_mm256_loadu_pd(to + 4 * k), widen(mean.v[k / 2], k % 2));
            _mm256_storeu_pd(to + 4 * k, quiet_f64(total));
        }
        return;
    }
    if (sum->accumulate)
        mean = add(load(sum->to, sum->to_dtype, i), round_to(sum->to_dtype, mean));
    store(sum->to, sum->to_dtype, i, mean, sum->streaming);
}

// Where `reciprocal` is not 0 it is exact, so the product has the quotient's bits.
INLINE void sum_block(const fsdpc_sum *sum, float reciprocal, int64_t i) {
    block total = load_term(&sum->terms[0], sum->reduce, i);
    for (int t = 1; t < sum->term_count; t++)
        total = add(total, load_term(&sum->terms[t], sum->reduce, i));
    if (reciprocal != 0) {
        EACH_REGISTER total.v[k] = _mm256_mul_ps(total.v[k], _mm256_set1_ps(reciprocal));
    } else {
        EACH_REGISTER total.v[k] = _mm256_div_ps(total.v[k], _mm256_set1_ps((float)sum->divisor));
    }
    deliver(sum, i, round_to(sum->reduce, total));
}

INLINE void sum_block_f64(const fsdpc_sum *sum, int64_t i) {
    __m256d total[8];
    for (int k = 0; k < 8; k++)
        total[k] = _mm256_set1_pd(-0.0); // the one value that adding leaves every term alone
    for (int t = 0; t < sum->term_count; t++) {
        const fsdpc_term *term = &sum->terms[t];
        if (term->dtype == FSDPC_F64) {
            for (int k = 0; k < 8; k++)
                total[k] += _mm256_loadu_pd((const double *)term->data + i + 4 * k);
        } else {
            block b = load(term->data, term->dtype, i);
            for (int k = 0; k < 8; k++)
                total[k] += widen(b.v[k / 2], k % 2);
        }
    }
    for (int k = 0; k < 8; k++)
        total[k] /= _mm256_set1_pd(sum->divisor);
    if (sum->to_dtype != FSDPC_F64) {
        block mean;
        EACH_REGISTER mean.v[k] = narrow(total[2 * k], total[2 * k + 1]);
        deliver(sum, i, mean);
        return;
    }
    double *to = (double *)sum->to + i;
    for (int k = 0; k < 8; k++) {
        if (sum->accumulate)
            total[k] += _mm256_loadu_pd(to + 4 * k);
        _mm256_storeu_pd(to + 4 * k, quiet_f64(total[k]));
    }
}

static float exact_reciprocal(float divisor) {
    int exponent;
    return frexpf(divisor, &exponent) == 0.5f && isnormal(1 / divisor) ? 1 / divisor : 0;
}

AVX2 void fsdpc_avx2_sum(const fsdpc_sum *job, int64_t first) {
    fsdpc_sum sum = *job;
    sum.streaming &= !sum.accumulate && first == 0 && can_stream(sum.to);
    int64_t i = first;
    if (sum.reduce == FSDPC_F64) {
        for (; i + BLOCK <= sum.count; i += BLOCK)
            sum_block_f64(&sum, i);
    } else if (fsdpc_working_dtype(sum.reduce, sum.divisor) == FSDPC_F32) {
        float reciprocal = exact_reciprocal((float)sum.divisor);
        for (; i + BLOCK <= sum.count; i += BLOCK)
            sum_block(&sum, reciprocal, i);
    }
    if (sum.streaming)
        _mm_sfence();
    fsdpc_reference_sum(job, i);
}
#endif
