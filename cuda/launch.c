#include "cuda/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/embedded.h"
#include "cuda/nvrtc.h"

#define MAX_BLOCKS INT32_MAX // in a grid's first dimension

_Static_assert((int)FSDPC_CUDA_ADAMW_RUNS <= FSDPC_CUDA_THREADS, "a thread advances each step");
_Static_assert(sizeof(fsdpc_cuda_table) <= 4096 && sizeof(fsdpc_cuda_adamw) <= 4096,
               "older drivers take no more kernel parameters");
_Static_assert(FSDPC_CUDA_F64 == (int)FSDPC_F64 && FSDPC_CUDA_F32 == (int)FSDPC_F32 &&
                   FSDPC_CUDA_BF16 == (int)FSDPC_BF16 && FSDPC_CUDA_F16 == (int)FSDPC_F16,
               "the kernels number the real types as the core does");

// ---- The kernels

// A kernel, by the types that it takes. AdamW goes from a gradient, by moments, to a parameter.
typedef struct variant {
    const char *name;
    unsigned char from, reduce, to;
} variant;

#define PACK(From, To)                                                                             \
    {"fsdpc_pack_" #From "_" #To, .from = FSDPC_CUDA_##From, .to = FSDPC_CUDA_##To},
#define SUM(From, Reduce, To)                                                                      \
    {"fsdpc_sum_" #From "_" #Reduce "_" #To, FSDPC_CUDA_##From, FSDPC_CUDA_##Reduce,               \
     FSDPC_CUDA_##To},
#define ADAMW(Param, Grad, Moments)                                                                \
    {"fsdpc_adamw_" #Param "_" #Grad "_" #Moments, .from = FSDPC_CUDA_##Grad,                      \
     .reduce = FSDPC_CUDA_##Moments, .to = FSDPC_CUDA_##Param},

static const variant PACKS[] = {FSDPC_PACK_KERNELS(PACK)};
static const variant SUMS[] = {FSDPC_SUM_KERNELS(SUM)};
static const variant ADAMWS[] = {FSDPC_ADAMW_KERNELS(ADAMW)};

// Zeros need only the type of their result.
static bool suits(const variant *kernel, const fsdpc_cuda_run *run) {
    if (kernel->to == FSDPC_CUDA_ANY)
        return true;
    return kernel->to == run->to_type && !(run->flags & FSDPC_CUDA_WIDE) &&
           (!run->from || (kernel->from == run->from_type && kernel->reduce == run->reduce));
}

// ---- Loading

static fsdpc_status find(const fsdpc_driver *driver, fsdpc_cu_module module,
                         const variant *variants, int count, fsdpc_cu_function *found,
                         fsdpc_error *error) {
    for (int k = 0; k < count; k++)
        FSDPC_TRY(
            FSDPC_CU(driver, error, cuModuleGetFunction, &found[k], module, variants[k].name));
    return FSDPC_OK;
}

// The module is never unloaded, since its kernels may be queued when the device closes.
static fsdpc_status load_image(const fsdpc_driver *driver, const void *image,
                               fsdpc_kernels *kernels, fsdpc_error *error) {
    fsdpc_cu_module module;
    FSDPC_TRY(FSDPC_CU(driver, error, cuModuleLoadData, &module, image));
    FSDPC_TRY(find(driver, module, PACKS, FSDPC_PACKS, kernels->pack, error));
    FSDPC_TRY(find(driver, module, SUMS, FSDPC_SUMS, kernels->sum, error));
    FSDPC_TRY(find(driver, module, ADAMWS, FSDPC_ADAMWS, kernels->adamw, error));
    return FSDPC_CU(driver, error, cuModuleGetFunction, &kernels->advance, module, "fsdpc_advance");
}

static fsdpc_status compile_and_load(const fsdpc_driver *driver, const char *library,
                                     int architecture, fsdpc_kernels *kernels, fsdpc_error *error) {
    fsdpc_cubin cubin;
    FSDPC_TRY(fsdpc_nvrtc_compile(library, architecture, &cubin, error));
    fsdpc_status status = load_image(driver, cubin.image, kernels, error);
    free(cubin.image);
    free(cubin.log);
    return fsdpc_at(error, status, "%s", library);
}

fsdpc_status fsdpc_kernels_load(const fsdpc_driver *driver, int driver_version, int architecture,
                                const char *const *nvrtc_libraries, fsdpc_kernels *kernels,
                                fsdpc_error *error) {
    kernels->compiler = "nvcc";
    fsdpc_status status = fsdpc_fatbin_architectures[0]
                              ? load_image(driver, fsdpc_fatbin, kernels, error)
                              : fsdpc_fail(error, FSDPC_UNAVAILABLE, "it was built without nvcc");
    char reasons[sizeof error->message] = "";
    for (; status != FSDPC_OK && status != FSDPC_NO_DEVICE_MEMORY; nvrtc_libraries++) {
        size_t used = strlen(reasons);
        snprintf(reasons + used, sizeof reasons - used, "\n  %.300s", error->message);
        if (!*nvrtc_libraries)
            return fsdpc_fail(
                error, FSDPC_UNAVAILABLE,
                "fsdpc has no kernels for this GPU (sm_%d, driver for CUDA %d.%d); "
                "run `pip install %s --upgrade`, so that it can compile them. The causes:%s",
                architecture, driver_version / 1000, driver_version % 1000 / 10,
                // CUDA 13 needs its own driver, and has dropped the cards before sm_75.
                driver_version >= 13000 && architecture >= 75 ? "'nvidia-cuda-nvrtc==13.*'"
                                                              : "nvidia-cuda-nvrtc-cu12",
                reasons);
        kernels->compiler = "NVRTC";
        status = compile_and_load(driver, *nvrtc_libraries, architecture, kernels, error);
    }
    return status;
}

// ---- Batches

// The runs that wait for one kernel's next launch.
typedef struct batch {
    const fsdpc_driver *driver;
    fsdpc_cu_function kernel;
    fsdpc_cu_stream stream;
    int64_t tiles;
    fsdpc_cuda_table table;
} batch;

// The tables are large, and no kernel reads past `count`, so they are not cleared.
static void start(batch *batches, const fsdpc_driver *driver, const fsdpc_cu_function *kernels,
                  int count, fsdpc_cu_stream stream) {
    for (int k = 0; k < count; k++) {
        batches[k].driver = driver;
        batches[k].kernel = kernels[k];
        batches[k].stream = stream;
        batches[k].tiles = batches[k].table.count = 0;
    }
}

// The driver copies the table before it returns.
static fsdpc_status flush(batch *b, fsdpc_error *error) {
    void *parameters[] = {&b->table};
    if (b->tiles > 0)
        FSDPC_TRY(FSDPC_CU(b->driver, error, cuLaunchKernel, b->kernel, (unsigned)b->tiles, 1, 1,
                           FSDPC_CUDA_THREADS, 1, 1, 0, b->stream, parameters, NULL));
    b->tiles = b->table.count = 0;
    return FSDPC_OK;
}

// Adds a run, in several entries if its rows are more than one grid can hold.
static fsdpc_status add(batch *b, fsdpc_cuda_run run, fsdpc_repeat repeat, fsdpc_error *error) {
    int64_t tile = run.to_type == FSDPC_CUDA_BYTE ? FSDPC_CUDA_BYTE_TILE : FSDPC_CUDA_TILE;
    int64_t per_row = (run.count + tile - 1) / tile, rows = repeat.rows ? repeat.rows : 1;
    if (per_row > MAX_BLOCKS)
        return fsdpc_fail(error, FSDPC_UNSUPPORTED, "%lld values are too many for one CUDA kernel",
                          run.count);
    run.to_pitch = repeat.to_pitch;
    run.from_pitch = repeat.from_pitch;
    for (int64_t row = 0, taken; per_row > 0 && row < rows; row += taken) {
        if (b->table.count == FSDPC_CUDA_RUNS || b->tiles + per_row > MAX_BLOCKS)
            FSDPC_TRY(flush(b, error));
        int64_t room = (MAX_BLOCKS - b->tiles) / per_row;
        taken = rows - row < room ? rows - row : room;
        b->tiles += taken * per_row;
        fsdpc_cuda_run *entry = &b->table.runs[b->table.count++];
        *entry = run;
        entry->to += row * run.to_pitch;
        entry->from = run.from ? run.from + row * run.from_pitch : NULL;
        entry->end = (unsigned)b->tiles;
    }
    return FSDPC_OK;
}

// ---- Runs

// The kernels see a complex number as two real ones.
static unsigned char real(fsdpc_dtype dtype) { return (unsigned char)fsdpc_dtypes[dtype].part; }

static fsdpc_cuda_run conversion(void *to, fsdpc_dtype to_dtype, const void *from,
                                 fsdpc_dtype from_dtype, int64_t count) {
    return (fsdpc_cuda_run){.to = to,
                            .from = from,
                            .count = count * fsdpc_dtype_parts(to_dtype),
                            .to_type = real(to_dtype),
                            .from_type = real(from_dtype)};
}

static fsdpc_cuda_run run_of_copy(const fsdpc_copy *copy) {
    if (copy->to_dtype != copy->from_dtype)
        return conversion(copy->to, copy->to_dtype, copy->from, copy->from_dtype, copy->count);
    return (fsdpc_cuda_run){.to = copy->to,
                            .from = copy->from,
                            .count = copy->count * fsdpc_dtype_size(copy->to_dtype),
                            .to_type = FSDPC_CUDA_BYTE,
                            .from_type = FSDPC_CUDA_BYTE};
}

// Whether multiplying by 1 / divisor, which is cheaper, gives the same bits as dividing.
static bool has_exact_reciprocal(double divisor) {
    int exponent;
    return frexp(divisor, &exponent) == 0.5 && isnormal((float)(1 / divisor));
}

static fsdpc_cuda_run run_of_sum(const fsdpc_sum *sum) {
    fsdpc_term term = sum->term_count ? sum->terms[0] : (fsdpc_term){NULL, sum->reduce};
    fsdpc_cuda_run run = conversion(sum->to, sum->to_dtype, term.data, term.dtype, sum->count);
    run.reduce = real(sum->reduce);
    bool in_fp64 = fsdpc_working_dtype(run.reduce, sum->divisor) == FSDPC_F64;
    double divisor = in_fp64 ? sum->divisor : (float)sum->divisor;
    bool multiply = has_exact_reciprocal(divisor);
    run.scale = multiply ? 1 / divisor : divisor;
    run.flags = (in_fp64 ? FSDPC_CUDA_WIDE : 0) | (multiply ? 0 : FSDPC_CUDA_DIVIDE) |
                (sum->accumulate ? FSDPC_CUDA_ACCUMULATE : 0);
    return run;
}

static int first_to_suit(const variant *variants, const fsdpc_cuda_run *run) {
    int k = 0;
    while (!suits(&variants[k], run))
        k++;
    return k;
}

fsdpc_status fsdpc_launch_copies(const fsdpc_driver *driver, const fsdpc_kernels *kernels,
                                 fsdpc_cu_stream stream, const fsdpc_copy *copies, int count,
                                 fsdpc_error *error) {
    batch batches[FSDPC_PACKS];
    start(batches, driver, kernels->pack, FSDPC_PACKS, stream);
    for (int i = 0; i < count; i++) {
        fsdpc_cuda_run run = run_of_copy(&copies[i]);
        FSDPC_TRY(add(&batches[first_to_suit(PACKS, &run)], run, copies[i].repeat, error));
    }
    for (int k = 0; k < FSDPC_PACKS; k++)
        FSDPC_TRY(flush(&batches[k], error));
    return FSDPC_OK;
}

// Zeros join a launch that happens anyway, if one suits them.
static batch *batch_for_sum(batch *batches, const fsdpc_cuda_run *run) {
    for (int k = 0; !run->from && k < FSDPC_SUMS; k++)
        if (batches[k].tiles > 0 && suits(&SUMS[k], run))
            return &batches[k];
    return &batches[first_to_suit(SUMS, run)];
}

fsdpc_status fsdpc_launch_sums(const fsdpc_driver *driver, const fsdpc_kernels *kernels,
                               fsdpc_cu_stream stream, const fsdpc_sum *sums, int count,
                               fsdpc_error *error) {
    batch batches[FSDPC_SUMS];
    start(batches, driver, kernels->sum, FSDPC_SUMS, stream);
    for (int terms = 1; terms >= 0; terms--)
        for (int i = 0; i < count; i++)
            if (sums[i].term_count == terms) {
                fsdpc_cuda_run run = run_of_sum(&sums[i]);
                FSDPC_TRY(add(batch_for_sum(batches, &run), run, sums[i].repeat, error));
            }
    for (int k = 0; k < FSDPC_SUMS; k++)
        FSDPC_TRY(flush(&batches[k], error));
    return FSDPC_OK;
}

// ---- AdamW

static int64_t tiles_of(const fsdpc_adamw_run *run) {
    return (run->count + FSDPC_CUDA_ADAMW_TILE - 1) / FSDPC_CUDA_ADAMW_TILE;
}

// The steps advance in a launch of their own, since every block of a run reads its step.
static fsdpc_status flush_adamw(const fsdpc_driver *driver, fsdpc_cu_function advance,
                                fsdpc_cu_function adamw, fsdpc_cu_stream stream,
                                fsdpc_cuda_adamw *table, fsdpc_error *error) {
    if (table->count == 0)
        return FSDPC_OK;
    void *parameters[] = {table};
    unsigned tiles = table->runs[table->count - 1].end;
    FSDPC_TRY(FSDPC_CU(driver, error, cuLaunchKernel, advance, 1, 1, 1, FSDPC_CUDA_THREADS, 1, 1, 0,
                       stream, parameters, NULL));
    if (tiles > 0)
        FSDPC_TRY(FSDPC_CU(driver, error, cuLaunchKernel, adamw, tiles, 1, 1, FSDPC_CUDA_THREADS, 1,
                           1, 0, stream, parameters, NULL));
    table->count = 0;
    return FSDPC_OK;
}

fsdpc_status fsdpc_launch_adamw(const fsdpc_driver *driver, const fsdpc_kernels *kernels,
                                fsdpc_cu_stream stream, const fsdpc_adamw *settings,
                                const fsdpc_adamw_run *runs, int count, fsdpc_error *error) {
    for (int i = 0; i < count; i++)
        if (tiles_of(&runs[i]) > MAX_BLOCKS / FSDPC_CUDA_ADAMW_RUNS) // over 500 GB
            return fsdpc_fail(error, FSDPC_UNSUPPORTED,
                              "%lld values are too many for one CUDA kernel",
                              (long long)runs[i].count);
    fsdpc_cuda_adamw table = {.lr = {settings->lr.value, settings->lr.at},
                              .beta1 = {settings->beta1.value, settings->beta1.at},
                              .beta2 = {settings->beta2.value, settings->beta2.at},
                              .skip = {settings->skip.value, settings->skip.at},
                              .eps = settings->eps,
                              .weight_decay = settings->weight_decay,
                              .maximize = settings->maximize};
    for (int k = 0; k < FSDPC_ADAMWS; k++) {
        fsdpc_cu_function advance = kernels->advance, adamw = kernels->adamw[k];
        for (const fsdpc_adamw_run *run = runs; run < runs + count; run++) {
            if (run->dtype != ADAMWS[k].to || run->grad_dtype != ADAMWS[k].from ||
                run->moment_dtype != ADAMWS[k].reduce)
                continue;
            if (table.count == FSDPC_CUDA_ADAMW_RUNS)
                FSDPC_TRY(flush_adamw(driver, advance, adamw, stream, &table, error));
            unsigned end = table.count ? table.runs[table.count - 1].end : 0;
            end += (unsigned)tiles_of(run);
            table.runs[table.count++] =
                (fsdpc_cuda_adamw_run){run->param,       run->grad,        run->mean,
                                       run->square,      run->peak,        run->step,
                                       run->count,       run->place.width, run->place.parameter,
                                       run->place.first, run->place.gap,   end};
        }
        FSDPC_TRY(flush_adamw(driver, advance, adamw, stream, &table, error));
    }
    return FSDPC_OK;
}
