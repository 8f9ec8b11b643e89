// _C.Bucket, for the two files that make it up.
#pragma once

#include "python/binding.h"

#include "core/bucket.h"

enum { COMMS = 3 }; // of the shards, the replicas and the neighbours

typedef struct py_bucket {
    PyObject ob_base;
    fsdpc_bucket bucket;
    fsdpc_py_comm *comms[COMMS];
    PyObject *gathered;  // that an open gather may be writing to
    PyObject *gradients; // of an open reduction that has yet to read them
    PyObject *family;    // the bytes that its subject's family points to, or NULL
    bool keeps_heap;     // a backward on the CPU has reached it
    struct py_bucket *next_orphan;
} py_bucket;

// Whether a tuple of tensors are the shards in the bucket's flat buffer. It never raises.
bool fsdpc_py_holds(const py_bucket *, PyObject *tensors);

// `stage` is its bucket, or that one's replicas.
bool fsdpc_py_vote(py_bucket *, fsdpc_bucket *stage, fsdpc_turn *);

// For the moments at which a step holds most: all its activations, or a bucket's whole gradients.
void fsdpc_py_keep_heap(py_bucket *);

extern PyGetSetDef fsdpc_py_bucket_properties[];
