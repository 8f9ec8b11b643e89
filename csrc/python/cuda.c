// The CUDA device with torch's memory and streams, and what Python may ask about the GPU libraries.
#include "python/binding.h"

#include <unistd.h>

#include "cuda/device.h"
#include "cuda/embedded.h"
#include "cuda/nvrtc.h"
#include "python/dlpack.h"
#include "transport/nccl.h"

// ---- What torch lends, through its DLPack exchange table

typedef struct loan {
    fsdpc_dl_managed *tensor;
    pid_t process;
} loan;

// It does not take the GIL, whose holder may be waiting for this thread. The tensor has no Python
// object unless a dispatch mode saw it made, and then its deleter takes the GIL itself. A forked
// child, or an interpreter that is shutting down, leaves the memory to the system.
static void give_back(void *owner) {
    loan *lent = owner;
    if (lent->process == getpid() && Py_IsInitialized() && lent->tensor->deleter)
        lent->tensor->deleter(lent->tensor);
    free(lent);
}

static void keep_message(void *error, const char *kind, const char *text) {
    fsdpc_fail(error, FSDPC_SYSTEM, "%s", text);
}

// Torch gives every failure the same kind, so only the text tells a broken context from a full one.
static fsdpc_status classify(const fsdpc_error *error) {
    bool broken = strstr(error->message, "CUDA error") && !strstr(error->message, "out of memory");
    return broken ? FSDPC_SYSTEM : FSDPC_NO_DEVICE_MEMORY;
}

// The allocator reports through a callback, and needs no GIL.
static fsdpc_status allocate(const fsdpc_cuda_lender *lender, int64_t bytes, fsdpc_memory *memory,
                             fsdpc_error *error) {
    const fsdpc_dl_exchange *table = lender->context;
    fsdpc_dl_tensor wanted = {.device = {lender->type, lender->index},
                              .ndim = 1,
                              .dtype = {fsdpc_dtypes[FSDPC_U8].dlpack_code, 8, 1},
                              .shape = &bytes};
    loan *lent = malloc(sizeof *lent);
    if (!lent)
        return fsdpc_no_memory(error);
    lent->process = getpid();
    if (table->managed_tensor_allocator(&wanted, &lent->tensor, error, keep_message) != 0) {
        free(lent);
        return classify(error);
    }
    const fsdpc_dl_tensor *given = &lent->tensor->dl_tensor;
    if (!given->data) {
        give_back(lent);
        return fsdpc_fail(
            error, FSDPC_UNSUPPORTED,
            "torch allocated a tensor without memory; fsdpc cannot run on fake tensors");
    }
    *memory = (fsdpc_memory){(char *)given->data + given->byte_offset, give_back, lent};
    return FSDPC_OK;
}

// ---- Sharded gradients
//
// They are views of a tensor that Python has made, and not DLPack imports, because torch's
// record_stream ignores memory that it does not know to be its allocator's.

static void drop_tensor(void *tensor) {
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF((PyObject *)tensor);
    PyGILState_Release(gil);
}

static fsdpc_status allocate_tensor(const fsdpc_cuda_lender *lender, int64_t bytes,
                                    fsdpc_memory *memory, fsdpc_error *error) {
    const fsdpc_dl_exchange *table = lender->context;
    PyGILState_STATE gil = PyGILState_Ensure();
    // Any dtype can then view it.
    long long size = fsdpc_round_up(bytes, FSDPC_ALIGNMENT);
    PyObject *tensor = PyObject_CallFunction(lender->results_context, "L", size);
    fsdpc_dl_tensor found;
    fsdpc_status status = FSDPC_OK;
    if (tensor && table->dltensor_from_py_object_no_sync(tensor, &found) == 0) {
        *memory = (fsdpc_memory){(char *)found.data + found.byte_offset, drop_tensor, tensor};
    } else {
        bool interrupted = !PyErr_ExceptionMatches(PyExc_RuntimeError) &&
                           !PyErr_ExceptionMatches(PyExc_MemoryError);
        status = fsdpc_py_failure(error);
        status = interrupted ? status : classify(error);
        Py_XDECREF(tensor);
    }
    PyGILState_Release(gil);
    return status;
}

PyObject *fsdpc_py_tensor_of(const fsdpc_buffer *buffer) {
    return buffer->memory.release == drop_tensor ? buffer->memory.owner : NULL;
}

// ---- The current stream
//
// Torch needs the GIL to tell it. Another thread may hold that for milliseconds, so a call into the
// core asks once, before it lets go.

static _Thread_local struct {
    bool is_set;
    int32_t index;
    void *stream;
} known;

static fsdpc_status current_stream(const fsdpc_cuda_lender *lender, void **stream,
                                   fsdpc_error *error) {
    if (known.is_set && known.index == lender->index) {
        *stream = known.stream;
        return FSDPC_OK;
    }
    const fsdpc_dl_exchange *table = lender->context;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool failed = table->current_work_stream(lender->type, lender->index, stream) != 0;
    fsdpc_status status = failed ? fsdpc_py_failure(error) : FSDPC_OK;
    PyGILState_Release(gil);
    return status;
}

