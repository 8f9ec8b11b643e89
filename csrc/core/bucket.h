// A bucket: a unit's parameters on one mesh, which one gather and one reduction serve.
//
// It moves data, and step.h decides when. The gathered copy lies in the host's memory, because
// autograd keeps views of it while it is freed.
#pragma once

#include "core/gradients.h"
#include "core/vote.h"

// The host may change these between its calls.
typedef struct fsdpc_settings {
    bool sync;       // reduce gradients, rather than keep them for a later backward
    bool all_reduce; // the same for the second stage, over the replicas
    bool root;       // its few launches in a step are when the host looks at the timeout
    bool unfinished; // leave results in the reduce dtype, because the host does more to them
    bool transient;  // the shards live elsewhere: the host adopts a copy for each gather
    bool listens;    // it matters whether a reduction is every rank's last of its backward
} fsdpc_settings;

// Why a gathered copy stays. The step sets these, and they lapse when the copy is released.
typedef struct fsdpc_holds {
    bool kept;    // the user asked for that, so the next forward may trust it
    bool awaited; // by a backward that will announce itself
    int pins;     // graphs that may read it without warning
} fsdpc_holds;

enum { FSDPC_LABEL = 160 };

typedef struct fsdpc_bucket fsdpc_bucket;
struct fsdpc_bucket {
    fsdpc_comm *comm;           // borrowed
    fsdpc_transport *transport; // owned; if NULL, the bucket uses its comm's
    fsdpc_policy policy;
    fsdpc_settings settings;
    double divisor, predivided; // the second has been applied by an earlier stage
    fsdpc_subject subject;
    fsdpc_plan *plan;
    fsdpc_buffer *shards;
    fsdpc_gradients *gradients;
    fsdpc_counters counters;

    // Two owned helpers on other comms; either may be NULL. The replicas' parameters are this
    // rank's shards, replicated. The neighbours' one parameter is the gathered copy, as bytes.
    fsdpc_bucket *replicas, *neighbours;
    bool helpers_planned;  // they catch up with a new plan when they are next used
    uint64_t shared_at;    // the comm's upsets, when the neighbours got their shares
    bool passes_on;        // the open first stage is to be followed by an all-reduce
    fsdpc_buffer *carried; // the first stage's results, until the replicas have read them
    fsdpc_buffer
        *inherited; // in the replicas, while they start: `carried`, if they may overwrite it

    // The two jobs that may be open. Each has a plan while it is.
    fsdpc_gather gather;
    fsdpc_reduction reduction;
    char gather_label[FSDPC_LABEL], reduction_label[FSDPC_LABEL];

    bool gathered;
    fsdpc_holds holds;
};

// ---- Setting up. None of these communicates, but a new plan or new shards release the bucket.

// A bucket needs a name and a plan before anything else. fsdpc_bucket_clear frees what it holds.
void fsdpc_bucket_init(fsdpc_bucket *, fsdpc_comm *, fsdpc_policy);
void fsdpc_bucket_clear(fsdpc_bucket *);

// Comes before the name, if at all. Either comm may be NULL. Gradients are also summed over
// `replicas`, and `neighbours` can share the gathered copy until backward.
fsdpc_status fsdpc_bucket_extend(fsdpc_bucket *, fsdpc_comm *replicas, fsdpc_comm *neighbours,
                                 fsdpc_error *);

fsdpc_status fsdpc_bucket_set_name(fsdpc_bucket *, const char *name, uint32_t model, fsdpc_error *);
fsdpc_status fsdpc_bucket_set_divisor(fsdpc_bucket *, double divisor, fsdpc_error *);

// Takes over a transport for this bucket alone, also if it fails. NULL goes back to the comm's.
fsdpc_status fsdpc_bucket_set_transport(fsdpc_bucket *, fsdpc_transport *, fsdpc_error *);

static inline fsdpc_transport *fsdpc_bucket_transport(const fsdpc_bucket *bucket) {
    return bucket->transport ? bucket->transport : bucket->comm->transport;
}

// Replaces the plan. On failure the old one stays.
fsdpc_status fsdpc_bucket_plan(fsdpc_bucket *, const fsdpc_spec *, int count, fsdpc_error *);

// Brings the helpers' plans up to date. The functions that need them call it.
fsdpc_status fsdpc_bucket_plan_helpers(fsdpc_bucket *, fsdpc_error *);

// Copies this rank's shards into a fresh flat buffer. The old one stays with whoever holds it.
fsdpc_status fsdpc_bucket_adopt(fsdpc_bucket *, const void *const *shards, fsdpc_error *);

// Whether the optimizer's shards are the ones in the flat buffer. If not, adopt them.
bool fsdpc_bucket_holds(const fsdpc_bucket *, const void *const *shards);

// ---- Taking turns. A gather or a reduction that has not been granted holds a vote of its own.

// One call of fsdpc_vote for this bucket. Any `server` is the subject of another.
fsdpc_status fsdpc_bucket_vote(fsdpc_bucket *, fsdpc_turn *, fsdpc_error *);

