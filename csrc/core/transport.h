// A transport: how the ranks of one comm move a bucket. It is handed the bucket's plan, not a
// packed buffer, so that it can fuse casts and sums with the exchange.
#pragma once

#include "core/buffer.h"
#include "core/counters.h"
#include "core/plan.h"

// The ways by which the host can all-gather bytes. Messages keep their order within a lane.
typedef enum fsdpc_lane {
    FSDPC_SETUP_LANE, // the user's process group, by which the ranks find each other
    FSDPC_VOTE_LANE,
    FSDPC_DTYPE_LANE,    // every rank waits for the answer, as in a vote
    FSDPC_GRADIENT_LANE, // only some do
} fsdpc_lane;

// What the program that embeds the core lends to a transport.
typedef struct fsdpc_host {
    int rank, world;
    // How errors name each rank: its rank in the whole job.
    const int *job_ranks;
    void *context;
    // A slow all-gather of `bytes` per rank. With `all` NULL it takes part but does not wait.
    fsdpc_status (*exchange)(void *context, fsdpc_lane, const void *mine, void *all, int64_t bytes,
                             fsdpc_error *);
    // Called now and then during a long wait: gives its limit in seconds, or fails to interrupt it.
    fsdpc_status (*poll)(void *context, double *timeout, fsdpc_error *);
    // For a transport that launches without waiting, the host sets these ahead of its calls: that
    // limit, and the communicator that it lends, if any.
    double timeout;
    void *communicator;
} fsdpc_host;

// Casts every rank's shards to their compute dtypes, into `gathered` as the plan lays it out.
typedef struct fsdpc_gather {
    const fsdpc_plan *plan;
    const char *shards; // the flat buffer
    char *gathered;     // a transport without starts may be given NULL, and then only sends
    const char *label;  // the bucket and the operation
    void *flight;       // the transport's own, from start to finish
    bool ahead;         // the caller has other work before it needs the result
} fsdpc_gather;

// One parameter in a reduction.
typedef struct fsdpc_gradient {
    bool expected;     // a rank may have a gradient; unlike the rest, it is alike on all ranks
    const void *full;  // this rank's gradient of the whole parameter
    fsdpc_dtype dtype; // its dtype, or none if this rank has no gradient
    bool reduced;      // some rank has a gradient
    void *shard;       // where this rank's rows of the result go
    bool accumulate;   // `shard` holds a gradient already
} fsdpc_gradient;

// Applies fsdpc_sum over the ranks to each parameter that has a gradient on some rank.
typedef struct fsdpc_reduction {
    const fsdpc_plan *plan;
    fsdpc_gradient *gradients;
    const uint8_t *dtypes; // [rank][parameter]: each rank's fsdpc_gradient.dtype
    double divisor;
    const char *label;
    void *flight;
    bool unfinished;       // more will be done to the results, so they stay in the reduce dtype
    fsdpc_buffer *carried; // an earlier stage's results, which a start may overwrite; or NULL
    fsdpc_buffer *results; // set by a start that delivers early; it lasts until the finish
} fsdpc_reduction;

static inline fsdpc_dtype fsdpc_result_dtype(const fsdpc_reduction *job, int index) {
    const fsdpc_param *param = &job->plan->params[index];
    return job->unfinished ? param->reduce : param->grad;
}

// The power of two by which each of so many fp16 terms is divided, to keep their sum in range.
static inline double fsdpc_headroom(int terms) {
    double scale = 1;
    while (scale < terms)
        scale *= 2;
    return scale;
}

// Widening is exact and can happen inside the sum, so a gradient may travel as it arrived.
static inline fsdpc_dtype fsdpc_wire_dtype(const fsdpc_reduction *job, int rank, int index) {
    fsdpc_dtype arrived = job->dtypes[(int64_t)rank * job->plan->count + index];
    fsdpc_dtype reduce = job->plan->params[index].reduce;
    return !arrived || fsdpc_dtype_fits(arrived, reduce) ? arrived : reduce;
}

// The bytes per element that hold any rank's wire dtype, or 0 if no rank has a gradient.
static inline int64_t fsdpc_wire_width(const fsdpc_reduction *job, int index) {
    int64_t widest = 0;
    for (int r = 0; r < job->plan->world; r++)
        if (fsdpc_dtype_size(fsdpc_wire_dtype(job, r, index)) > widest)
            widest = fsdpc_dtype_size(fsdpc_wire_dtype(job, r, index));
    return widest;
}

// The sum that makes this rank's rows of a parameter's result from `terms`.
static inline fsdpc_sum fsdpc_result_sum(const fsdpc_reduction *job, int index,
                                         const fsdpc_term *terms, int term_count) {
    const fsdpc_param *param = &job->plan->params[index];
    return (fsdpc_sum){.to = job->gradients[index].shard,
                       .terms = terms,
                       .term_count = term_count,
                       .to_dtype = fsdpc_result_dtype(job, index),
                       .reduce = param->reduce,
                       .accumulate = job->gradients[index].accumulate,
                       .divisor = job->divisor,
                       .count = fsdpc_shard_numel(param, job->plan->rank),
                       .streaming = true};
}

// All ranks start the same jobs in the same order, one thread at a time. A start reads the job's
// inputs and a finish writes its outputs; other jobs may come between. A transport that overlaps
// nothing has no starts, and does the whole job in the finish.
typedef struct fsdpc_transport fsdpc_transport;
struct fsdpc_transport {
    const char *name;
    // Whether it reads other ranks' entries in fsdpc_reduction.dtypes.
    bool reads_dtypes;
    // Whether start_gather needs `gathered` already, unless the plan is mostly staged.
    bool gathers_in_place;
    // Whether start_reduction also places the results, and queues the writing of them. It never
    // touches a gradient that the user has: until the finish, autograd may add to that, or a
    // failure may leave the reduction discarded.
    bool delivers_early;
    // The seconds for which it has made its callers wait for other ranks.
    double waited;
    // All-gathers `bytes` of host memory per rank in microseconds. NULL if it cannot.
    fsdpc_status (*exchange)(fsdpc_transport *, const void *mine, void *all, int64_t bytes,
                             fsdpc_error *);
    fsdpc_status (*start_gather)(fsdpc_transport *, fsdpc_gather *, fsdpc_error *);
    fsdpc_status (*finish_gather)(fsdpc_transport *, const fsdpc_gather *, fsdpc_error *);
    fsdpc_status (*start_reduction)(fsdpc_transport *, fsdpc_reduction *, fsdpc_error *);
    fsdpc_status (*finish_reduction)(fsdpc_transport *, const fsdpc_reduction *, fsdpc_error *);
    // Takes the place of a finish whose result is not wanted. Either frees the flight in any case.
    fsdpc_status (*cancel)(fsdpc_transport *, void *flight, fsdpc_error *);
    // Sums a few values over the ranks, in place. Every rank gets the same bits.
    fsdpc_status (*all_reduce)(fsdpc_transport *, void *data, fsdpc_dtype, int64_t count,
                               fsdpc_error *);
    // Frees the transport. It does not wait for the other ranks.
    void (*close)(fsdpc_transport *);
};

static inline bool fsdpc_gathers_in_place(const fsdpc_transport *transport,
                                          const fsdpc_plan *plan) {
    return transport->gathers_in_place && !plan->mostly_staged;
}
