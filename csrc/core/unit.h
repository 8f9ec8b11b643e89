// A unit: the parameters of one fully_shard call on one mesh, from sharding through gather to
// reduction.
//
// The host reports what happens (a forward ended, a backward ended) and the unit decides what
// follows. The gathered copy lies in the host's memory, because autograd keeps views of it while it
// is freed; so where a function returns "release", the host calls fsdpc_unit_release and frees it.
#pragma once

#include "core/gradients.h"
#include "core/group.h"

typedef enum fsdpc_reshard {
    FSDPC_RESHARD_UNLESS_ROOT,
    FSDPC_RESHARD_ALWAYS,
    FSDPC_RESHARD_NEVER,
    FSDPC_RESHARD_TO_NEIGHBOURS,
} fsdpc_reshard;

// The host may change these between its calls.
typedef struct fsdpc_settings {
    fsdpc_reshard reshard_after_forward;
    bool reshard_after_backward;
    bool sync;       // reduce gradients, rather than keep them for a later backward
    bool all_reduce; // the same for the second stage, over the replicas
    bool root;
    bool unfinished; // leave results in the reduce dtype, because the host does more to them
    bool transient;  // the shards live elsewhere: the host adopts a copy for each gather
} fsdpc_settings;

typedef struct fsdpc_unit fsdpc_unit;
struct fsdpc_unit {
    fsdpc_group *group;         // borrowed
    fsdpc_transport *transport; // owned; if NULL, the unit uses its group's
    fsdpc_policy policy;
    fsdpc_settings settings;
    double divisor, predivided; // the second has been applied by an earlier stage
    fsdpc_subject subject;
    fsdpc_plan *plan;
    fsdpc_buffer *shards;
    fsdpc_gradients *gradients;
    fsdpc_counters counters;

    // Two owned helpers on other groups; either may be NULL. The replicas' parameters are this
    // rank's shards, replicated. The neighbours' one parameter is the gathered copy, as bytes.
    fsdpc_unit *replicas, *neighbours;
    bool helpers_planned;  // they catch up with a new plan when they are next used
    fsdpc_buffer *carried; // the first stage's results, until the replicas have read them
    fsdpc_buffer
        *inherited; // in the replicas, while they start: `carried`, if they may overwrite it

    // The two jobs that may be open. Each has a plan while it is.
    fsdpc_gather gather;
    fsdpc_reduction reduction;
    char gather_label[160], reduction_label[160];

    bool gathered;
    bool kept;    // the user asked to keep the gathered copy, so the next forward may trust it
    bool awaited; // it stays gathered for a backward that will announce itself
    int pins;     // graphs that may read the gathered copy without warning
    bool due;     // a backward may yet bring gradients
};

// ---- Setting up. None of these communicates, but a new plan or new shards release the unit.

// A unit needs a name and a plan before anything else. fsdpc_unit_clear frees what it holds.
void fsdpc_unit_init(fsdpc_unit *, fsdpc_group *, fsdpc_policy);
void fsdpc_unit_clear(fsdpc_unit *);

// Comes before the name, if at all. Either group may be NULL. Gradients are also summed over
// `replicas`. With FSDPC_RESHARD_TO_NEIGHBOURS, `neighbours` share the gathered copy until
// backward.
fsdpc_status fsdpc_unit_extend(fsdpc_unit *, fsdpc_group *replicas, fsdpc_group *neighbours,
                               fsdpc_error *);

fsdpc_status fsdpc_unit_set_name(fsdpc_unit *, const char *name, uint32_t model, fsdpc_error *);
fsdpc_status fsdpc_unit_set_divisor(fsdpc_unit *, double divisor, fsdpc_error *);

// Takes over a transport for this unit alone, also if it fails. NULL goes back to the group's.
fsdpc_status fsdpc_unit_set_transport(fsdpc_unit *, fsdpc_transport *, fsdpc_error *);

static inline fsdpc_transport *fsdpc_unit_transport(const fsdpc_unit *unit) {
    return unit->transport ? unit->transport : unit->group->transport;
}

// Replaces the plan. On failure the old one stays.
fsdpc_status fsdpc_unit_plan(fsdpc_unit *, const fsdpc_spec *, int count, fsdpc_error *);

// Brings the helpers' plans up to date. The functions that need them call it.
fsdpc_status fsdpc_unit_plan_helpers(fsdpc_unit *, fsdpc_error *);

// Copies this rank's shards into a fresh flat buffer. The old one stays with whoever holds it.
fsdpc_status fsdpc_unit_adopt(fsdpc_unit *, const void *const *shards, fsdpc_error *);

// Whether the optimizer's shards are the ones in the flat buffer. If not, adopt them.
bool fsdpc_unit_holds(const fsdpc_unit *, const void *const *shards);

