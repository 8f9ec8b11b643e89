// The CUDA kernels. core/device.h states their results, and the plain loops in cpu/ the bits.
//
// A block does one tile of one run. The file needs no toolkit header and its threads never
// cooperate: NVRTC can compile it anywhere, and the tests run it on the host, one thread after
// another. tests/gpu/test_machine_code.py holds what the compiler makes of it.
#include "table.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define GRID_CONSTANT
#else
#define GRID_CONSTANT __grid_constant__
#endif

#define KERNEL extern "C" __global__ void __launch_bounds__(FSDPC_CUDA_THREADS)

typedef unsigned short half_bits;
typedef unsigned long long long_bits;

template <class To, class From> static inline __device__ To same_bits(From from) {
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}

// ---- Formats
//
// Each has its stored type, the type that it computes in, an exact `decode`, and an `encode` that
// rounds.

struct F64 {
    static constexpr int type = FSDPC_CUDA_F64;
    typedef double stored, real;
    static __device__ double decode(double value) { return value; }
    static __device__ double encode(double value) {
        return value != value ? same_bits<double>(0x7ff8000000000000ull) : value;
    }
};

struct F32 {
    static constexpr int type = FSDPC_CUDA_F32;
    typedef float stored, real;
    static __device__ float decode(float value) { return value; }
    static __device__ float encode(float value) {
        return value != value ? same_bits<float>(0x7fc00000u) : value;
    }
};

struct BF16 {
    static constexpr int type = FSDPC_CUDA_BF16;
    typedef half_bits stored;
    typedef float real;
    static __device__ float decode(half_bits bits) {
        return same_bits<float>((unsigned)bits << 16);
    }
    static __device__ half_bits encode(float value) {
        unsigned bits = same_bits<unsigned>(value);
        unsigned to_even = bits + 0x7fff + (bits >> 16 & 1);
        return (half_bits)((value != value ? 0x7fc00000u : to_even) >> 16);
    }
};

