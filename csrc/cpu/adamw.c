// AdamW and the sum of squares on the CPU: the plain loops that define the bits, then AVX2's.
//
// The loops know fp32 and fp64. Values of 16 bits pass through fp32 in pieces that stay in cache.
//
// On the way back they are rounded stochastically, or a change of less than half a bucket in the
// last place would be lost at every step. The noise is a hash of the step, the parameter and the
// index in the whole parameter. So it needs no state, and is the same however the parameter is cut.
#include "cpu/adamw.h"

#include <stddef.h>
#include <string.h>

#include "core/plan.h"
#include "cpu/kernels.h"

enum {
    PIECE = 256, // values widened at a time
    LANES = 16,  // partial sums of squares, which take the values in turn
};

// What one step multiplies and adds, with the sign of `maximize` and both bias corrections in it.
typedef struct factors {
    double decay, keep_mean, to_mean, keep_square, to_square, root_scale, eps, step_size;
} factors;

// An array's noise is the upper half of the hash times its factor. The peak shares the square's, so
// that it is the largest of the squares as they were stored.
#define PARAM_NOISE 1u
#define MEAN_NOISE 0x10000u
#define SQUARE_NOISE 0x9e3779b1u

// As the bits of a float.
enum { LARGEST_BF16 = 0x7f7f0000, LARGEST_F16 = 0x477fe000, LEAST_NORMAL_F16 = 0x38800000 };

// One instruction set's loops. Where they are arrays, the first is for fp64 and the second fp32.
typedef struct loops {
    void (*convert)(const fsdpc_copy *, int64_t first);
    void (*adamw[2])(const factors *, const fsdpc_adamw_run *, int64_t begin, int64_t end);
    void (*squares[2])(double lanes[LANES], const void *, int64_t begin, int64_t end);
    // Replaces each index with its hash.
    void (*hash)(uint32_t *, uint64_t key, int64_t begin, int64_t end);
    // Moves each value to one of its two neighbours in a 16-bit dtype, the nearer the likelier. One
    // beyond the largest finite value stays, to overflow only where a cast would.
    void (*dither)(float *, fsdpc_dtype, const uint32_t *hashes, uint32_t factor, int64_t begin,
                   int64_t end);
} loops;

// ---- Factors

static double value_of(fsdpc_number number) { return number.at ? *number.at : number.value; }

// By squaring, since no two libraries' pow round alike.
static double power(double base, float steps) {
    double result = 1;
    for (uint64_t n = steps >= 1 && steps < 1e18f ? (uint64_t)steps : 0; n; n /= 2, base *= base)
        if (n % 2)
            result *= base;
    return result;
}

static factors factors_of(const fsdpc_adamw *settings, float step) {
    double lr = value_of(settings->lr);
    double beta1 = value_of(settings->beta1), beta2 = value_of(settings->beta2);
    return (factors){.decay = 1 - lr * settings->weight_decay,
                     .keep_mean = beta1,
                     .to_mean = settings->maximize ? beta1 - 1 : 1 - beta1,
                     .keep_square = beta2,
                     .to_square = 1 - beta2,
                     .root_scale = 1 / sqrt(1 - power(beta2, step)),
                     .eps = settings->eps,
                     .step_size = lr / (1 - power(beta1, step))};
}

bool fsdpc_adamw_advance(const fsdpc_adamw *settings, const fsdpc_adamw_run *runs, int count) {
    if (value_of(settings->skip) != 0)
        return false;
    for (int i = 0; i < count; i++)
        *runs[i].step += 1;
    return true;
}

// ---- Noise

// SplitMix64's output function.
static uint64_t key_of(uint32_t parameter, float step) {
    uint64_t key = (uint64_t)parameter << 32 | bits_of(step);
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9u;
    key = (key ^ key >> 27) * 0x94d049bb133111ebu;
    return key ^ key >> 31;
}

// Mixes an index, or a vector of them. Half of the key enters midway, or every key would give the
// same sequence from another start.
#define HASH(x, key)                                                                               \
    x += (uint32_t)(key);                                                                          \
    x = (x ^ x >> 16) * 0x7feb352du + (uint32_t)((key) >> 32);                                     \
    x = (x ^ x >> 15) * 0x846ca68bu;                                                               \
    x ^= x >> 16;

