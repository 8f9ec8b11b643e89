// A block: a bucket with known weights and gradients, driven as the host drives it. Every call that
// succeeds checks its result.
//
// By default the values are small integers, so every dtype holds every result in any order of sums.
#pragma once

#include "harness.h"

enum { MOST_PARAMS = 32 };

typedef struct block {
    // The test sets these. Those from `policy` on have a default.
    test_rank *rank;
    const char *name;
    const fsdpc_spec *specs;
    int count;
    fsdpc_policy policy;
    double divisor;
    double (*gradient_at)(int rank, int pass, int64_t index);
    bool (*uses)(int rank, int pass, int parameter);
    fsdpc_comm *comm, *replicas, *neighbours; // one of the first two must span all ranks
    int version;                              // of the weights

    fsdpc_bucket bucket;
    char *gathered;
    void *arrived[MOST_PARAMS];       // whole gradients that an open reduction may read
    fsdpc_term grads[MOST_PARAMS];    // sharded results
    fsdpc_buffer *homes[MOST_PARAMS]; // of those
    int passes;                       // backwards since block_zero_grad
} block;

// A trainable parameter of every awkward kind, then frozen ones of other dtypes.
extern const fsdpc_spec awkward_specs[];
extern const int awkward_count;

// Plans the bucket and adopts its shards. Call block_drop also after a failure.
fsdpc_status block_shard(block *, fsdpc_error *);
void block_drop(block *);
void block_check_shards(const block *);

// Gives the shards the weights of the present version, in place.
void block_write_shards(block *);

fsdpc_status block_start_gather(block *, fsdpc_error *);
fsdpc_status block_finish_gather(block *, fsdpc_error *);
fsdpc_status block_gather(block *, fsdpc_error *);
void block_check_copy(const block *);
fsdpc_status block_release(block *, fsdpc_error *);

// Each rank hands in its gradients in other dtypes on each pass. The finish leaves the check to
// block_check_grads, for tests whose sums are not exact.
fsdpc_status block_start_backward(block *, bool sync, fsdpc_error *);
fsdpc_status block_finish_backward(block *, fsdpc_error *);
void block_check_grads(const block *);
fsdpc_status block_backward(block *, fsdpc_error *);

// As block_check_grads, where rank r has had `passes[r]` backwards.
void block_check_uneven_grads(const block *, const int *passes);

// Drops the gradients, also unsynced ones and those of an open reduction.
fsdpc_status block_zero_grad(block *, fsdpc_error *);

// Gather, release, backward and zero_grad.
fsdpc_status block_step(block *, fsdpc_error *);

// Of this rank's shard of a parameter.
int64_t block_shard_bytes(const block *, int parameter);

// Values of any dtype, of exactly their size so that overruns are caught. A complex number takes
// two, and a dtype that is only moved takes one for each byte.
void *encode(const double *values, int64_t count, fsdpc_dtype);
void check_values(const void *data, fsdpc_dtype, const double *expected, int64_t count);
