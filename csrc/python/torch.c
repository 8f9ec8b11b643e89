#include "python/torch.h"

struct fsdpc_py_torch fsdpc_py_torch;
struct fsdpc_py_names fsdpc_py_names;

static bool is_lent;

static PyObject *lend_torch(PyObject *module, PyObject *parts) {
    bool ok = true;
#define BORROW(part) ok = ok && (fsdpc_py_torch.part = PyObject_GetAttrString(parts, #part));
#define INTERN(name) ok = ok && (fsdpc_py_names.name = PyUnicode_InternFromString(#name));
    FSDPC_PY_TORCH_PARTS(BORROW)
    FSDPC_PY_NAMES(INTERN)
    return fsdpc_py_none_if(is_lent = ok);
}

PyMethodDef fsdpc_py_torch_functions[] = {FSDPC_PY_METHOD(lend_torch, METH_O), {0}};

bool fsdpc_py_has_torch(void) {
    if (!is_lent)
        PyErr_SetString(PyExc_RuntimeError, "lend_torch must come first");
    return is_lent;
}

PyObject *fsdpc_py_call(PyObject *name, PyObject *object, ...) {
    PyObject *args[5] = {object};
    size_t count = 1;
    va_list rest;
    va_start(rest, object);
    while ((args[count] = va_arg(rest, PyObject *)))
        count++;
    va_end(rest);
    // The call may replace the attributes that these were borrowed from.
    for (size_t i = 0; i < count; i++)
        Py_INCREF(args[i]);
    PyObject *result = PyObject_VectorcallMethod(name, args, count, NULL);
    for (size_t i = 0; i < count; i++)
        Py_DECREF(args[i]);
    return result;
}

bool fsdpc_py_done(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

int fsdpc_py_truth(PyObject *result) {
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

PyObject *fsdpc_py_begin_quiet(void) {
    PyObject *context = PyObject_CallNoArgs(fsdpc_py_torch.quiet);
    if (context && !fsdpc_py_done(CALL(context, __enter__)))
        Py_CLEAR(context);
    return context;
}

bool fsdpc_py_end_quiet(PyObject *context) {
    if (!context)
        return false;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    bool ok = fsdpc_py_done(CALL(context, __exit__, Py_None, Py_None, Py_None));
    Py_DECREF(context);
    if (type)
        PyErr_Restore(type, value, traceback);
    return ok && !type;
}
