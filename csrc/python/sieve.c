// _C.Sieve: a `__torch_function__` that runs Python only for the functions that matter. Optimizers
// read several attributes of every shard at every step, and none of those does.
#include "python/binding.h"

typedef struct sieve {
    PyObject ob_base;
} sieve;

static PyObject *harmless_name, *bypass_name, *handle_name;

// A subclass has the set `harmless`, `bypass` for its members and `handle` for the rest.
static PyObject *call(PyObject *self, PyObject *args, PyObject *keywords) {
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *harmless = function ? PyObject_GetAttr(self, harmless_name) : NULL;
    int passes = harmless ? PySequence_Contains(harmless, function) : -1;
    PyObject *next = passes < 0 ? NULL : PyObject_GetAttr(self, passes ? bypass_name : handle_name);
    PyObject *result = next ? PyObject_Call(next, args, keywords) : NULL;
    Py_XDECREF(next);
    Py_XDECREF(harmless);
    return result;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    bool named = handle_name || ((harmless_name = PyUnicode_InternFromString("harmless")) &&
                                 (bypass_name = PyUnicode_InternFromString("bypass")) &&
                                 (handle_name = PyUnicode_InternFromString("handle")));
    return named ? type->tp_alloc(type, 0) : NULL;
}

PyTypeObject fsdpc_py_sieve_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Sieve",
    .tp_basicsize = sizeof(sieve),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = create,
    .tp_call = call,
};
