// _C.Memory: a torch storage that is freed and allocated again under its views. _C.Spares: freed
// memory that is kept for the next unit, since on the CPU fresh pages cost more than filling them.
#include "python/step.h"

#include <structmember.h>

typedef struct spare {
    PyObject *storage;
    long long nbytes;
} spare;

typedef struct spares {
    PyObject ob_base;
    PyObject *make_empty; // None if nothing is kept
    PyObject *empty;      // a list of storages: making one costs more than all else here
    spare full[2];        // the newest last
    int count;
} spares;

typedef struct memory {
    PyObject ob_base;
    PyObject *storage;
    long long nbytes;
    bool is_allocated;
} memory;

// The caller owns its storage.
static spare take(spares *self, int index) {
    spare taken = self->full[index];
    self->full[index] = self->full[--self->count];
    return taken;
}

static PyObject *clear(spares *self, PyObject *unused) {
    while (self->count)
        Py_DECREF(take(self, 0).storage);
    Py_RETURN_NONE;
}

static bool resize(PyObject *storage, long long nbytes) {
    PyObject *size = PyLong_FromLongLong(nbytes);
    bool ok = size && fsdpc_py_done(CALL(storage, resize_, size));
    Py_XDECREF(size);
    return ok;
}

static bool move(PyObject *from, PyObject *to) {
    return fsdpc_py_done(PyObject_CallFunctionObjArgs(fsdpc_py_torch.move_memory, from, to, NULL));
}

static bool fill(spares *self, PyObject *storage, long long nbytes) {
    int index = self->count - 1;
    while (index >= 0 && self->full[index].nbytes < nbytes)
        index--;
    if (index < 0) // they would only add to the peak
        return fsdpc_py_done(clear(self, NULL)) && resize(storage, nbytes);
    PyObject *taken = take(self, index).storage;
    bool ok = move(taken, storage) && PyList_Append(self->empty, taken) == 0;
    Py_DECREF(taken);
    return ok;
}

static bool drain(spares *self, PyObject *storage) {
    if (self->make_empty == Py_None)
        return resize(storage, 0);
    PyObject *size = CALL(storage, nbytes);
    spare kept = {NULL, size ? PyLong_AsLongLong(size) : 0};
    if (!fsdpc_py_done(size))
        return false;
    Py_ssize_t last = PyList_GET_SIZE(self->empty) - 1;
    kept.storage = last < 0 ? PyObject_CallNoArgs(self->make_empty)
                            : Py_NewRef(PyList_GET_ITEM(self->empty, last));
    if (!kept.storage || (last >= 0 && PySequence_DelItem(self->empty, last) != 0) ||
        !move(storage, kept.storage)) {
        Py_XDECREF(kept.storage);
        return false;
    }
    PyObject *oldest = self->count == 2 ? take(self, 0).storage : NULL;
    self->full[self->count++] = kept;
    Py_XDECREF(oldest);
    return true;
}

static PyObject *create_spares(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *make_empty;
    bool ok = fsdpc_py_has_torch() && PyArg_ParseTuple(args, "O", &make_empty);
    spares *self = ok ? (spares *)type->tp_alloc(type, 0) : NULL;
    if (self) {
        self->make_empty = Py_NewRef(make_empty);
        if (!(self->empty = PyList_New(0)))
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void destroy_spares(PyObject *object) {
    spares *self = (spares *)object;
    Py_DECREF(clear(self, NULL));
    Py_DECREF(self->make_empty);
    Py_XDECREF(self->empty);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject fsdpc_py_spares_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Spares",
    .tp_basicsize = sizeof(spares),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create_spares,
    .tp_dealloc = destroy_spares,
    .tp_methods = (PyMethodDef[]){FSDPC_PY_METHOD(clear, METH_NOARGS), {0}},
};

// ---- Memory

static bool are_fit(PyObject *object, PyObject *pool) {
    bool ok = PyObject_TypeCheck(object, &fsdpc_py_memory_type) && ((memory *)object)->storage &&
              Py_IS_TYPE(pool, &fsdpc_py_spares_type);
    if (!ok)
        PyErr_SetString(PyExc_TypeError, "expected a Memory that has a storage, and Spares");
    return ok;
}

// Torch's guard against reading freed storage is None where it has none.
static bool guard(PyObject *function, PyObject *storage, PyObject *unit) {
    return function == Py_None ||
           fsdpc_py_done(PyObject_CallFunctionObjArgs(function, storage, unit, NULL));
}

PyObject *fsdpc_py_allocate(PyObject *object, PyObject *pool) {
    memory *self = (memory *)object;
    if (!are_fit(object, pool))
        return NULL;
    if (!self->is_allocated) {
        PyObject *storage = Py_NewRef(self->storage);
        self->is_allocated = guard(fsdpc_py_torch.allow_access, storage, NULL) &&
                             fill((spares *)pool, storage, self->nbytes);
        Py_DECREF(storage);
    }
    return fsdpc_py_none_if(self->is_allocated);
}

PyObject *fsdpc_py_free(PyObject *object, PyObject *pool, PyObject *unit) {
    memory *self = (memory *)object;
    if (!are_fit(object, pool))
        return NULL;
    if (!self->is_allocated || self->nbytes == 0)
        Py_RETURN_NONE;
    int resizable = fsdpc_py_truth(CALL(self->storage, resizable)); // .numpy() pins it
    if (resizable < 0 ||
        (!resizable && !fsdpc_py_done(PyObject_CallMethod(object, "_move", NULL))) ||
        !are_fit(object, pool))
        return NULL;
    self->is_allocated = false;
    PyObject *storage = Py_NewRef(self->storage);
    bool ok = drain((spares *)pool, storage) && guard(fsdpc_py_torch.forbid_access, storage, unit);
    Py_DECREF(storage);
    return fsdpc_py_none_if(ok);
}

static PyObject *free_memory(PyObject *self, PyObject *args) {
    PyObject *pool, *unit;
    return PyArg_ParseTuple(args, "OU", &pool, &unit) ? fsdpc_py_free(self, pool, unit) : NULL;
}

static void destroy_memory(PyObject *self) {
    Py_XDECREF(((memory *)self)->storage);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject fsdpc_py_memory_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Memory",
    .tp_basicsize = sizeof(memory),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = destroy_memory,
    .tp_methods = (PyMethodDef[]){{"allocate", fsdpc_py_allocate, METH_O, NULL},
                                  {"free", free_memory, METH_VARARGS, NULL},
                                  {0}},
    .tp_members = (PyMemberDef[]){{"storage", T_OBJECT_EX, offsetof(memory, storage), 0, NULL},
                                  {"nbytes", T_LONGLONG, offsetof(memory, nbytes), 0, NULL},
                                  FSDPC_PY_FLAG(is_allocated, memory, is_allocated),
                                  {0}},
};