static void list_indices(uint32_t *indices, fsdpc_place place, int64_t begin, int64_t count) {
    const int64_t width = place.gap ? place.width : INT64_MAX;
    uint32_t index = place.first + (uint32_t)begin + (uint32_t)(begin / width) * place.gap;
    for (int64_t i = 0, left = width - begin % width; i < count; left = width, index += place.gap)
        for (int64_t end = i + fsdpc_min(left, count - i); i < end; i++)
            indices[i] = index++;
}

// ---- Any dtype, with one set of loops

static void *element(const void *data, fsdpc_dtype dtype, int64_t i) {
    return (char *)data + i * fsdpc_dtype_size(dtype);
}

static void adamw(const loops *with, const fsdpc_adamw *settings, const fsdpc_adamw_run *run,
                  int64_t begin, int64_t end) {
    const factors f = factors_of(settings, *run->step);
    const fsdpc_dtype dtype = run->dtype;
    if (dtype == FSDPC_F64 || dtype == FSDPC_F32) {
        with->adamw[dtype == FSDPC_F32](&f, run, begin, end);
        return;
    }
    _Alignas(FSDPC_ALIGNMENT) float wide[5][PIECE];
    _Alignas(FSDPC_ALIGNMENT) uint32_t hashes[PIECE];
    const struct {
        const void *data;
        fsdpc_dtype dtype;
        uint32_t noise;
    } stored[] = {{run->grad, run->grad_dtype, 0},
                  {run->param, dtype, PARAM_NOISE},
                  {run->mean, run->moment_dtype, MEAN_NOISE},
                  {run->square, run->moment_dtype, SQUARE_NOISE},
                  {run->peak, run->moment_dtype, SQUARE_NOISE}};
    const int arrays = run->peak ? 5 : 4;
    const uint64_t key = key_of(run->place.parameter, *run->step);
    const fsdpc_adamw_run piece = {.grad = wide[0],
                                   .param = wide[1],
                                   .mean = wide[2],
                                   .square = wide[3],
                                   .peak = run->peak ? wide[4] : NULL};
    for (int64_t i = begin; i < end; i += PIECE) {
        int64_t n = end - i < PIECE ? end - i : PIECE;
        for (int a = 0; a < arrays; a++) {
            const void *from = element(stored[a].data, stored[a].dtype, i);
            with->convert(
                &(fsdpc_copy){wide[a], from, FSDPC_F32, stored[a].dtype, n, .repeat = {0}}, 0);
        }
        with->adamw[1](&f, &piece, 0, n);
        list_indices(hashes, run->place, i, n);
        with->hash(hashes, key, 0, n);
        for (int a = 1; a < arrays; a++) {
            void *to = element(stored[a].data, stored[a].dtype, i);
            if (stored[a].dtype != FSDPC_F32)
                with->dither(wide[a], stored[a].dtype, hashes, stored[a].noise, 0, n);
            with->convert(&(fsdpc_copy){to, wide[a], stored[a].dtype, FSDPC_F32, n, .repeat = {0}},
                          0);
        }
    }
}

static double squares(const loops *with, fsdpc_term term, int64_t begin, int64_t end) {
    double lanes[LANES] = {0}, total = 0;
    if (term.dtype == FSDPC_F64 || term.dtype == FSDPC_F32) {
        with->squares[term.dtype == FSDPC_F32](lanes, term.data, begin, end);
    } else {
        _Alignas(FSDPC_ALIGNMENT) float wide[PIECE];
        for (int64_t i = begin; i < end; i += PIECE) {
            int64_t n = end - i < PIECE ? end - i : PIECE;
            const void *narrow = element(term.data, term.dtype, i);
            with->convert(&(fsdpc_copy){wide, narrow, FSDPC_F32, term.dtype, n, .repeat = {0}}, 0);
            with->squares[1](lanes, wide, 0, n);
        }
    }
    for (int lane = 0; lane < LANES; lane++)
        total += lanes[lane];
    return isnan(total) ? NAN : total;
}

