// A comm's record of its passes, by which ranks on several hosts launch without asking each other.
//
// A pass here is a run of launches in one phase, and is known by its first and by the pass before.
// Ranks need not keep equal records: in the vote on a first launch each offers the digest of what
// it expects next, and they follow their records only if all offers are equal.
#pragma once

#include "core/request.h"
#include "core/status.h"

typedef struct fsdpc_pass {
    uint64_t key, digest;
    fsdpc_request *launches;
    int count, capacity;
    int repeats, patience; // it is offered once it has come again so often in a row
} fsdpc_pass;

// All zeros is a schedule that knows nothing yet.
typedef struct fsdpc_schedule {
    fsdpc_pass *known;
    int count, capacity;
    fsdpc_pass now;
    uint64_t before; // the digest of the pass before that
    bool is_uneven;  // in this one, some rank has served another
    int followed;    // its index in `known`, while the cursor is above 0
    int cursor;
} fsdpc_schedule;

// What every rank launches next, whether it wants that or not; or NULL, if they vote.
const fsdpc_request *fsdpc_schedule_next(const fsdpc_schedule *);

// This rank takes part in that launch. `wanted` is its own request, or NULL if it only serves.
void fsdpc_schedule_advance(fsdpc_schedule *, const fsdpc_request *wanted);

// Comes before a vote on this request, and ends any following. An offer of 0 is none.
fsdpc_status fsdpc_schedule_offer(fsdpc_schedule *, const fsdpc_request *, uint64_t *offer,
                                  fsdpc_error *);

// Comes after it. `agreed` is the request if all ranks have made it, and otherwise NULL.
void fsdpc_schedule_note(fsdpc_schedule *, const fsdpc_request *agreed, bool same_offers);

// This rank offers nothing that it has recorded so far. It follows what it has promised to.
void fsdpc_schedule_distrust(fsdpc_schedule *);

void fsdpc_schedule_clear(fsdpc_schedule *);
