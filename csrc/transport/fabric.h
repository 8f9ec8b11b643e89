// A fabric: a library's collectives on flat buffers. staged.h makes a transport of one.
#pragma once

#include "core/buffer.h"

typedef enum fsdpc_pattern {
    // Rank r's part of `data` reaches the same place on every rank. The dtype is uint8.
    FSDPC_PATTERN_ALL_GATHER,
    // On rank r, part r of `data` becomes the sum of all ranks' part r. The dtype is real.
    FSDPC_PATTERN_REDUCE_SCATTER,
    // `data` is one part, and becomes the sum of all ranks'. The dtype is real.
    FSDPC_PATTERN_ALL_REDUCE,
    // On rank r, part s of `received` becomes rank s's part r of `data`, for s other than r. The
    // dtype is uint8. Only a device whose sums take several terms asks for it.
    FSDPC_PATTERN_ALL_TO_ALL,
} fsdpc_pattern;

// `data` holds one part of `count` elements for each rank, in rank order, and is changed in place.
// But a fabric that queues on streams may be given `received` for a sum, which then goes there.
typedef struct fsdpc_collective {
    fsdpc_pattern pattern;
    fsdpc_dtype dtype;
    int64_t count; // above 0
    void *data, *received;
    fsdpc_buffer *owner; // of `data` and an all-to-all's `received`, if they lie in a core's buffer
} fsdpc_collective;

// This rank's term of a reduce-scatter or an all-reduce, and the place for the sum.
static inline char *fsdpc_own_term(const fsdpc_collective *c, int rank) {
    int part = c->pattern == FSDPC_PATTERN_ALL_REDUCE ? 0 : rank;
    return (char *)c->data + part * c->count * fsdpc_dtype_size(c->dtype);
}

static inline char *fsdpc_own_sum(const fsdpc_collective *c, int rank) {
    return c->received ? c->received : fsdpc_own_term(c, rank);
}

// It joins two or more ranks. They make the same launches in the same order, one thread at a time.
typedef struct fsdpc_fabric fsdpc_fabric;
struct fsdpc_fabric {
    const char *name;
    // Starts collectives, after the work queued so far on the stream of `on`. `label` names the
    // bucket and the operation, for a failure that shows only later. It is copied.
    fsdpc_status (*launch)(fsdpc_fabric *, const fsdpc_device *on, const fsdpc_collective *,
                           int count, const char *label, void **work, fsdpc_error *);
    // Makes the current stream wait for a launch, or the caller on a device without streams. Frees
    // `work`, also if it fails. Every launch is waited for once, though not always in order.
    // NULL if the fabric queues on streams: its collectives then run on that of `on`, as kernels
    // do.
    fsdpc_status (*wait)(fsdpc_fabric *, void *work, fsdpc_error *);
    // Frees the fabric. It does not wait for the other ranks.
    void (*close)(fsdpc_fabric *);
};