// The formula, for as many values at once as a T holds. It stops before a part of a T.
#define ADAMW_LOOP(Real, T, root, larger, quiet)                                                   \
    const Real decay = (Real)f->decay, eps = (Real)f->eps, step_size = (Real)f->step_size;         \
    const Real keep_mean = (Real)f->keep_mean, to_mean = (Real)f->to_mean;                         \
    const Real keep_square = (Real)f->keep_square, to_square = (Real)f->to_square;                 \
    const Real root_scale = (Real)f->root_scale, *grads = run->grad;                               \
    Real *params = run->param, *means = run->mean, *squares = run->square, *peaks = run->peak;     \
    for (const int width = sizeof(T) / sizeof *grads; i + width <= end; i += width) {              \
        T grad = *(const T *)(grads + i), param = *(T *)(params + i);                              \
        T mean = *(T *)(means + i) * keep_mean + grad * to_mean;                                   \
        T square = *(T *)(squares + i) * keep_square + grad * to_square * grad;                    \
        *(T *)(means + i) = quiet(mean);                                                           \
        *(T *)(squares + i) = quiet(square);                                                       \
        if (peaks)                                                                                 \
            *(T *)(peaks + i) = square = quiet(larger(square, *(T *)(peaks + i)));                 \
        param = param * decay - mean * step_size / (root(square) * root_scale + eps);              \
        *(T *)(params + i) = quiet(param);                                                         \
    }

// ---- Portable

// NaN if either is.
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define QUIET(a) ((a) != (a) ? NAN : (a))

static void plain_adamw_f64(const factors *f, const fsdpc_adamw_run *run, int64_t i, int64_t end) {
    ADAMW_LOOP(double, double, sqrt, LARGER, QUIET)
}

static void plain_adamw_f32(const factors *f, const fsdpc_adamw_run *run, int64_t i, int64_t end) {
    ADAMW_LOOP(float, float, sqrtf, LARGER, QUIET)
}

static void plain_squares_f64(double *lanes, const void *data, int64_t begin, int64_t end) {
    const double *values = data;
    for (int64_t i = begin; i < end; i++)
        lanes[(i - begin) % LANES] += values[i] * values[i];
}

static void plain_squares_f32(double *lanes, const void *data, int64_t begin, int64_t end) {
    const float *values = data;
    for (int64_t i = begin; i < end; i++)
        lanes[(i - begin) % LANES] += (double)values[i] * values[i];
}

static void plain_hash(uint32_t *indices, uint64_t key, int64_t i, int64_t end) {
    for (; i < end; i++) {
        HASH(indices[i], key)
    }
}

// Adds noise to the bits that the dtype lacks, and drops them.
static void plain_dither(float *values, fsdpc_dtype dtype, const uint32_t *hashes, uint32_t factor,
                         int64_t i, int64_t end) {
    for (; i < end; i++) {
        uint32_t bits = bits_of(values[i]), size = bits & 0x7fffffff, noise = hashes[i] * factor;
        if (dtype == FSDPC_BF16 && size < LARGEST_BF16) {
            values[i] = float_of((bits + (noise >> 16)) & ~0xffffu);
        } else if (dtype == FSDPC_F16 && size < LARGEST_F16) {
            // The subnormals are spaced like the least normal values.
            float lift = size < LEAST_NORMAL_F16 ? float_of(LEAST_NORMAL_F16) : 0;
            uint32_t lifted = (bits_of(float_of(size) + lift) + (noise >> 19)) & ~0x1fffu;
            values[i] = copysignf(float_of(lifted) - lift, values[i]);
        }
    }
}

static const loops plain = {fsdpc_reference_convert,
                            {plain_adamw_f64, plain_adamw_f32},
                            {plain_squares_f64, plain_squares_f32},
                            plain_hash,
                            plain_dither};

void fsdpc_reference_adamw(const fsdpc_adamw *settings, const fsdpc_adamw_run *run, int64_t begin,
                           int64_t end) {
    adamw(&plain, settings, run, begin, end);
}

double fsdpc_reference_squares(fsdpc_term term, int64_t begin, int64_t end) {
    return squares(&plain, term, begin, end);
}

// ---- AVX2

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

static inline AVX2 __m256d quiet_f64(__m256d v) {
    return _mm256_blendv_pd(v, _mm256_set1_pd(NAN), _mm256_cmp_pd(v, v, _CMP_UNORD_Q));
}

