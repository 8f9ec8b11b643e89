// A bucket's plan: which dtype each parameter has where, and where its elements lie.
#pragma once

#include "core/dtype.h"
#include "core/status.h"

#define FSDPC_MAX_DIMS 16
#define FSDPC_REPLICATED (-1)

// The part of MixedPrecisionPolicy that concerns parameters and gradients. Either may be unset.
typedef struct fsdpc_policy {
    fsdpc_dtype param, reduce;
} fsdpc_policy;

// A parameter as its owner declares it.
typedef struct fsdpc_spec {
    const char *name;
    int ndim;
    int64_t shape[FSDPC_MAX_DIMS];
    int dim; // the dimension that is sharded, or FSDPC_REPLICATED
    fsdpc_dtype master;
    fsdpc_dtype compute; // if set, takes the place of the policy's
    bool trainable;
    fsdpc_dtype grad; // if set, what its sharded gradient has in place of the master dtype
    int64_t reserved; // the least elements that it gets room for in a staging buffer
    bool tight;       // no padding may follow it in the gathered copy
} fsdpc_spec;

// A parameter is outer x rows x inner elements. As in torch.chunk, each rank holds `chunk` rows
// until none are left. A scalar has no rows to share out, so it is replicated: each holds all of
// it.
typedef struct fsdpc_param {
    fsdpc_spec spec;
    fsdpc_dtype compute, reduce, grad;
    int64_t outer, rows, inner, chunk;
    int64_t shard_offset, gathered_offset; // bytes into the two flat buffers
    bool direct; // it is worth an all-gather of its own, and has room there for whole chunks
} fsdpc_param;

typedef struct fsdpc_plan {
    fsdpc_policy policy;
    int rank, world;
    int64_t shard_bytes, gathered_bytes;
    bool replicated; // every spec asks for that, so a reduction is an all-reduce
    bool on_gpu;
    bool mostly_staged; // on a GPU: so little is direct that the gathered copy should come late
    int count;
    fsdpc_param params[];
} fsdpc_plan;

// Copies the specs, with their names. The plan never changes afterwards.
fsdpc_status fsdpc_plan_create(const fsdpc_spec *, int count, fsdpc_policy, int rank, int world,
                               bool on_gpu, fsdpc_plan **, fsdpc_error *);
void fsdpc_plan_destroy(fsdpc_plan *);

static inline bool fsdpc_param_is_replicated(const fsdpc_param *param) {
    return param->spec.ndim == 0 || param->spec.dim == FSDPC_REPLICATED;
}

static inline int64_t fsdpc_param_numel(const fsdpc_param *param) {
    return param->outer * param->rows * param->inner;
}

// What a rank contributes to a gather, if its chunk is whole and one run.
static inline int64_t fsdpc_chunk_bytes(const fsdpc_param *param) {
    return param->chunk * param->inner * fsdpc_dtype_size(param->compute);
}

int64_t fsdpc_shard_numel(const fsdpc_param *, int rank);
void fsdpc_shard_shape(const fsdpc_param *, int rank, int64_t shape[FSDPC_MAX_DIMS]);

// The room that a rank's shard takes in a flat buffer, padded to keep the next one aligned.
int64_t fsdpc_shard_room(const fsdpc_param *, int rank);

// Elements that are consecutive both in a rank's shard and in the whole parameter.
typedef struct fsdpc_extent {
    int64_t in_shard, in_full; // index of the first
    int64_t count;
} fsdpc_extent;

// Finds `count` elements from `start` in a rank's chunk of slice `outer`. The extent is shorter, or
// empty, where that rank holds less than a whole chunk.
fsdpc_extent fsdpc_locate(const fsdpc_param *, int rank, int64_t outer, int64_t start,
                          int64_t count);

// The address of an element. It is writable if `data` is.
static inline char *fsdpc_element(const void *data, fsdpc_dtype dtype, int64_t index) {
    return (char *)data + index * fsdpc_dtype_size(dtype);
}

static inline int64_t fsdpc_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t fsdpc_round_up(int64_t value, int64_t step) {
    return (value + step - 1) / step * step;
}

// Writes a shape as Python prints a tuple, and returns `text`.
#define FSDPC_SHAPE_TEXT (FSDPC_MAX_DIMS * 22 + 4)
const char *fsdpc_format_shape(const int64_t *shape, int ndim, char text[FSDPC_SHAPE_TEXT]);