// ---- Forward

bool fsdpc_unit_needs_gather(const fsdpc_unit *, fsdpc_operation purpose);
bool fsdpc_unit_is_gathering(const fsdpc_unit *);

// The unit that would do this gather: the neighbours if they hold a copy, or else the unit itself.
fsdpc_unit *fsdpc_unit_gatherer(fsdpc_unit *, fsdpc_operation purpose);

// Collective. Reads the flat buffer, unless a gather is open already. `gathered` has room for
// plan->gathered_bytes; it may be NULL here unless the transport gathers in place. If the transport
// overlaps nothing, the finish must be the group's next call.
fsdpc_status fsdpc_unit_start_gather(fsdpc_unit *, fsdpc_operation purpose, void *gathered,
                                     fsdpc_error *);
fsdpc_status fsdpc_unit_finish_gather(fsdpc_unit *, void *gathered, fsdpc_error *);

// Starts a gather ahead of time, if its transport can overlap it. `asker` names the unit that the
// rank is at, which the ranks compare too, or is NULL.
fsdpc_status fsdpc_unit_prefetch(fsdpc_unit *, fsdpc_operation purpose, void *gathered,
                                 const char *asker, fsdpc_error *);

// The user asked for the gathered copy.
void fsdpc_unit_keep(fsdpc_unit *);

// The shards were written, so the copy must be gathered again. Whoever held it still does. No
// gather may be open.
void fsdpc_unit_outdate(fsdpc_unit *);

// What a forward has left behind. The middle two may be combined.
typedef enum fsdpc_forward {
    FSDPC_NO_GRAPH = 0,     // no backward will come of it
    FSDPC_MARKED_GRAPH = 1, // its backward will announce itself
    FSDPC_HIDDEN_GRAPH = 2, // its backward may come unannounced
    FSDPC_RECOMPUTED = 4,   // a backward is about to use it
} fsdpc_forward;

// Returns whether to release.
bool fsdpc_unit_end_forward(fsdpc_unit *, fsdpc_forward);

// Releases after a forward, but first gives the neighbours their share if the setting asks for it.
fsdpc_status fsdpc_unit_release_until_backward(fsdpc_unit *, const void *gathered, fsdpc_error *);

// ---- Backward

// A backward has reached the unit's outputs.
void fsdpc_unit_begin_backward(fsdpc_unit *);

// A backward has reached the unit in some other way.
void fsdpc_unit_expect_gradients(fsdpc_unit *);

// Whether either stage has a sum of gradients that no reduction has taken yet.
bool fsdpc_unit_holds_unsynced(const fsdpc_unit *);

// Forgets one parameter's part in those sums. No reduction may be open.
void fsdpc_unit_drop_unsynced(fsdpc_unit *, int index);

// Whether a reduction must start before the backward ends, with gradients or without.
bool fsdpc_unit_owes_reduction(const fsdpc_unit *);

// Takes each parameter's gradient, whose dtype is none if it has none. Without settings.sync they
// only join the unsynced sums. Otherwise this is collective, and opens a reduction if there is
// anything to train; the gradients may then be freed, unless the transport overlaps nothing.
fsdpc_status fsdpc_unit_start_reduction(fsdpc_unit *, const fsdpc_term *gradients, fsdpc_error *);

// With replicas, finishes the first stage and hands its results to the second. That opens their
// reduction, or without settings.all_reduce adds to their unsynced sums.
fsdpc_status fsdpc_unit_pass_to_replicas(fsdpc_unit *, fsdpc_error *);

// The unit whose reduction gives the results: the replicas, or else the unit itself.
static inline fsdpc_unit *fsdpc_unit_last_stage(fsdpc_unit *unit) {
    return unit->replicas ? unit->replicas : unit;
}

// Finishes the last stage. Adds each result to `earlier[i]` or, where that has no dtype, places it
// in `*fresh`, which the caller releases. Afterwards that stage's gradients->entries say which were
// reduced, and to where.
fsdpc_status fsdpc_unit_finish_reduction(fsdpc_unit *, const fsdpc_term *earlier,
                                         fsdpc_buffer **fresh, fsdpc_error *);

// The unit's part of a backward has ended or, with `spent`, all of a backward that frees its graph.
// Returns whether to release.
bool fsdpc_unit_end_backward(fsdpc_unit *, bool create_graph, bool spent);

// ---- Letting go

// Gives up the gathered copy, and an open gather. Only then may the host free its memory.
fsdpc_status fsdpc_unit_release(fsdpc_unit *, fsdpc_error *);

// Forgets a backward that failed, with its open reduction and, if asked, the unsynced gradients.
fsdpc_status fsdpc_unit_reset(fsdpc_unit *, bool also_unsynced, fsdpc_error *);
