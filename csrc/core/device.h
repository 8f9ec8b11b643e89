// A device: memory and the kernels that run on it. The core touches tensor data only through this.
#pragma once

#include <math.h>

#include "core/dtype.h"
#include "core/status.h"

// Every allocation, and every parameter inside one, starts at a multiple of this.
#define FSDPC_ALIGNMENT 64

// In a gathered copy on a device with streams, each parameter starts at a multiple of this, since
// matrix products want whole cache lines.
#define FSDPC_GPU_ALIGNMENT 256

// A job that writes more than this should stream: the rest of the cache is other cores'.
#define FSDPC_CACHED_BYTES ((int64_t)8 << 20)

// An allocation. It may outlive its device, and be released on any thread.
typedef struct fsdpc_memory {
    void *data;
    void (*release)(void *owner);
    void *owner;
} fsdpc_memory;

// Repeats a run, so that one table entry can serve every rank. With `rows` 0 it is done once.
typedef struct fsdpc_repeat {
    int64_t rows;
    int64_t to_pitch, from_pitch; // bytes from one row to the next; the second may be 0
} fsdpc_repeat;

// to[i] = from[i], rounded as torch rounds. The dtypes are equal or cast to each other.
typedef struct fsdpc_copy {
    void *to;
    const void *from;
    fsdpc_dtype to_dtype, from_dtype;
    int64_t count;
    fsdpc_repeat repeat;
    bool streaming; // a hint: `to` will have left the cache before it is read
    // A second place for the same results, or NULL. Only for a run that is done once, and on a
    // device without streams. It may be in use by another core, so it has a hint of its own.
    void *twin;
    bool twin_streaming;
} fsdpc_copy;

typedef struct fsdpc_term {
    const void *data;
    fsdpc_dtype dtype;
} fsdpc_term;

// to[i] = (accumulate ? to[i] : 0) + to_dtype(reduce(sum of reduce(term[i]) / divisor))
// The sum runs in order, in fp32; in fp64 if `reduce` is, or if fp32 cannot hold the divisor.
typedef struct fsdpc_sum {
    void *to;
    const fsdpc_term *terms;
    int term_count; // without any, the sum is zero
    fsdpc_dtype to_dtype, reduce;
    bool accumulate;
    double divisor;
    int64_t count;
    fsdpc_repeat repeat;
    bool streaming;
} fsdpc_sum;

// The dtype that a sum runs in.
static inline fsdpc_dtype fsdpc_working_dtype(fsdpc_dtype reduce, double divisor) {
    return reduce == FSDPC_F64 || !isnormal((float)divisor) ? FSDPC_F64 : FSDPC_F32;
}

// A number that the host knows, or that a kernel reads from `at` in the device's memory.
typedef struct fsdpc_number {
    double value;
    const double *at; // NULL for `value`
} fsdpc_number;

// What the parameters of one AdamW step share.
typedef struct fsdpc_adamw {
    fsdpc_number lr, beta1, beta2;
    fsdpc_number skip; // unless it is 0, nothing changes
    double eps, weight_decay;
    bool maximize;
} fsdpc_adamw;

// Where a run lies in the model, which with its step decides how it is rounded. Its value i is
// value `first + i + i / width * gap` of the whole parameter, modulo 2^32.
typedef struct fsdpc_place {
    uint32_t parameter; // a number that is the same on every rank
    uint32_t first, gap;
    int64_t width; // above 0, unless `gap` is 0
} fsdpc_place;

// One parameter: arrays of `count` values that overlap nothing else in the table. The step runs in
// fp32, or in fp64 for fp64 values, and rounds once when it stores: to 16 bits, stochastically.
// cpu/adamw.c has the formula.
//
// The three dtypes are real, and equal unless the parameter has 16 bits. Then its moments are bf16,
// since fp16 cannot hold the squares of its own values, or fp32. Its gradient is fp32, or beside
// bf16 moments may have the parameter's dtype.
typedef struct fsdpc_adamw_run {
    void *param;
    const void *grad;
    void *mean, *square; // the moving averages of the gradient and of its square
    void *peak;          // the largest `square` so far, for AMSGrad; otherwise NULL
    float *step;         // the steps taken, which grows by one even if `count` is 0
    int64_t count;
    fsdpc_dtype dtype, grad_dtype, moment_dtype;
    fsdpc_place place;
} fsdpc_adamw_run;

// The streams on which a device communicates beside compute. The replicas have their own, so that
// their all-reduce, which usually crosses hosts, does not hold up the next gather.
typedef enum fsdpc_side { FSDPC_SHARDS_SIDE, FSDPC_REPLICAS_SIDE, FSDPC_SIDES } fsdpc_side;

// Kernels take a table of runs, so that one launch can serve a bucket. Within a run, `to` overlaps
// no input. Every NaN that a kernel computes is the positive quiet one, so results compare bitwise.
// A device with streams queues its work on the calling thread's current one, and does not wait. On
// such a device a sum may be in place: its term is then `to` itself, with the same dtype.
typedef struct fsdpc_device fsdpc_device;
struct fsdpc_device {
    // The instruction set of the kernels.
    const char *name;
    // Where the memory is, as a DLDevice.
    int32_t type, index;
    // The most terms that a sum may have. Where it is 1, the collectives add the ranks' terms.
    int max_terms;
    // Uninitialised memory.
    fsdpc_status (*allocate)(const fsdpc_device *, int64_t bytes, fsdpc_memory *, fsdpc_error *);
    // The same for sharded gradients, which the host hands to its user. NULL if they need no other.
    fsdpc_status (*allocate_results)(const fsdpc_device *, int64_t bytes, fsdpc_memory *,
                                     fsdpc_error *);
    // Converts each run into its place.
    fsdpc_status (*pack)(const fsdpc_device *, const fsdpc_copy *, int count, fsdpc_error *);
    // Sums, scales and accumulates each run in one pass.
    fsdpc_status (*sum)(const fsdpc_device *, const fsdpc_sum *, int count, fsdpc_error *);
    // Takes one AdamW step on each run, in one pass.
    fsdpc_status (*adamw)(const fsdpc_device *, const fsdpc_adamw *, const fsdpc_adamw_run *,
                          int count, fsdpc_error *);
    // Sets totals[i] to the sum of the squares of the counts[i] real values of terms[i], in fp64.
    // NULL on a device with streams, whose host would have to wait for it.
    void (*squares)(const fsdpc_device *, const fsdpc_term *terms, const int64_t *counts,
                    double *totals, int count);
    // The current stream. NULL on a device without streams, as are the next four.
    fsdpc_status (*stream)(const fsdpc_device *, void **stream, fsdpc_error *);
    // Makes `stream` wait for the work queued so far on the current one, if that is another.
    fsdpc_status (*follow)(const fsdpc_device *, void *stream, fsdpc_error *);
    // Makes a side stream wait likewise, and gives a device whose current stream is always that
    // one. It must not be asked for memory, and lasts as long as this one.
    fsdpc_status (*branch)(const fsdpc_device *, fsdpc_side, const fsdpc_device **, fsdpc_error *);
    // An event that follows the work queued so far on the current stream.
    fsdpc_status (*mark)(const fsdpc_device *, void **event, fsdpc_error *);
    // Makes the current stream wait for such an event, and frees that, also if it fails.
    fsdpc_status (*await)(const fsdpc_device *, void *event, fsdpc_error *);
    // Frees the device. NULL if it needs no freeing.
    void (*close)(const fsdpc_device *);
};