// In plain arithmetic these two take longer than the memory does. The host supplies its own.
#ifdef __CUDACC__
static inline __device__ float cvt_f32_f16(half_bits bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

static inline __device__ half_bits cvt_rn_f16_f32(float value) {
    half_bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

struct F16 {
    static constexpr int type = FSDPC_CUDA_F16;
    typedef half_bits stored;
    typedef float real;
    static __device__ float decode(half_bits bits) { return cvt_f32_f16(bits); }
    static __device__ half_bits encode(float value) {
        half_bits bits = cvt_rn_f16_f32(value);
        return value != value ? (half_bits)0x7e00 : bits;
    }
};

// One of the four, chosen at run time. A product, quotient or sum of two floats, computed as a
// double and then rounded, equals the float operation.
struct ANY {
    typedef long_bits stored;
    typedef double real;
    int type;

    __device__ double decode(long_bits bits) const {
        return type == FSDPC_CUDA_F64    ? same_bits<double>(bits)
               : type == FSDPC_CUDA_F32  ? same_bits<float>((unsigned)bits)
               : type == FSDPC_CUDA_BF16 ? BF16::decode((half_bits)bits)
                                         : F16::decode((half_bits)bits);
    }
    __device__ long_bits encode(double value) const {
        return type == FSDPC_CUDA_F64    ? same_bits<long_bits>(F64::encode(value))
               : type == FSDPC_CUDA_F32  ? same_bits<unsigned>(F32::encode((float)value))
               : type == FSDPC_CUDA_BF16 ? BF16::encode((float)value)
                                         : F16::encode((float)value);
    }
};

template <class Format> static inline __device__ Format format_of(int) { return {}; }
template <> inline __device__ ANY format_of<ANY>(int type) { return {type}; }

template <class Format> static inline __device__ int size_of(Format) {
    return sizeof(typename Format::stored);
}

static inline __device__ int size_of(ANY format) {
    return format.type == FSDPC_CUDA_F64 ? 8 : format.type == FSDPC_CUDA_F32 ? 4 : 2;
}

// ---- Memory

// N values that move together, in accesses of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) values {
    T at[N];
};

// N numbers as they were loaded. In whole registers, since to split one would wait for the load.
template <class Format, int N> struct loaded {
    values<unsigned, sizeof(typename Format::stored) * N / 4> bits;
};

template <class Format> struct loaded<Format, 1> {
    typename Format::stored bits;
};

// Each width has its own register, for the same reason.
template <> struct loaded<ANY, 1> {
    long_bits of_8;
    unsigned of_4, of_2;
};

template <int N, class Format>
static inline __device__ loaded<Format, N> load(Format, const char *data, int i) {
    return *(const loaded<Format, N> *)((const typename Format::stored *)data + i);
}

template <int N> static inline __device__ loaded<ANY, 1> load(ANY format, const char *data, int i) {
    loaded<ANY, 1> in = {};
    if (size_of(format) == 8)
        in.of_8 = ((const long_bits *)data)[i];
    if (size_of(format) == 4)
        in.of_4 = ((const unsigned *)data)[i];
    if (size_of(format) == 2)
        in.of_2 = ((const half_bits *)data)[i];
    return in;
}

template <int N, class Format>
static inline __device__ auto decode(Format format, loaded<Format, N> in) {
    auto stored = same_bits<values<typename Format::stored, N>>(in);
    values<typename Format::real, N> out;
    for (int n = 0; n < N; n++)
        out.at[n] = format.decode(stored.at[n]);
    return out;
}

static inline __device__ values<double, 1> decode(ANY format, loaded<ANY, 1> in) {
    return {format.decode(in.of_8 | in.of_4 | in.of_2)};
}

template <class Format, int N>
static inline __device__ void put(char *data, int i, values<typename Format::stored, N> out) {
    *(loaded<Format, N> *)((typename Format::stored *)data + i) = same_bits<loaded<Format, N>>(out);
}

template <int N, class Format, class Real>
static inline __device__ void store(Format format, char *data, int i, values<Real, N> in) {
    values<typename Format::stored, N> out;
    for (int n = 0; n < N; n++)
        out.at[n] = format.encode(in.at[n]);
    put<Format>(data, i, out);
}

static inline __device__ void store(ANY format, char *data, int i, values<double, 1> in) {
    long_bits bits = format.encode(in.at[0]);
    if (size_of(format) == 8)
        ((long_bits *)data)[i] = bits;
    else if (size_of(format) == 4)
        ((unsigned *)data)[i] = (unsigned)bits;
    else
        ((half_bits *)data)[i] = (half_bits)bits;
}

template <int N, class Format, class Real>
static inline __device__ void round_to(Format format, values<Real, N> &x) {
    for (int n = 0; n < N; n++)
        x.at[n] = format.decode(format.encode(x.at[n]));
}

template <int N> static inline __device__ void round_to(F32, values<float, N> &) {}

// ---- Sweeps
//
// A job has `fetch<N>(i)`, which only loads what N elements from i need, and `finish<N>(i, that)`,
// which computes and stores them. A thread stores only where it alone has loaded, so a job may work
// in place.

// Each thread fetches DEPTH times before it finishes any: memory runs at its full rate only with
// tens of kilobytes on their way to each SM.
template <int N, int DEPTH, class Job>
static inline __device__ void sweep(const Job &job, int begin, int end) {
    constexpr int STRIDE = FSDPC_CUDA_THREADS * N;
    for (int i = begin + (int)threadIdx.x * N; i < end; i += DEPTH * STRIDE) {
        decltype(job.template fetch<N>(0)) held[DEPTH];
        for (int d = 0; d < DEPTH; d++)
            if (i + d * STRIDE < end)
                held[d] = job.template fetch<N>(i + d * STRIDE);
        for (int d = 0; d < DEPTH; d++)
            if (i + d * STRIDE < end)
                job.template finish<N>(i + d * STRIDE, held[d]);
    }
}

template <class... Pointers> static inline __device__ int misalignment(Pointers... pointers) {
    return (int)((... | (long_bits)pointers) % 16);
}

// ---- Tiles

template <class Table> static inline __device__ int run_of_block(const Table &table) {
    int low = 0, high = table.count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (blockIdx.x < table.runs[middle].end)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

// A block's part of one row.
struct tile {
    char *to;
    const char *from;
    int count;
};

template <int SIZE>
static inline __device__ tile tile_of_block(const fsdpc_cuda_table &table, int index, int to_size,
                                            int from_size) {
    const fsdpc_cuda_run &run = table.runs[index];
    unsigned number = blockIdx.x - (index ? table.runs[index - 1].end : 0);
    unsigned per_row = (unsigned)((run.count + SIZE - 1) / SIZE);
    long long row = number / per_row, begin = (long long)(number % per_row) * SIZE;
    return {run.to + row * run.to_pitch + begin * to_size,
            run.from ? run.from + row * run.from_pitch + begin * from_size : nullptr,
            run.count - begin < SIZE ? (int)(run.count - begin) : SIZE};
}

// ---- Bytes

struct BYTE;

template <class Word> struct copying {
    tile part;

    template <int> __device__ Word fetch(int i) const { return *(const Word *)(part.from + i); }
    template <int> __device__ void finish(int i, Word word) const { *(Word *)(part.to + i) = word; }
};

template <class Word, int DEPTH> static inline __device__ void copy_words(const tile &part) {
    int split = part.count - part.count % (int)sizeof(Word), last = split + (int)threadIdx.x;
    sweep<sizeof(Word), DEPTH>(copying<Word>{part}, 0, split);
    if (last < part.count)
        part.to[last] = part.from[last];
}

static inline __device__ void copy_bytes(const fsdpc_cuda_table &table) {
    tile part = tile_of_block<FSDPC_CUDA_BYTE_TILE>(table, run_of_block(table), 1, 1);
    int odd = misalignment(part.to, part.from);
    if (odd == 0)
        copy_words<values<unsigned, 4>, 4>(part);
    else if (odd % 4 == 0)
        copy_words<unsigned, 8>(part);
    else if (odd % 2 == 0)
        copy_words<half_bits, 8>(part);
    else
        copy_words<char, 8>(part);
}

// ---- Casts and sums

// Whole vectors where both rows are aligned, and the rest one by one. A vector is 16 bytes of the
// result, even if that is only 8 of the source: with 32, each of a warp's stores would write half
// of every 32-byte sector that it touches.
template <class To, class Job> static inline __device__ void sweep_tile(const Job &job, To) {
    constexpr int N = 16 / sizeof(typename To::stored);
    const tile &part = job.part;
    int split = misalignment(part.to, part.from) ? 0 : part.count - part.count % N;
    sweep<N, FSDPC_CUDA_TILE / FSDPC_CUDA_THREADS / N>(job, 0, split);
    sweep<1, 4>(job, split, part.count);
}

template <class Job> static inline __device__ void sweep_tile(const Job &job, ANY) {
    sweep<1, 4>(job, 0, job.part.count);
}

template <class From, class To> struct casting {
    tile part;
    From from;
    To to;

    template <int N> __device__ loaded<From, N> fetch(int i) const {
        return load<N>(from, part.from, i);
    }
    template <int N> __device__ void finish(int i, loaded<From, N> in) const {
        store(to, part.to, i, decode(from, in));
    }
};

template <class From, class To> static inline __device__ void pack(const fsdpc_cuda_table &table) {
    int index = run_of_block(table);
    From from = format_of<From>(table.runs[index].from_type);
    To to = format_of<To>(table.runs[index].to_type);
    tile part = tile_of_block<FSDPC_CUDA_TILE>(table, index, size_of(to), size_of(from));
    sweep_tile(casting<From, To>{part, from, to}, to);
}

template <> inline __device__ void pack<BYTE, BYTE>(const fsdpc_cuda_table &table) {
    copy_bytes(table);
}

template <class From, class Reduce, class To> struct summing {
    tile part;
    From from;
    Reduce reduce;
    To to;
    typename To::real scale;
    bool divide, accumulate;

    template <int N> struct inputs {
        loaded<From, N> term;
        loaded<To, N> before;
    };

    template <int N> __device__ inputs<N> fetch(int i) const {
        inputs<N> in = {load<N>(from, part.from, i), {}};
        if (accumulate)
            in.before = load<N>(to, part.to, i);
        return in;
    }

    template <int N> __device__ void finish(int i, const inputs<N> &in) const {
        auto x = decode(from, in.term);
        if (from.type != reduce.type)
            round_to(reduce, x);
        if (divide)
            for (int n = 0; n < N; n++)
                x.at[n] /= scale;
        else
            for (int n = 0; n < N; n++)
                x.at[n] *= scale;
        if (reduce.type != to.type)
            round_to(reduce, x);
        if (accumulate) {
            auto before = decode(to, in.before);
            round_to(to, x);
            for (int n = 0; n < N; n++)
                x.at[n] += before.at[n];
        }
        store(to, part.to, i, x);
    }
};

// A sum without a term. Were that one more branch in `summing`, the code for sm_100 would wait for
// each load of a term before the next.
template <class To> struct zeroing {
    tile part;
    To to;
    typename To::real zero; // over the divisor
    bool accumulate;

    template <int N> __device__ loaded<To, N> fetch(int i) const {
        return accumulate ? load<N>(to, part.to, i) : loaded<To, N>{};
    }
    template <int N> __device__ void finish(int i, loaded<To, N> before) const {
        auto x = decode(to, before);
        for (int n = 0; n < N; n++)
            x.at[n] = accumulate ? zero + x.at[n] : zero;
        store(to, part.to, i, x);
    }
};

template <class From, class Reduce, class To>
static inline __device__ void sum(const fsdpc_cuda_table &table) {
    int index = run_of_block(table);
    const fsdpc_cuda_run &run = table.runs[index];
    From from = format_of<From>(run.from_type);
    To to = format_of<To>(run.to_type);
    Reduce reduce = format_of<Reduce>(run.reduce);
    tile part = tile_of_block<FSDPC_CUDA_TILE>(table, index, size_of(to), size_of(from));
    auto scale = (typename To::real)run.scale;
    bool divide = run.flags & FSDPC_CUDA_DIVIDE, accumulate = run.flags & FSDPC_CUDA_ACCUMULATE;
    if (run.from)
        sweep_tile(summing<From, Reduce, To>{part, from, reduce, to, scale, divide, accumulate},
                   to);
    else
        sweep_tile(zeroing<To>{part, to, divide ? 0 / scale : 0 * scale, accumulate}, to);
}

// ---- AdamW, operation for operation as in cpu/adamw.c

template <class Real> struct factors {
    Real decay, keep_mean, to_mean, keep_square, to_square, root_scale, eps, step_size;
};

static inline __device__ double value_of(const fsdpc_cuda_number &number) {
    return number.at ? *number.at : number.value;
}

static inline __device__ double power(double base, float steps) {
    double result = 1;
    unsigned long long n = steps >= 1 && steps < 1e18f ? (unsigned long long)steps : 0;
    for (; n; n /= 2, base *= base)
        if (n % 2)
            result *= base;
    return result;
}

template <class Real>
static inline __device__ factors<Real> factors_of(const fsdpc_cuda_adamw &table, float step) {
    double lr = value_of(table.lr), beta1 = value_of(table.beta1), beta2 = value_of(table.beta2);
    return {(Real)(1 - lr * table.weight_decay),
            (Real)beta1,
            (Real)(table.maximize ? beta1 - 1 : 1 - beta1),
            (Real)beta2,
            (Real)(1 - beta2),
            (Real)(1 / sqrt(1 - power(beta2, step))),
            (Real)table.eps,
            (Real)(lr / (1 - power(beta1, step)))};
}

// A block's part of each.
struct arrays {
    const char *grads;
    char *params, *means, *squares, *peaks;
};

// For fp32 and fp64.
template <class Format> struct updating : arrays {
    factors<typename Format::real> f;

    template <int N> struct inputs {
        loaded<Format, N> grad, param, mean, square, peak;
    };

    template <int N> __device__ inputs<N> fetch(int i) const {
        Format format;
        return {load<N>(format, grads, i), load<N>(format, params, i), load<N>(format, means, i),
                load<N>(format, squares, i),
                peaks ? load<N>(format, peaks, i) : loaded<Format, N>{}};
    }

    template <int N> __device__ void finish(int i, const inputs<N> &in) const {
        Format format;
        auto grad = decode(format, in.grad), mean = decode(format, in.mean);
        auto square = decode(format, in.square);
        for (int n = 0; n < N; n++) {
            mean.at[n] = mean.at[n] * f.keep_mean + grad.at[n] * f.to_mean;
            square.at[n] = square.at[n] * f.keep_square + grad.at[n] * f.to_square * grad.at[n];
        }
        store(format, means, i, mean);
        store(format, squares, i, square);
        if (peaks) {
            auto peak = decode(format, in.peak);
            for (int n = 0; n < N; n++)
                if (!(square.at[n] > peak.at[n] || square.at[n] != square.at[n]))
                    square.at[n] = peak.at[n];
            store(format, peaks, i, square);
        }
        auto param = decode(format, in.param);
        for (int n = 0; n < N; n++)
            param.at[n] = param.at[n] * f.decay -
                          mean.at[n] * f.step_size / (sqrt(square.at[n]) * f.root_scale + f.eps);
        store(format, params, i, param);
    }
};

// The noise of a tile's elements.
struct noise {
    static constexpr unsigned PARAM = 1, MEAN = 0x10000, SQUARE = 0x9e3779b1;
    unsigned start, key; // the first index plus the key's lower half, and its upper half
    unsigned width, column, gap;

    __device__ unsigned counter(int i) const { return start + i + (column + i) / width * gap; }

    __device__ unsigned hash(unsigned x) const {
        x = (x ^ x >> 16) * 0x7feb352du + key;
        x = (x ^ x >> 15) * 0x846ca68bu;
        return x ^ x >> 16;
    }
};

static inline __device__ noise noise_of(const fsdpc_cuda_adamw_run &run, long long begin) {
    constexpr int SIZE = FSDPC_CUDA_ADAMW_TILE;
    long_bits key = (long_bits)run.parameter << 32 | same_bits<unsigned>(*run.step);
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9ull;
    key = (key ^ key >> 27) * 0x94d049bb133111ebull;
    key ^= key >> 31;
    noise tile = {run.first + (unsigned)begin + (unsigned)key, (unsigned)(key >> 32), SIZE, 0,
                  run.gap};
    if (run.gap) { // a row longer than a tile ends in it once at most, so 32 bits will do
        long long row = begin / run.width, left = (row + 1) * run.width - begin;
        tile.start += (unsigned)row * run.gap;
        tile.width = run.width < SIZE ? (unsigned)run.width : SIZE;
        tile.column = left < SIZE ? tile.width - (unsigned)left : 0;
    }
    return tile;
}

// Each encodes, and to 16 bits rounds stochastically.

static inline __device__ float dither(F32, float value, unsigned) { return F32::encode(value); }

static inline __device__ half_bits dither(BF16, float value, unsigned noise) {
    // From the largest finite value on, which is odd, half a unit rounds to nearest.
    unsigned added = fabsf(value) < 0x1.fep127f ? noise >> 16 : 0x8000;
    return (half_bits)((value != value ? 0x7fc00000u : same_bits<unsigned>(value) + added) >> 16);
}

static inline __device__ half_bits dither(F16, float value, unsigned noise) {
    float size = fabsf(value), lift = size < 0x1p-14f ? 0x1p-14f : 0;
    unsigned lifted = (same_bits<unsigned>(size + lift) + (noise >> 19)) & ~0x1fffu;
    return F16::encode(size < 65504 ? copysignf(same_bits<float>(lifted) - lift, value) : value);
}

// For a parameter of 16 bits.
template <class Param, class Grad, class Moment> struct dithering : arrays {
    factors<float> f;
    noise rounding;

    template <int N> struct inputs {
        loaded<Grad, N> grad;
        loaded<Param, N> param;
        loaded<Moment, N> mean, square, peak;
    };

    template <int N> __device__ inputs<N> fetch(int i) const {
        return {load<N>(Grad{}, grads, i), load<N>(Param{}, params, i), load<N>(Moment{}, means, i),
                load<N>(Moment{}, squares, i),
                peaks ? load<N>(Moment{}, peaks, i) : loaded<Moment, N>{}};
    }

    // One element after another: array by array, the hashes would take so many registers that the
    // compiler would put off some of the loads. The N elements lie in one row.
    template <int N> __device__ void finish(int i, const inputs<N> &in) const {
        auto grad = decode(Grad{}, in.grad), param = decode(Param{}, in.param);
        auto mean = decode(Moment{}, in.mean), square = decode(Moment{}, in.square);
        auto peak = decode(Moment{}, in.peak);
        values<typename Param::stored, N> new_param;
        values<typename Moment::stored, N> new_mean, new_square, new_peak;
        unsigned counter = rounding.counter(i);
        for (int n = 0; n < N; n++) {
            unsigned hash = rounding.hash(counter + n);
            float m = mean.at[n] * f.keep_mean + grad.at[n] * f.to_mean;
            float v = square.at[n] * f.keep_square + grad.at[n] * f.to_square * grad.at[n];
            new_mean.at[n] = dither(Moment{}, m, hash * noise::MEAN);
            new_square.at[n] = dither(Moment{}, v, hash * noise::SQUARE);
            if (peaks && !(v > peak.at[n] || v != v))
                v = peak.at[n];
            new_peak.at[n] = dither(Moment{}, v, hash * noise::SQUARE);
            float p = param.at[n] * f.decay - m * f.step_size / (sqrt(v) * f.root_scale + f.eps);
            new_param.at[n] = dither(Param{}, p, hash * noise::PARAM);
        }
        put<Param>(params, i, new_param); // last, it would cost sm_100 two registers too many
        put<Moment>(means, i, new_mean);
        put<Moment>(squares, i, new_square);
        if (peaks)
            put<Moment>(peaks, i, new_peak);
    }
};

template <int N, class Job>
static inline __device__ void sweep_arrays(const Job &job, int count, bool one_by_one) {
    int split = one_by_one ? 0 : count - count % N;
    sweep<N, 1>(job, 0, split);
    sweep<1, 2>(job, split, count);
}

// Whole vectors where every array is aligned and none would span two rows, and the rest one by one.
template <class Param, class Grad, class Moment>
static inline __device__ void adamw(const fsdpc_cuda_adamw &table) {
    constexpr int N = 16 / sizeof(typename Moment::stored), SIZE = FSDPC_CUDA_ADAMW_TILE;
    if (value_of(table.skip) != 0)
        return;
    int index = run_of_block(table);
    const fsdpc_cuda_adamw_run &run = table.runs[index];
    long long begin = (long long)(blockIdx.x - (index ? table.runs[index - 1].end : 0)) * SIZE;
    int count = run.count - begin < SIZE ? (int)(run.count - begin) : SIZE;
    long long offset = begin * size_of(Moment{});
    arrays part = {run.grad + begin * size_of(Grad{}), run.param + begin * size_of(Param{}),
                   run.mean + offset, run.square + offset, run.peak ? run.peak + offset : nullptr};
    auto f = factors_of<typename Param::real>(table, *run.step);
    bool odd = misalignment(run.grad, run.param, run.mean, run.square, run.peak);
    if constexpr (sizeof(typename Param::stored) > 2)
        sweep_arrays<N>(updating<Param>{part, f}, count, odd);
    else
        sweep_arrays<N>(dithering<Param, Grad, Moment>{part, f, noise_of(run, begin)}, count,
                        odd || (run.gap && run.width % N));
}

// ---- The kernels

#define PACK(From, To)                                                                             \
    KERNEL fsdpc_pack_##From##_##To(const GRID_CONSTANT fsdpc_cuda_table table) {                  \
        pack<From, To>(table);                                                                     \
    }
FSDPC_PACK_KERNELS(PACK)

#define SUM(From, Reduce, To)                                                                      \
    KERNEL fsdpc_sum_##From##_##Reduce##_##To(const GRID_CONSTANT fsdpc_cuda_table table) {        \
        sum<From, Reduce, To>(table);                                                              \
    }
FSDPC_SUM_KERNELS(SUM)

#define ADAMW(Param, Grad, Moment)                                                                 \
    KERNEL fsdpc_adamw_##Param##_##Grad##_##Moment(const GRID_CONSTANT fsdpc_cuda_adamw table) {   \
        adamw<Param, Grad, Moment>(table);                                                         \
    }
FSDPC_ADAMW_KERNELS(ADAMW)

KERNEL fsdpc_advance(const GRID_CONSTANT fsdpc_cuda_adamw table) {
    if ((int)threadIdx.x < table.count && value_of(table.skip) == 0)
        *table.runs[threadIdx.x].step += 1;
}
