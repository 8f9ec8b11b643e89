// core/step.h for Python: step.c takes the events, and member.c and storage.c do what they ask for.
#pragma once

#include "python/bucket.h"
#include "python/torch.h"

#include "core/step.h"

#define FSDPC_PY_FLAG(name, type, field) {#name, T_BOOL, offsetof(type, field), 0, NULL}

// The objects of a _C.Member, which _C.pyi describes. None stands for one that is not set.
enum { CORE, REDUCER, SHARDS, FRONT, MEMORY, LEAVES, SPARES, DUE_HOOKS, UNIT_NAME, MEMBER_OBJECTS };

typedef struct py_member {
    PyObject ob_base;
    fsdpc_member member;
    PyObject *objects[MEMBER_OBJECTS];
    bool is_plain, is_rebuilt, keeps_storage;
    bool is_hookless; // as its last delivery has shown
} py_member;

extern const fsdpc_step_host fsdpc_py_host;

// ---- step.c

// Gives the status of the step, or FSDPC_HOST with an exception. It may replace `result`'s None.
typedef fsdpc_status fsdpc_py_handler(PyObject *self, PyObject *const *args, fsdpc_event *event,
                                      PyObject **result);

// Runs a handler outside torch.func's transforms, which would wrap every tensor that the host
// makes.
PyObject *fsdpc_py_report(const char *name, fsdpc_py_handler *, Py_ssize_t wanted, PyObject *self,
                          PyObject *const *args, Py_ssize_t count);

// Defines the method `name`, which takes `wanted` arguments. The handler's body must follow.
#define FSDPC_PY_EVENT(name, wanted)                                                               \
    static fsdpc_py_handler on_##name;                                                             \
    static PyObject *name(PyObject *self, PyObject *const *args, Py_ssize_t count) {               \
        return fsdpc_py_report(#name, on_##name, wanted, self, args, count);                       \
    }                                                                                              \
    static fsdpc_status on_##name(PyObject *self, PyObject *const *args, fsdpc_event *event,       \
                                  PyObject **result)

static inline fsdpc_status fsdpc_py_status(bool ok) { return ok ? FSDPC_OK : FSDPC_HOST; }

// The host's functions for units and models.
fsdpc_status fsdpc_py_prepare(fsdpc_unit *, fsdpc_operation purpose);
fsdpc_status fsdpc_py_conclude(fsdpc_model *);
fsdpc_status fsdpc_py_join(fsdpc_model *);
fsdpc_status fsdpc_py_search(fsdpc_model *, fsdpc_search *);
fsdpc_status fsdpc_py_volunteer(fsdpc_model *asker, fsdpc_unit *, const fsdpc_request *);

// ---- storage.c: the methods of _C.Memory

PyObject *fsdpc_py_allocate(PyObject *memory, PyObject *spares);
PyObject *fsdpc_py_free(PyObject *memory, PyObject *spares, PyObject *unit);