static inline AVX2 __m256 quiet_f32(__m256 v) {
    return _mm256_blendv_ps(v, _mm256_set1_ps(NAN), _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
}

// The instruction gives `b` if either is NaN, and a comparison that holds is itself a NaN.
static inline AVX2 __m256d larger_f64(__m256d a, __m256d b) {
    return _mm256_or_pd(_mm256_max_pd(a, b), _mm256_cmp_pd(a, a, _CMP_UNORD_Q));
}

static inline AVX2 __m256 larger_f32(__m256 a, __m256 b) {
    return _mm256_or_ps(_mm256_max_ps(a, b), _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
}

static AVX2 void avx2_adamw_f64(const factors *f, const fsdpc_adamw_run *run, int64_t i,
                                int64_t end) {
    ADAMW_LOOP(double, __m256d_u, _mm256_sqrt_pd, larger_f64, quiet_f64)
    _mm256_zeroupper();
    plain_adamw_f64(f, run, i, end);
}

static AVX2 void avx2_adamw_f32(const factors *f, const fsdpc_adamw_run *run, int64_t i,
                                int64_t end) {
    ADAMW_LOOP(float, __m256_u, _mm256_sqrt_ps, larger_f32, quiet_f32)
    _mm256_zeroupper();
    plain_adamw_f32(f, run, i, end);
}

// `load` gives the four values from an address as doubles.
#define SQUARES_LOOP(Real, load)                                                                   \
    __m256d sums[LANES / 4];                                                                       \
    for (int k = 0; k < LANES / 4; k++)                                                            \
        sums[k] = _mm256_loadu_pd(lanes + 4 * k);                                                  \
    for (; i + LANES <= end; i += LANES)                                                           \
        for (int k = 0; k < LANES / 4; k++) {                                                      \
            __m256d values = load((const Real *)data + i + 4 * k);                                 \
            sums[k] += values * values;                                                            \
        }                                                                                          \
    for (int k = 0; k < LANES / 4; k++)                                                            \
        _mm256_storeu_pd(lanes + 4 * k, sums[k]);                                                  \
    _mm256_zeroupper();

static inline AVX2 __m256d widen(const float *from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }

static AVX2 void avx2_squares_f64(double *lanes, const void *data, int64_t i, int64_t end) {
    SQUARES_LOOP(double, _mm256_loadu_pd)
    plain_squares_f64(lanes, data, i, end);
}

static AVX2 void avx2_squares_f32(double *lanes, const void *data, int64_t i, int64_t end) {
    SQUARES_LOOP(float, widen)
    plain_squares_f32(lanes, data, i, end);
}

typedef uint32_t words __attribute__((vector_size(32), may_alias));

static AVX2 void avx2_hash(uint32_t *indices, uint64_t key, int64_t i, int64_t end) {
    for (; i + 8 <= end; i += 8) {
        HASH(*(words *)(indices + i), key)
    }
    _mm256_zeroupper();
    plain_hash(indices, key, i, end);
}

// All ones where it holds.
static inline AVX2 words below(words size, int limit) {
    return (words)_mm256_cmpgt_epi32(_mm256_set1_epi32(limit), (__m256i)size);
}

static inline AVX2 words dither_bf16(words bits, words noise) {
    words inside = below(bits & 0x7fffffff, LARGEST_BF16) >> 16;
    return (bits + (noise >> 16 & inside)) & ~inside;
}

static inline AVX2 words dither_f16(words bits, words noise) {
    words size = bits & 0x7fffffff, inside = below(size, LARGEST_F16) >> 19;
    __m256 lift = (__m256)(below(size, LEAST_NORMAL_F16) & (uint32_t)LEAST_NORMAL_F16);
    words lifted = ((words)((__m256)size + lift) + (noise >> 19 & inside)) & ~inside;
    return (words)((__m256)lifted - lift) | (bits ^ size);
}

static AVX2 void avx2_dither(float *values, fsdpc_dtype dtype, const uint32_t *hashes,
                             uint32_t factor, int64_t i, int64_t end) {
    for (; i + 8 <= end; i += 8) {
        words *bits = (words *)(values + i), noise = *(const words *)(hashes + i) * factor;
        *bits = dtype == FSDPC_BF16 ? dither_bf16(*bits, noise) : dither_f16(*bits, noise);
    }
    _mm256_zeroupper();
    plain_dither(values, dtype, hashes, factor, i, end);
}

static const loops avx2 = {fsdpc_avx2_convert,
                           {avx2_adamw_f64, avx2_adamw_f32},
                           {avx2_squares_f64, avx2_squares_f32},
                           avx2_hash,
                           avx2_dither};

void fsdpc_avx2_adamw(const fsdpc_adamw *settings, const fsdpc_adamw_run *run, int64_t begin,
                      int64_t end) {
    adamw(&avx2, settings, run, begin, end);
}

double fsdpc_avx2_squares(fsdpc_term term, int64_t begin, int64_t end) {
    return squares(&avx2, term, begin, end);
}
#endif
