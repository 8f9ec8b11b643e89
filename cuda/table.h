// What a launch hands to the kernels: a table of runs, by value. It is C and CUDA C++ at once, and
// includes nothing, because NVRTC has no headers.
#pragma once

// There is a kernel for each usual choice of types, such as fsdpc_pack_F32_BF16. One for ANY
// takes the types from its table, and computes in fp64. Each has a grid of one block per tile.

// X(from, to). They take one fsdpc_cuda_table.
#define FSDPC_PACK_KERNELS(X) X(BYTE, BYTE) X(F32, BF16) X(F32, F16) X(BF16, F32) X(ANY, ANY)

// X(from, reduce, to). They take one fsdpc_cuda_table.
#define FSDPC_SUM_KERNELS(X)                                                                       \
    X(F32, F32, F32)                                                                               \
    X(BF16, F32, F32)                                                                              \
    X(BF16, BF16, BF16)                                                                            \
    X(BF16, BF16, F32)                                                                             \
    X(F32, BF16, BF16)                                                                             \
    X(F32, F32, BF16)                                                                              \
    X(F16, F32, F32)                                                                               \
    X(F16, F16, F16)                                                                               \
    X(F16, F16, F32)                                                                               \
    X(F32, F32, F16)                                                                               \
    X(ANY, ANY, ANY)

// X(param, grad, moments), for every choice that core/device.h allows. They take one
// fsdpc_cuda_adamw, as does fsdpc_advance, which comes first and adds one to the steps, with one
// block.
#define FSDPC_ADAMW_KERNELS(X)                                                                     \
    X(F64, F64, F64)                                                                               \
    X(F32, F32, F32)                                                                               \
    X(BF16, BF16, BF16)                                                                            \
    X(BF16, F32, BF16)                                                                             \
    X(BF16, F32, F32)                                                                              \
    X(F16, F16, BF16)                                                                              \
    X(F16, F32, BF16)                                                                              \
    X(F16, F32, F32)

enum {
    FSDPC_CUDA_THREADS = 256,        // in a block
    FSDPC_CUDA_TILE = 4096,          // the numbers that a block converts or sums
    FSDPC_CUDA_BYTE_TILE = 4 * 4096, // the bytes that it copies
    FSDPC_CUDA_RUNS = 73,            // as many as fit in 4096 bytes of kernel parameters
    FSDPC_CUDA_ADAMW_TILE = 8192, // larger, since each thread first works out the bias corrections
    FSDPC_CUDA_ADAMW_RUNS = 50,
};

// The real types have their values in fsdpc_dtype.
enum {
    FSDPC_CUDA_BYTE,
    FSDPC_CUDA_F64,
    FSDPC_CUDA_F32,
    FSDPC_CUDA_BF16,
    FSDPC_CUDA_F16,
    FSDPC_CUDA_ANY, // only in a kernel's name
};

enum {
    FSDPC_CUDA_WIDE = 1,       // the sum must run in fp64
    FSDPC_CUDA_ACCUMULATE = 2, // add to what `to` holds
    FSDPC_CUDA_DIVIDE = 4,     // divide by `scale`; without this, multiply by it
};

// Rows of `count` numbers, or bytes. Each row is cut into tiles, of which the last may be short.
typedef struct fsdpc_cuda_run {
    char *to;
    const char *from; // in a sum, NULL without a term, and `to` itself for one in place
    long long count;  // above 0
    long long to_pitch, from_pitch;
    double scale; // only in a sum, as is `reduce`
    unsigned end; // how many tiles this run and those before it have
    unsigned char to_type, from_type, reduce, flags;
} fsdpc_cuda_run;

typedef struct fsdpc_cuda_table {
    int count;
    fsdpc_cuda_run runs[FSDPC_CUDA_RUNS];
} fsdpc_cuda_table;

// These three mirror fsdpc_number, fsdpc_adamw_run and fsdpc_adamw in core/device.h.

typedef struct fsdpc_cuda_number {
    double value;
    const double *at;
} fsdpc_cuda_number;

typedef struct fsdpc_cuda_adamw_run {
    char *param;
    const char *grad;
    char *mean, *square, *peak;
    float *step;
    long long count; // may be 0
    long long width; // this and the next three are its fsdpc_place
    unsigned parameter, first, gap;
    unsigned end; // how many tiles this run and those before it have
} fsdpc_cuda_adamw_run;

typedef struct fsdpc_cuda_adamw {
    fsdpc_cuda_number lr, beta1, beta2, skip;
    double eps, weight_decay;
    int maximize, count;
    fsdpc_cuda_adamw_run runs[FSDPC_CUDA_ADAMW_RUNS];
} fsdpc_cuda_adamw;