// Takes this rank's part in a gather that others have asked for. Its own copy stays as it is.
fsdpc_status fsdpc_bucket_serve_gather(fsdpc_bucket *, fsdpc_operation purpose, fsdpc_error *);

// Readies the second stage for a vote.
fsdpc_status fsdpc_bucket_brief_replicas(fsdpc_bucket *, fsdpc_error *);

// Opens the second stage without results of the first, which may be open too.
fsdpc_status fsdpc_bucket_serve_replicas(fsdpc_bucket *, fsdpc_error *);

// ---- Gathering

bool fsdpc_bucket_is_gathering(const fsdpc_bucket *);

// Whether a gather can run beside compute.
bool fsdpc_bucket_overlaps(const fsdpc_bucket *);

// The bucket that would do this gather: the neighbours if they hold a copy, or else the bucket
// itself. They cannot serve, so they count only while all ranks have done the same work.
fsdpc_bucket *fsdpc_bucket_gatherer(fsdpc_bucket *, fsdpc_operation purpose);

// Whether that one needs the gathered copy's memory from the start.
bool fsdpc_bucket_gathers_in_place(fsdpc_bucket *, fsdpc_operation purpose);

// Collective. Reads the flat buffer, unless a gather is open already. `gathered` has room for
// plan->gathered_bytes; it may be NULL here unless the transport gathers in place. If the transport
// overlaps nothing, the finish must be the comm's next call.
fsdpc_status fsdpc_bucket_start_gather(fsdpc_bucket *, fsdpc_operation purpose, void *gathered,
                                       fsdpc_error *);
fsdpc_status fsdpc_bucket_finish_gather(fsdpc_bucket *, void *gathered, fsdpc_error *);

// Starts a gather, if its transport can overlap it. With `ahead`, other work comes before the
// finish.
fsdpc_status fsdpc_bucket_prefetch(fsdpc_bucket *, fsdpc_operation purpose, void *gathered,
                                   bool ahead, fsdpc_error *);

// The shards were written, so the copy must be gathered again. Whoever held it still does. No
// gather may be open.
void fsdpc_bucket_outdate(fsdpc_bucket *);

// Releases the copy, but first gives each neighbour its share, from which backward will gather.
fsdpc_status fsdpc_bucket_release_to_neighbours(fsdpc_bucket *, const void *gathered,
                                                fsdpc_error *);

// ---- Reducing

bool fsdpc_bucket_is_reducing(const fsdpc_bucket *);

// Whether the open stage runs by itself, so that it pays to finish it later.
bool fsdpc_bucket_is_in_flight(const fsdpc_bucket *);

// Whether either stage has a sum of gradients that no reduction has taken yet.
bool fsdpc_bucket_holds_unsynced(const fsdpc_bucket *);

// Forgets one parameter's part in those sums. No reduction may be open.
void fsdpc_bucket_drop_unsynced(fsdpc_bucket *, int index);

// Whether a reduction would now take such a sum further.
bool fsdpc_bucket_would_sync(const fsdpc_bucket *);

// Whether starting a reduction would now be collective.
bool fsdpc_bucket_would_launch(const fsdpc_bucket *);

// Takes each parameter's gradient, whose dtype is none if it has none. Without settings.sync or a
// grant they only join the unsynced sums. Otherwise this is collective, and opens a reduction if
// there is anything to train; the gradients may then be freed, unless the transport overlaps
// nothing.
fsdpc_status fsdpc_bucket_start_reduction(fsdpc_bucket *, const fsdpc_term *gradients,
                                          fsdpc_error *);

// With replicas, finishes the first stage and hands its results to the second. That opens their
// reduction, or without `passes_on` adds to their unsynced sums.
fsdpc_status fsdpc_bucket_pass_to_replicas(fsdpc_bucket *, fsdpc_error *);

// The bucket whose reduction gives the results: the replicas, or else the bucket itself.
static inline fsdpc_bucket *fsdpc_bucket_last_stage(fsdpc_bucket *bucket) {
    return bucket->replicas ? bucket->replicas : bucket;
}

// Finishes the last stage. Adds each result to `earlier[i]` or, where that has no dtype, places it
// in `*fresh`, which the caller releases. Afterwards that stage's gradients->entries say which were
// reduced, and to where.
fsdpc_status fsdpc_bucket_finish_reduction(fsdpc_bucket *, const fsdpc_term *earlier,
                                           fsdpc_buffer **fresh, fsdpc_error *);

// ---- Letting go

// Gives up the gathered copy, and an open gather. Only then may the host free its memory.
fsdpc_status fsdpc_bucket_release(fsdpc_bucket *, fsdpc_error *);

// Forgets a backward that failed, with its open reduction and, if asked, the unsynced gradients.
fsdpc_status fsdpc_bucket_reset(fsdpc_bucket *, bool also_unsynced, fsdpc_error *);
