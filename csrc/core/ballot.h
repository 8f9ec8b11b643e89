// What a rank sends in a vote, and the errors for ballots that do not fit together. Every rank has
// seen the same ballots, so all take the same path through these functions.
#pragma once

#include "core/comm.h"

enum {
    FSDPC_RIGID = 1,        // it cannot serve
    FSDPC_CONFIRMS = 2,     // this is the second round
    FSDPC_LACKS = 4,        // in which it has no such bucket
    FSDPC_STRAYED = 8,      // it has served a scheduled launch
    FSDPC_DROPPED_OUT = 16, // see fsdpc_drop_out
    FSDPC_LOST = 32,        // it has freed a bucket, which the others may still have
    FSDPC_EVALUATES = 64,   // these two as in the turn
    FSDPC_DISCARDED = 128,
};

typedef struct fsdpc_ballot {
    fsdpc_request request;
    uint64_t sequence;
    fsdpc_unchecked unchecked; // both as in the comm
    uint64_t offer;            // see schedule.h
    uint64_t writes;           // above 0 if the subject was written
    uint32_t flags;
    uint32_t forwards; // as in the turn
    // The subject's steps, in all and since a load. One rank may load alone, so either may agree.
    uint32_t steps, fresh_steps;
} fsdpc_ballot;

static inline bool fsdpc_same_place(const fsdpc_ballot *a, const fsdpc_ballot *b) {
    return a->sequence == b->sequence && fsdpc_same_job(&a->request, &b->request);
}

// Collective. Says how rank `other` differs from the first. `subject` is that of this rank's
// ballot.
fsdpc_status fsdpc_explain(fsdpc_comm *, const fsdpc_subject *subject, const fsdpc_ballot *,
                           int other, fsdpc_error *);

// Fails if what the ranks have done so far rules out that they go on together.
fsdpc_status fsdpc_check_past(const fsdpc_comm *, const fsdpc_ballot *, fsdpc_error *);

// Collective. For ballots that are all for one launch: fails unless its bucket is alike everywhere.
fsdpc_status fsdpc_check_bucket(fsdpc_comm *, const fsdpc_subject *, const fsdpc_ballot *,
                                fsdpc_error *);

// A rank may write to its own rows alone. But if the ranks also do different work, it is more
// likely to have gone on to a write that the others will make later. This fails in that case.
fsdpc_status fsdpc_check_writes(fsdpc_comm *, const char *name, const fsdpc_ballot *, bool same_job,
                                bool is_upset, fsdpc_error *);

// For ballots that are all for one fence: fails if a rank has dropped a batch after its forward.
fsdpc_status fsdpc_check_batches(const fsdpc_comm *, const fsdpc_ballot *, fsdpc_error *);

// Fails if rank `winner` wants to reduce gradients while another has run out of batches.
fsdpc_status fsdpc_check_joined(const fsdpc_comm *, const fsdpc_ballot *, int winner,
                                fsdpc_error *);
