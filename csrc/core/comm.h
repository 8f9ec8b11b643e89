// A comm: the ranks that shard together. vote.h decides which collective they run next, so a
// transport only ever sees jobs that every rank agrees on.
#pragma once

#include <stdatomic.h>

#include "core/schedule.h"
#include "core/transport.h"

// Hashes of the subjects' steps, and of their writes, in the launches since the last vote.
typedef struct fsdpc_unchecked {
    uint64_t steps, fresh_steps, writes;
} fsdpc_unchecked;

typedef struct fsdpc_comm {
    const fsdpc_device *device;
    fsdpc_host host;
    // Both are owned, and may be the same. They are set before the first collective.
    fsdpc_transport *transport;
    fsdpc_transport *nearby; // one that has `exchange`, or NULL across hosts
    bool serves;             // the host says so if a step drives its buckets
    bool always_votes;       // even across hosts
    double waited;           // seconds, in the host's exchanges

    // The rest is vote.h's.
    uint64_t sequence; // collectives granted so far
    bool out_of_step;  // some rank has launched what another never will
    bool refused;      // the last vote has failed, or the launch that it granted
    struct fsdpc_ballot *ballots;
    fsdpc_schedule schedule; // across hosts
    atomic_bool has_lost;    // a bucket that it may name; any thread may say so
    bool any_has_lost;       // as a vote has shown, since the replicas were last told
    fsdpc_unchecked unchecked;
    bool is_lopsided; // in this step, only some ranks have written to a bucket
    uint32_t news;    // what this rank will tell the others in the next vote
    bool reducing;    // a reduction has been granted since the last backward ended
    // The votes which have shown that ranks want different things, and the steps still swayed.
    uint64_t upsets;
    int unease;
} fsdpc_comm;

// All-gathers `bytes` of host memory per rank.
fsdpc_status fsdpc_comm_exchange(fsdpc_comm *, const void *mine, void *all, int64_t bytes,
                                 fsdpc_error *);

// Who needs to hear of the others' gradients.
typedef enum fsdpc_need { FSDPC_NOT_THIS_RANK, FSDPC_THIS_RANK, FSDPC_EVERY_RANK } fsdpc_need;

// Fills `all` with each rank's gradient dtypes, `count` bytes each. A rank without the need may
// skip the wait for the answer, and then takes the others' to be like its own.
fsdpc_status fsdpc_comm_share_dtypes(fsdpc_comm *, const uint8_t *mine, uint8_t *all, int count,
                                     fsdpc_need, fsdpc_error *);

// Sums `count` values over the ranks, in place.
fsdpc_status fsdpc_comm_all_reduce(fsdpc_comm *, void *data, fsdpc_dtype, int64_t count,
                                   fsdpc_error *);

void fsdpc_comm_close(fsdpc_comm *);
