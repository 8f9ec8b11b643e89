// A request: the collective that a rank wants next, in words that the other ranks understand.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum fsdpc_operation {
    FSDPC_GATHER_FOR_FORWARD,
    FSDPC_GATHER_FOR_BACKWARD,
    FSDPC_GATHER_FOR_USER,
    FSDPC_REDUCE,
    FSDPC_ALL_REDUCE,
    FSDPC_FENCE, // moves nothing; it is granted when no rank wants anything that comes before it
} fsdpc_operation;

static inline bool fsdpc_is_gather(fsdpc_operation operation) {
    return operation <= FSDPC_GATHER_FOR_USER;
}

// How far a rank is on its way to the optimizer. The ranks that are behind go first, so none adds
// to its `.grad` for another before its own backward has begun.
typedef enum fsdpc_phase {
    FSDPC_IN_FORWARD,  // or in no pass
    FSDPC_IN_BACKWARD, // that keeps its gradients
    FSDPC_IN_PARTIAL,  // one that reduces them among the shards, but not over the replicas
    FSDPC_IN_SYNC,
    FSDPC_JOINED, // it has run out of batches
} fsdpc_phase;

// The models of this rank that have the same parameters and units.
typedef struct fsdpc_family {
    const char *description; // see description.h
    uint32_t signature;      // its hash
    const uint32_t *size;    // how many there have been; it grows
} fsdpc_family;

// What a collective is about.
typedef struct fsdpc_subject {
    const char *name;
    uint32_t model;            // tells apart models whose units have the same names
    const char *description;   // see description.h
    uint64_t signature;        // its hash
    uint64_t gather_signature; // the same, without the divide factor
    uint32_t units;            // how many its model has, which may explain a mismatch
    // Optional. `model` then counts within it, and binds only ranks whose families are of one size.
    fsdpc_family family;
    // The unit's number in its model, the bucket's in its unit, and the optimizer's steps on it.
    uint32_t place, part, steps;
    uint32_t undone; // how many of those came before its weights were last loaded
    // Since its last gather: whether its shards were written, and how often by calls that every
    // rank makes. An optimizer may make others on each rank, so those count only without a step.
    bool written;
    uint32_t writes, steps_at_gather;
    bool is_tiny; // some rank has no rows of it, and so may rightly leave out steps and writes

    uint64_t age;      // the collectives that it has been granted, which are the same on every rank
    bool granted[2];   // a reduction, and a gather, that it must now launch
    fsdpc_phase phase; // of the rank that the last reduction was granted to
} fsdpc_subject;

// It has no padding, since it travels as it is.
typedef struct fsdpc_request {
    uint64_t unit; // hash of its name
    uint64_t signature, age;
    uint32_t family, family_size, model; // with a size of 0, the model binds in any case
    uint32_t place, part;
    uint16_t operation, phase;
} fsdpc_request;

fsdpc_request fsdpc_request_for(const fsdpc_subject *, fsdpc_operation, fsdpc_phase);

// Whether both are about one bucket, of models that are the same or cannot be told apart.
bool fsdpc_same_bucket(const fsdpc_request *, const fsdpc_request *);

// Whether one collective, or one fence, would satisfy both. Their signatures may differ.
bool fsdpc_same_job(const fsdpc_request *, const fsdpc_request *);

// The order of a plain step. Following it, ranks that skip units soon want the same again.
bool fsdpc_precedes(const fsdpc_request *, const fsdpc_request *);

const char *fsdpc_operation_name(fsdpc_operation);

// The same, but it says what a fence ends.
const char *fsdpc_request_name(const fsdpc_request *);
