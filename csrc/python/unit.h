// _C.Unit, for the two files that make it up.
#pragma once

#include "python/binding.h"

#include "core/unit.h"

enum { GROUPS = 3 }; // of the shards, the replicas and the neighbours

typedef struct py_unit {
    PyObject ob_base;
    fsdpc_unit unit;
    fsdpc_py_group *groups[GROUPS];
    PyObject *gathered;  // that an open gather may be writing to
    PyObject *gradients; // of an open reduction that has yet to read them
    PyObject *family;    // the bytes that its subject's family points to, or NULL
    bool keeps_heap;     // a backward on the CPU has reached it
    struct py_unit *next_orphan;
} py_unit;

// Whether a tuple of tensors are the shards in the unit's flat buffer. It never raises.
bool fsdpc_py_holds(const py_unit *, PyObject *tensors);

extern PyGetSetDef fsdpc_py_unit_properties[];
