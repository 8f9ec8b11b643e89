// How the ranks of a comm decide which collective comes next.
//
// Each names what it wants. If all want the same, that is it. Otherwise all pick the request that
// precedes the others; a rank that did not make it *serves* it, and asks again. A second round
// confirms that every server has that bucket, with the same settings.
//
// Across hosts a vote costs a round trip, so there the ranks vote on a pass's first launch, and
// then follow their schedules. A rank that wants something else serves the scheduled launches until
// its own comes up, or they run out. One that cannot serve asks instead: if the others keep to the
// schedule, its question times out, and it has launched nothing.
#pragma once

#include "core/comm.h"

typedef enum fsdpc_verdict {
    FSDPC_UNDECIDED,
    FSDPC_GRANTED, // launch the collective that was asked for, or pass the fence
    FSDPC_SOUGHT,  // find the errand's bucket, set `server`, and vote again
    FSDPC_SERVING, // launch the errand on that bucket, and vote again
} fsdpc_verdict;

// One rank's wait for one collective. It sets the first part, and votes until that is granted.
typedef struct fsdpc_turn {
    fsdpc_subject *subject;
    fsdpc_operation operation;
    fsdpc_phase phase;
    fsdpc_phase coming; // after a fence. Ranks that differ in this pass it, but have seen an upset.
    bool serves;        // without this, ranks that want different things all get FSDPC_MISMATCH
    bool ahead; // a prefetch in backward. It goes first, since its rank has work left before it.
    bool evaluates; // a gather for a forward without a graph
    // At a fence: the forwards with sync since the last, and whether no backward has reached one.
    uint32_t forwards;
    bool discarded;

    fsdpc_verdict verdict;
    fsdpc_request errand;
    fsdpc_subject *server; // or NULL, if this rank has no such bucket
} fsdpc_turn;

// If the ranks disagree about a bucket, all get FSDPC_MISMATCH with what differs, and the comm
// stays usable. Subjects need their descriptions, except at a fence.
fsdpc_status fsdpc_vote(fsdpc_comm *, fsdpc_turn *, fsdpc_error *);

// Comes right before a launch. Takes up the subject's grant, or else votes without serving.
fsdpc_status fsdpc_agree(fsdpc_comm *, fsdpc_subject *, fsdpc_operation, fsdpc_error *);

// Takes the outcome of launching what was just agreed, and returns it. A rank that lacked the
// memory, or refused or declined the request, has launched nothing: if all ranks did, they go on,
// and otherwise their next ballots differ in sequence. After any other failure the comm is out of
// step.
fsdpc_status fsdpc_settle(fsdpc_comm *, fsdpc_status launch);

// Gives up the subject's grant, if no launch has taken it up.
void fsdpc_forgo(fsdpc_comm *, fsdpc_subject *, fsdpc_operation);

// This rank's backward has failed. If it has had a part in reductions, the next vote fails, unless
// that has happened on every rank.
void fsdpc_drop_out(fsdpc_comm *);
