// The extension module, and the one place where a status becomes an exception.
#include "python/step.h"

#include "core/bucket.h"
#include "cpu/cpu.h"
#include "python/arrays.h"

// Scripts that shrink their batch and try again catch torch's own class. Borrowed.
static PyObject *out_of_device_memory(void) {
    PyObject *torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    PyObject *names = torch && PyModule_Check(torch) ? PyModule_GetDict(torch) : NULL;
    PyObject *type = names ? PyDict_GetItemString(names, "OutOfMemoryError") : NULL;
    return type ? type : PyExc_MemoryError;
}

// Says where the exception that is set was raised. Notes came with Python 3.11.
static void add_note(const fsdpc_error *error) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallMethod(value, "add_note", "s", error->message));
    PyErr_Restore(type, value, traceback);
}

bool fsdpc_py_ok(fsdpc_status status, const fsdpc_error *error) {
    if (status == FSDPC_OK)
        return true;
    if (PyErr_Occurred()) { // a callback that fails leaves its exception
        if (PyErr_ExceptionMatches(PyExc_RuntimeError))
            add_note(error);
        return false;
    }
    PyObject *type = status == FSDPC_BAD_ARGUMENT       ? PyExc_ValueError
                     : status == FSDPC_UNSUPPORTED      ? PyExc_NotImplementedError
                     : status == FSDPC_UNAVAILABLE      ? PyExc_OSError
                     : status == FSDPC_NO_MEMORY        ? PyExc_MemoryError
                     : status == FSDPC_NO_DEVICE_MEMORY ? out_of_device_memory()
                                                        : PyExc_RuntimeError;
    PyErr_Format(type, "%s", error->message); // tolerates a name cut short inside a character
    return false;
}

fsdpc_status fsdpc_py_failure(fsdpc_error *error) {
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError))
        return fsdpc_fail(error, FSDPC_HOST, "interrupted");
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *text = PyObject_Str(value);
    const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
    fsdpc_fail(error, FSDPC_PEER, "%s", message ? message : "the process group failed");
    PyErr_Clear();
    Py_XDECREF(text);
    if (type != PyExc_RuntimeError) {
        PyErr_Restore(type, value, traceback);
        return FSDPC_HOST;
    }
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return FSDPC_PEER;
}

int fsdpc_py_dtype(PyObject *name, void *out) {
    fsdpc_dtype *dtype = out;
    *dtype = FSDPC_NO_DTYPE;
    if (name == Py_None)
        return 1;
    const char *text = PyUnicode_AsUTF8(name);
    if (text && !(*dtype = fsdpc_dtype_from_name(text)))
        PyErr_Format(PyExc_NotImplementedError, "fsdpc does not support the dtype %s", text);
    return *dtype != FSDPC_NO_DTYPE;
}

void *fsdpc_py_array(Py_ssize_t count, size_t size) {
    void *array = PyMem_Calloc((size_t)count + 1, size);
    return array ? array : PyErr_NoMemory();
}

bool fsdpc_py_claim(bool *busy) {
    if (*busy) {
        PyErr_SetString(PyExc_RuntimeError,
                        "fsdpc is already at work on this process group; use the models that share "
                        "one from a single thread at a time");
        return false;
    }
    return *busy = true;
}

static PyObject *cpu_variants(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && fsdpc_cpu_variant(i); i++) {
        PyObject *name = PyUnicode_FromString(fsdpc_cpu_variant(i)->name);
        if (!name || PyList_Append(names, name) != 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

void fsdpc_py_clear_and_free(PyObject *self) {
    PyObject_GC_UnTrack(self);
    PyTypeObject *ours = Py_TYPE(self);
    while (ours->tp_dealloc != fsdpc_py_clear_and_free)
        ours = ours->tp_base;
    ours->tp_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef functions[] = {FSDPC_PY_METHOD(cpu_variants, METH_NOARGS), {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fsdpc._C",
    .m_doc = "The engine of fsdpc. It is private; _C.pyi describes it.",
    .m_size = -1,
    .m_methods = functions,
};

#define CONSTANT(name) (PyModule_AddIntConstant(module, #name, FSDPC_##name) == 0)
#define TYPE(name) (PyModule_AddType(module, &fsdpc_py_##name##_type) == 0)

PyMODINIT_FUNC PyInit__C(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && TYPE(device) && TYPE(comm) && TYPE(latch) && TYPE(member) && TYPE(memory) &&
        TYPE(model) && TYPE(spares) && TYPE(unit) && TYPE(roster) && TYPE(sieve) && TYPE(bucket) &&
        fsdpc_py_add_arrays(module) &&
        PyModule_AddFunctions(module, fsdpc_py_torch_functions) == 0 &&
        PyModule_AddFunctions(module, fsdpc_py_cuda_functions) == 0 && CONSTANT(SETUP_LANE) &&
        CONSTANT(VOTE_LANE) && CONSTANT(DTYPE_LANE) && CONSTANT(GRADIENT_LANE) &&
        CONSTANT(PATTERN_ALL_GATHER) && CONSTANT(PATTERN_REDUCE_SCATTER) &&
        CONSTANT(PATTERN_ALL_REDUCE) && CONSTANT(PATTERN_ALL_TO_ALL) &&
        CONSTANT(GATHER_FOR_FORWARD) && CONSTANT(GATHER_FOR_BACKWARD) &&
        CONSTANT(GATHER_FOR_USER) && CONSTANT(RESHARD_UNLESS_ROOT) && CONSTANT(RESHARD_ALWAYS) &&
        CONSTANT(RESHARD_NEVER) && CONSTANT(RESHARD_TO_NEIGHBOURS) && CONSTANT(NO_GRAPH) &&
        CONSTANT(RAISED) && CONSTANT(MARKED_GRAPH) && CONSTANT(HIDDEN_GRAPH) && CONSTANT(SHARDS) &&
        CONSTANT(SHOWN) && CONSTANT(LENT) && CONSTANT(LENT_OPENLY) && CONSTANT(VISITS) &&
        CONSTANT(FIRST) && CONSTANT(LEADS) &&
        PyModule_AddStringConstant(module, "OUT_OF_STEP", FSDPC_OUT_OF_STEP) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
