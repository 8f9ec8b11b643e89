// What the files of the extension fsdpc._C share. Functions that return bool or a pointer have set
// a Python exception when they return false or NULL.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core/buffer.h"
#include "core/comm.h"
#include "transport/fabric.h"

// ---- module.c

// Raises the exception that fits a failure.
bool fsdpc_py_ok(fsdpc_status, const fsdpc_error *);

// The other way, after a callback has raised. A plain RuntimeError, as process groups raise,
// moves into `error` so that the core can say where it happened; any other exception stays set.
fsdpc_status fsdpc_py_failure(fsdpc_error *);

// An "O&" converter from a dtype's name, or None, to an fsdpc_dtype.
int fsdpc_py_dtype(PyObject *name, void *dtype);

// Zeroed memory for PyMem_Free.
void *fsdpc_py_array(Py_ssize_t count, size_t size);

// The tp_dealloc of a type whose tp_clear lets go of everything.
void fsdpc_py_clear_and_free(PyObject *);

// Runs a call into the core, on `device`, without the GIL.
#define FSDPC_PY_UNLOCKED(device, statement)                                                       \
    do {                                                                                           \
        PyThreadState *thread_ = fsdpc_py_unlock(device);                                          \
        statement;                                                                                 \
        fsdpc_py_relock(thread_);                                                                  \
    } while (0)

// Python calls every method through one pointer type.
#define FSDPC_PY_METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))name, flags, NULL}

// ---- tensor.c

// A contiguous tensor, valid while its object lives and is not changed.
typedef struct fsdpc_view {
    void *data;
    fsdpc_dtype dtype;
    int ndim;
    const int64_t *shape;
    int64_t numel;
} fsdpc_view;

// Errors call the tensor "<role> <name>".
bool fsdpc_py_borrow(PyObject *tensor, const fsdpc_device *, const char *role, const char *name,
                     fsdpc_view *);

// The same, but it also refuses a tensor whose values are not what its memory holds.
bool fsdpc_py_borrow_values(PyObject *tensor, const fsdpc_device *, const char *role,
                            const char *name, fsdpc_view *);

// Checks a borrowed tensor's shape and, unless `dtype` is none, its dtype.
bool fsdpc_py_expect(const fsdpc_view *, fsdpc_dtype dtype, const int64_t *shape, int ndim,
                     const char *role, const char *name);

// Asks the processor to fetch tensors now, so that it does not wait for each in turn.
void fsdpc_py_warm(PyObject *const *tensors, Py_ssize_t count);

static inline void fsdpc_py_warm_all(PyObject *list_or_tuple) {
    fsdpc_py_warm(PySequence_Fast_ITEMS(list_or_tuple), PySequence_Fast_GET_SIZE(list_or_tuple));
}

// True only if two lists' tensors are, pair by pair, the same contiguous elements. It never raises.
bool fsdpc_py_same_memory(PyObject *a, PyObject *b);

// 1 only if each in a tuple is None, or of a type in the set and fit to be read as it lies. It
// gives -1 if it is interrupted.
int fsdpc_py_lie_plainly(PyObject *tensors, PyObject *types);

// A DLPack capsule of part of a buffer. It holds a reference to the buffer.
PyObject *fsdpc_py_export(fsdpc_buffer *, const fsdpc_device *, const fsdpc_view *);

// Cuts sharded gradients out of a buffer: as views, if that is a tensor, and else as capsules. All
// zeros but for the first two is a new one. The caller clears `typed` afterwards.
typedef struct fsdpc_py_cutter {
    fsdpc_buffer *buffer;
    const fsdpc_device *device;
    PyObject *typed; // the tensor, viewed as `dtype`
    fsdpc_dtype dtype;
} fsdpc_py_cutter;

PyObject *fsdpc_py_cut(fsdpc_py_cutter *, const fsdpc_view *);

// Consumes a capsule of ours, and gives a tensor of the library that `tensor_type` is from. Given
// a tensor, it gives that.
PyObject *fsdpc_py_import(PyObject *capsule, PyObject *tensor_type);

// ---- c10d.c

// The transport over a process group, by way of two Python functions that _C.pyi describes.
fsdpc_transport *fsdpc_py_c10d_transport(const fsdpc_comm *, PyObject *launch, PyObject *wait);

// ---- cuda.c

extern PyMethodDef fsdpc_py_cuda_functions[];

// Let go of the GIL and take it back. In between, a CUDA device knows its current stream.
PyThreadState *fsdpc_py_unlock(const fsdpc_device *);
void fsdpc_py_relock(PyThreadState *);

// The flat tensor of bytes that a buffer is, borrowed; or NULL, without an exception, if it is
// none.
PyObject *fsdpc_py_tensor_of(const fsdpc_buffer *);

// ---- The types, and device.c and comm.c

typedef struct fsdpc_py_device {
    PyObject ob_base;
    const fsdpc_device *device;
    PyObject *lent; // what the device calls, or NULL
} fsdpc_py_device;

typedef struct fsdpc_py_comm {
    PyObject ob_base;
    fsdpc_comm comm;
    PyObject *device, *exchange, *timeout;
    fsdpc_fabric *nccl;     // that of the transport, if it is NCCL's
    PyObject *communicator; // gives the one that it borrows, or is NULL
    double timeout_asked_at;
    bool busy; // a thread is in the core, without the GIL
} fsdpc_py_comm;

// Ahead of a call that may launch: fetches the communicator that the comm borrows and, if asked
// or once a second, its timeout. That one takes longer, and seldom changes.
bool fsdpc_py_brief(fsdpc_py_comm *, bool with_timeout);

// Sets `busy`, unless another call has. The caller clears it.
bool fsdpc_py_claim(bool *busy);

// Runs a call into the core alone on its comm and without the GIL, and sets `ok`. The call may
// use an fsdpc_error named `error`.
#define FSDPC_PY_WORK(py_comm, ok, call)                                                           \
    do {                                                                                           \
        fsdpc_error error;                                                                         \
        fsdpc_status status_;                                                                      \
        if (((ok) = fsdpc_py_claim(&(py_comm)->busy))) {                                           \
            FSDPC_PY_UNLOCKED((py_comm)->comm.device, status_ = (call));                           \
            (py_comm)->busy = false;                                                               \
            (ok) = fsdpc_py_ok(status_, &error);                                                   \
        }                                                                                          \
    } while (0)

static inline PyObject *fsdpc_py_none_if(bool ok) { return ok ? Py_NewRef(Py_None) : NULL; }

extern PyTypeObject fsdpc_py_device_type, fsdpc_py_comm_type, fsdpc_py_latch_type,
    fsdpc_py_member_type, fsdpc_py_memory_type, fsdpc_py_model_type, fsdpc_py_spares_type,
    fsdpc_py_unit_type, fsdpc_py_roster_type, fsdpc_py_sieve_type, fsdpc_py_bucket_type;