PyThreadState *fsdpc_py_unlock(const fsdpc_device *device) {
    if (device->stream) {
        fsdpc_error error;
        known.is_set = false;
        known.is_set = device->stream(device, &known.stream, &error) == FSDPC_OK;
        known.index = device->index;
        PyErr_Clear(); // if the stream is needed, the core asks again and reports why
    }
    return PyEval_SaveThread();
}

void fsdpc_py_relock(PyThreadState *thread) {
    PyEval_RestoreThread(thread);
    known.is_set = false;
}

// ---- The module's functions

// An "O&" converter. The table lives as long as the process.
static int exchange_table(PyObject *capsule, void *out) {
    const fsdpc_dl_exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!table)
        return 0;
    while (table && table->header.version.major != FSDPC_DLPACK_MAJOR)
        table = table->header.prev_api;
    if (!table || !table->managed_tensor_allocator || !table->current_work_stream ||
        !table->dltensor_from_py_object_no_sync) {
        PyErr_SetString(PyExc_OSError, "torch's DLPack table has no allocator that fsdpc can use");
        return 0;
    }
    *(const void **)out = table;
    return 1;
}

static PyObject *wrap(const fsdpc_device *device, PyObject *empty) {
    fsdpc_py_device *object = PyObject_New(fsdpc_py_device, &fsdpc_py_device_type);
    if (object) {
        object->device = device;
        object->lent = Py_NewRef(empty);
    } else {
        device->close(device);
    }
    return (PyObject *)object;
}

static PyObject *cuda_device(PyObject *module, PyObject *args) {
    fsdpc_cuda_lender lender = {
        .allocate = allocate, .allocate_results = allocate_tensor, .stream = current_stream};
    int ordinal;
    const char *driver;
    PyObject *names, *empty;
    if (!PyArg_ParseTuple(args, "O&OiiisO!", exchange_table, &lender.context, &empty, &lender.type,
                          &lender.index, &ordinal, &driver, &PyTuple_Type, &names))
        return NULL;
    lender.results_context = empty;
    const char **compilers = fsdpc_py_array(PyTuple_GET_SIZE(names) + 1, sizeof *compilers);
    bool ok = compilers != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(names); i++)
        ok = PyArg_Parse(PyTuple_GET_ITEM(names, i), "s", &compilers[i]);
    const fsdpc_device *device = NULL;
    if (ok) {
        fsdpc_error error;
        PyThreadState *thread = PyEval_SaveThread();
        fsdpc_status status = fsdpc_cuda_open(&lender, ordinal, driver, compilers, &device, &error);
        PyEval_RestoreThread(thread);
        ok = fsdpc_py_ok(status, &error);
    }
    PyMem_Free(compilers);
    return ok ? wrap(device, empty) : NULL;
}

static PyObject *cuda_architectures(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && fsdpc_fatbin_architectures[i]; i++) {
        PyObject *name = PyUnicode_FromString(fsdpc_fatbin_architectures[i]);
        if (!name || PyList_Append(names, name) != 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *version_by(fsdpc_status (*ask)(const char *, int *, fsdpc_error *),
                            PyObject *name) {
    const char *library;
    int version;
    fsdpc_error error;
    if (!PyArg_Parse(name, "s", &library) || !fsdpc_py_ok(ask(library, &version, &error), &error))
        return NULL;
    return PyLong_FromLong(version);
}

static fsdpc_status driver_version(const char *library, int *version, fsdpc_error *error) {
    fsdpc_driver driver;
    return fsdpc_driver_load(library, &driver, version, error);
}

static PyObject *cuda_driver_version(PyObject *module, PyObject *library) {
    return version_by(driver_version, library);
}

static PyObject *nvrtc_version(PyObject *module, PyObject *library) {
    return version_by(fsdpc_nvrtc_version, library);
}

static PyObject *nccl_version(PyObject *module, PyObject *library) {
    return version_by(fsdpc_nccl_version, library);
}

static PyObject *nvrtc_compile(PyObject *module, PyObject *args) {
    const char *library;
    int architecture;
    if (!PyArg_ParseTuple(args, "si", &library, &architecture))
        return NULL;
    fsdpc_cubin cubin;
    fsdpc_error error;
    PyThreadState *thread = PyEval_SaveThread();
    fsdpc_status status = fsdpc_nvrtc_compile(library, architecture, &cubin, &error);
    PyEval_RestoreThread(thread);
    if (!fsdpc_py_ok(status, &error))
        return NULL;
    PyObject *result = Py_BuildValue("y#s", cubin.image, (Py_ssize_t)cubin.bytes, cubin.log);
    free(cubin.image);
    free(cubin.log);
    return result;
}

PyMethodDef fsdpc_py_cuda_functions[] = {
    FSDPC_PY_METHOD(cuda_device, METH_VARARGS),
    FSDPC_PY_METHOD(cuda_architectures, METH_NOARGS),
    FSDPC_PY_METHOD(cuda_driver_version, METH_O),
    FSDPC_PY_METHOD(nvrtc_version, METH_O),
    FSDPC_PY_METHOD(nvrtc_compile, METH_VARARGS),
    FSDPC_PY_METHOD(nccl_version, METH_O),
    {0},
};
