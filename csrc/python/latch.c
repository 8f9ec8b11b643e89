// _C.Latch: a hook that runs Python only while it is open. Autograd calls one for every parameter
// at every step, and nearly always finds it shut.
#include "python/binding.h"

#include <structmember.h>

typedef struct latch {
    PyObject ob_base;
    vectorcallfunc call;
    PyObject *action;
    char shut;
} latch;

static PyObject *call(PyObject *object, PyObject *const *args, size_t count, PyObject *keywords) {
    latch *self = (latch *)object;
    return self->shut ? Py_NewRef(Py_None) : PyObject_CallNoArgs(self->action);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *action;
    latch *self = PyArg_ParseTuple(args, "O", &action) ? (latch *)type->tp_alloc(type, 0) : NULL;
    if (self) {
        self->call = call;
        self->action = Py_NewRef(action);
    }
    return (PyObject *)self;
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((latch *)self)->action);
    return 0;
}

static void destroy(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_DECREF(((latch *)self)->action);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef members[] = {{"shut", T_BOOL, offsetof(latch, shut), 0, NULL}, {0}};

PyTypeObject fsdpc_py_latch_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Latch",
    .tp_basicsize = sizeof(latch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_traverse = traverse,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(latch, call),
    .tp_members = members,
};
