// A comm: the ranks that shard together. Before any payload moves, they compare a header here, so
// a transport only ever sees jobs that every rank agrees on.
//
// Ranks that share memory compare every header. Across hosts that would cost milliseconds each
// time, so a rank asks only when it departs from what the agreed history predicts. If the others
// keep to the prediction, its question times out, and it has launched nothing.
#pragma once

#include "core/history.h"
#include "core/transport.h"

typedef struct fsdpc_comm {
    const fsdpc_device *device;
    fsdpc_host host;
    // Both are owned, and may be the same. They are set before the first collective.
    fsdpc_transport *transport;
    fsdpc_transport *nearby; // one that has `exchange`, or NULL across hosts
    uint64_t sequence;       // collectives launched so far
    fsdpc_history history;
    double waited;    // seconds, in the host's exchanges
    bool out_of_step; // some rank has launched what another never will
} fsdpc_comm;

typedef enum fsdpc_operation {
    FSDPC_GATHER_FOR_FORWARD,
    FSDPC_GATHER_FOR_BACKWARD,
    FSDPC_GATHER_FOR_USER,
    FSDPC_REDUCE,
    FSDPC_ALL_REDUCE,
} fsdpc_operation;

const char *fsdpc_operation_name(fsdpc_operation);

// The models of this rank that have the same parameters and units.
typedef struct fsdpc_family {
    const char *description; // see description.h
    uint32_t signature;      // its hash
    const uint32_t *size;    // how many there have been; it grows
} fsdpc_family;

// What a collective is about.
typedef struct fsdpc_subject {
    const char *name;
    uint32_t model;          // tells apart models whose units have the same names
    const char *description; // see description.h
    uint64_t signature;      // its hash
    const char *asker;       // in a prefetch, the unit that the rank is at; otherwise NULL
    uint32_t units;          // how many its model has, which may explain a mismatch
    // Optional. `model` then counts within it, and binds only ranks whose families are of one size.
    fsdpc_family family;
} fsdpc_subject;

// Succeeds if every rank is about to do the same thing. Otherwise all ranks get FSDPC_MISMATCH with
// what differs, and the comm stays usable.
fsdpc_status fsdpc_comm_agree(fsdpc_comm *, const fsdpc_subject *, fsdpc_operation, fsdpc_error *);

// Takes the outcome of launching what was just agreed, and returns it. A rank that lacked the
// memory, or refused or declined the request, has launched nothing: if all ranks did, they go on,
// and otherwise their next headers differ in sequence. After any other failure the comm is out of
// step.
fsdpc_status fsdpc_comm_settle(fsdpc_comm *, fsdpc_status launch);

// Fills `all` with each rank's gradient dtypes, `count` bytes each. Without `needed`, a rank may
// skip the wait for the answer, and then takes the others' to be like its own.
fsdpc_status fsdpc_comm_share_dtypes(fsdpc_comm *, const uint8_t *mine, uint8_t *all, int count,
                                     bool needed, fsdpc_error *);

// Sums `count` values over the ranks, in place.
fsdpc_status fsdpc_comm_all_reduce(fsdpc_comm *, void *data, fsdpc_dtype, int64_t count,
                                   fsdpc_error *);

void fsdpc_comm_close(fsdpc_comm *);
