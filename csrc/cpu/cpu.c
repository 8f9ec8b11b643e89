#include "cpu/cpu.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "core/plan.h"
#include "cpu/adamw.h"
#include "cpu/kernels.h"

#define DLPACK_CPU 1
#define HUGE_PAGE ((uintptr_t)2 << 20)

typedef struct variant {
    fsdpc_device device;
    bool (*is_usable)(void);
    void (*move)(const fsdpc_copy *);
    void (*convert)(const fsdpc_copy *, int64_t first);
    void (*sum)(const fsdpc_sum *, int64_t first);
    fsdpc_adamw_kernel *adamw;
    fsdpc_squares_kernel *squares;
    fsdpc_workers workers;
} variant;

// From the heap that torch uses too, so that activations and gradients take turns in its pages.
static fsdpc_status allocate(const fsdpc_device *device, int64_t bytes, fsdpc_memory *memory,
                             fsdpc_error *error) {
    (void)device;
    void *data;
    if (posix_memalign(&data, FSDPC_ALIGNMENT, bytes ? (size_t)bytes : 1) != 0)
        return fsdpc_fail(error, FSDPC_NO_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    // Faulting in small pages costs more than the pass that fills them. This is only advice.
    uintptr_t begin = ((uintptr_t)data + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1);
    uintptr_t end = ((uintptr_t)data + (uintptr_t)bytes) & ~(HUGE_PAGE - 1);
    if (begin < end)
        madvise((void *)begin, end - begin, MADV_HUGEPAGE);
    *memory = (fsdpc_memory){data, free, data};
    return FSDPC_OK;
}

static const variant *variant_of(const fsdpc_table *table) { return table->device; }

static void spread(const fsdpc_device *device, fsdpc_table table) {
    table.device = device;
    fsdpc_spread(&((const variant *)device)->workers, &table);
}

// ---- Runs that repeat. Their elements are counted row by row.

// The kernels see a complex number as two real ones.
static fsdpc_dtype real(fsdpc_dtype dtype) { return fsdpc_dtypes[dtype].part; }

static int64_t with_rows(int64_t count, fsdpc_repeat repeat) {
    return count * (repeat.rows ? repeat.rows : 1);
}

static char *address(const void *data, fsdpc_dtype dtype, int64_t pitch, int64_t count, int64_t i) {
    return fsdpc_element((const char *)data + i / count * pitch, dtype, i % count);
}

static int64_t copy_size(const fsdpc_table *table, int run) {
    const fsdpc_copy *copy = (const fsdpc_copy *)table->runs + run;
    return with_rows(copy->count, copy->repeat);
}

static void copy_some(const fsdpc_table *table, int index, int64_t begin, int64_t end) {
    const fsdpc_copy *copy = (const fsdpc_copy *)table->runs + index;
    const fsdpc_repeat *repeat = &copy->repeat;
    for (int64_t i = begin, n; i < end; i += n) {
        n = fsdpc_min(end - i, copy->count - i % copy->count);
        fsdpc_copy run = {address(copy->to, copy->to_dtype, repeat->to_pitch, copy->count, i),
                          address(copy->from, copy->from_dtype, repeat->from_pitch, copy->count, i),
                          real(copy->to_dtype),
                          real(copy->from_dtype),
                          n * fsdpc_dtype_parts(copy->to_dtype),
                          .streaming = copy->streaming,
                          .twin = copy->twin ? fsdpc_element(copy->twin, copy->to_dtype, i) : NULL,
                          .twin_streaming = copy->twin_streaming};
        if (copy->to_dtype != copy->from_dtype) {
            variant_of(table)->convert(&run, 0);
        } else {
            run.count = n * fsdpc_dtype_size(copy->to_dtype);
            variant_of(table)->move(&run);
        }
    }
}

static fsdpc_status pack(const fsdpc_device *device, const fsdpc_copy *copies, int count,
                         fsdpc_error *error) {
    (void)error;
    spread(device, (fsdpc_table){.runs = copies, .count = count, copy_size, copy_some});
    return FSDPC_OK;
}

static int64_t sum_size(const fsdpc_table *table, int run) {
    const fsdpc_sum *sum = (const fsdpc_sum *)table->runs + run;
    return with_rows(sum->count, sum->repeat);
}

static void sum_some(const fsdpc_table *table, int index, int64_t begin, int64_t end) {
    const fsdpc_sum *sum = (const fsdpc_sum *)table->runs + index;
    fsdpc_term terms[FSDPC_CPU_MAX_TERMS];
    fsdpc_sum run = *sum;
    run.terms = terms;
    run.to_dtype = real(sum->to_dtype);
    run.reduce = real(sum->reduce);
    for (int64_t i = begin, n; i < end; i += n) {
        n = fsdpc_min(end - i, sum->count - i % sum->count);
        for (int t = 0; t < sum->term_count; t++) {
            fsdpc_term term = sum->terms[t];
            terms[t].data = address(term.data, term.dtype, sum->repeat.from_pitch, sum->count, i);
            terms[t].dtype = real(term.dtype);
        }
        run.to = address(sum->to, sum->to_dtype, sum->repeat.to_pitch, sum->count, i);
        run.count = n * fsdpc_dtype_parts(sum->to_dtype);
        (sum->term_count > 0 ? variant_of(table)->sum : fsdpc_reference_sum)(&run, 0);
    }
}

static fsdpc_status sum(const fsdpc_device *device, const fsdpc_sum *sums, int count,
                        fsdpc_error *error) {
    (void)error;
    spread(device, (fsdpc_table){.runs = sums, .count = count, sum_size, sum_some});
    return FSDPC_OK;
}

// ---- The optimizer

static int64_t adamw_size(const fsdpc_table *table, int run) {
    return ((const fsdpc_adamw_run *)table->runs)[run].count;
}

static void adamw_some(const fsdpc_table *table, int run, int64_t begin, int64_t end) {
    variant_of(table)->adamw(table->extra, (const fsdpc_adamw_run *)table->runs + run, begin, end);
}

static fsdpc_status adamw(const fsdpc_device *device, const fsdpc_adamw *settings,
                          const fsdpc_adamw_run *runs, int count, fsdpc_error *error) {
    (void)error;
    if (fsdpc_adamw_advance(settings, runs, count))
        spread(device, (fsdpc_table){.runs = runs, settings, count, adamw_size, adamw_some});
    return FSDPC_OK;
}

typedef struct squares_job {
    const int64_t *counts;
    double *totals;
} squares_job;

static int64_t squares_size(const fsdpc_table *table, int run) {
    return ((const squares_job *)table->extra)->counts[run];
}

// Whoever gets the start of a run sums all of it, so that the threads do not change the bits.
static void square_some(const fsdpc_table *table, int run, int64_t begin, int64_t end) {
    (void)end;
    const squares_job *job = table->extra;
    fsdpc_term term = ((const fsdpc_term *)table->runs)[run];
    if (begin == 0)
        job->totals[run] = variant_of(table)->squares(term, 0, job->counts[run]);
}

static void squares(const fsdpc_device *device, const fsdpc_term *terms, const int64_t *counts,
                    double *totals, int count) {
    for (int i = 0; i < count; i++)
        totals[i] = 0;
    squares_job job = {counts, totals};
    spread(device, (fsdpc_table){.runs = terms, &job, count, squares_size, square_some});
}

// ---- The variants

#define DEVICE(variant_name)                                                                       \
    {.name = variant_name,                                                                         \
     .type = DLPACK_CPU,                                                                           \
     .max_terms = FSDPC_CPU_MAX_TERMS,                                                             \
     .allocate = allocate,                                                                         \
     .pack = pack,                                                                                 \
     .sum = sum,                                                                                   \
     .adamw = adamw,                                                                               \
     .squares = squares}

static const variant variants[] = {
#ifdef __x86_64__
    {.device = DEVICE("avx2"),
     fsdpc_avx2_is_usable,
     fsdpc_avx2_move,
     fsdpc_avx2_convert,
     fsdpc_avx2_sum,
     fsdpc_avx2_adamw,
     fsdpc_avx2_squares},
#endif
    {.device = DEVICE("reference"),
     NULL,
     fsdpc_reference_move,
     fsdpc_reference_convert,
     fsdpc_reference_sum,
     fsdpc_reference_adamw,
     fsdpc_reference_squares},
};

const fsdpc_device *fsdpc_cpu_variant(int index) {
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++)
        if ((!variants[i].is_usable || variants[i].is_usable()) && index-- == 0)
            return &variants[i].device;
    return NULL;
}

fsdpc_status fsdpc_cpu_device(const char *name, const fsdpc_device **device, fsdpc_error *error) {
    char usable[64] = "";
    for (int i = 0; (*device = fsdpc_cpu_variant(i)); i++) {
        if (!name || !*name || strcmp(name, (*device)->name) == 0)
            return FSDPC_OK;
        size_t used = strlen(usable);
        snprintf(usable + used, sizeof usable - used, i ? ", %s" : "%s", (*device)->name);
    }
    return fsdpc_fail(error, FSDPC_BAD_ARGUMENT,
                      "this processor has no '%s' kernels; choose one of: %s", name, usable);
}

static void close_copy(const fsdpc_device *device) { free((void *)device); }

fsdpc_status fsdpc_cpu_open(const char *name, fsdpc_workers workers, const fsdpc_device **device,
                            fsdpc_error *error) {
    const fsdpc_device *alone;
    FSDPC_TRY(fsdpc_cpu_device(name, &alone, error));
    variant *copy = malloc(sizeof *copy);
    if (!copy)
        return fsdpc_no_memory(error);
    *copy = *(const variant *)alone;
    copy->workers = workers;
    copy->device.close = close_copy;
    *device = &copy->device;
    return FSDPC_OK;
}
