// _C.Comm: a comm, with the callbacks by which the core reaches their process group.
#include "python/binding.h"

#include <structmember.h>

#include "cpu/cpu.h"
#include "python/c10d.h"
#include "transport/alone.h"
#include "transport/fake.h"
#include "transport/nccl.h"
#include "transport/shm.h"
#include "transport/staged.h"

// ---- The host's callbacks. The core runs without the GIL, so they take it.

static fsdpc_status host_exchange(void *context, fsdpc_lane lane, const void *mine, void *all,
                                  int64_t bytes, fsdpc_error *error) {
    fsdpc_py_comm *self = context;
    Py_ssize_t total = (Py_ssize_t)bytes * self->comm.host.world;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *answer = PyObject_CallFunction(self->exchange, "iy#O", (int)lane, mine,
                                             (Py_ssize_t)bytes, all ? Py_True : Py_False);
    if (answer && all && PyBytes_Check(answer) && PyBytes_GET_SIZE(answer) == total)
        memcpy(all, PyBytes_AS_STRING(answer), (size_t)total);
    else if (answer && all)
        PyErr_Format(PyExc_RuntimeError, "the exchange must return %zd bytes", total);
    Py_XDECREF(answer);
    fsdpc_status status = PyErr_Occurred() ? fsdpc_py_failure(error) : FSDPC_OK;
    PyGILState_Release(gil);
    return status;
}

static fsdpc_status host_poll(void *context, double *timeout, fsdpc_error *error) {
    fsdpc_py_comm *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *seconds = PyErr_CheckSignals() == 0 ? PyObject_CallNoArgs(self->timeout) : NULL;
    if (seconds)
        *timeout = PyFloat_AsDouble(seconds);
    Py_XDECREF(seconds);
    // What a signal handler raises must reach its caller unchanged, whatever its class.
    bool raised = PyErr_Occurred();
    PyGILState_Release(gil);
    return raised ? fsdpc_fail(error, FSDPC_HOST, "interrupted") : FSDPC_OK;
}

// ---- The type

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *device, *ranks, *exchange, *timeout;
    int rank;
    if (!PyArg_ParseTuple(args, "O!iO!OO", &fsdpc_py_device_type, &device, &rank, &PyTuple_Type,
                          &ranks, &exchange, &timeout))
        return NULL;
    int world = (int)PyTuple_GET_SIZE(ranks);
    if (rank < 0 || rank >= world)
        return PyErr_Format(PyExc_ValueError, "there is no rank %d in a group of %d", rank, world);
    int *job_ranks = fsdpc_py_array(world, sizeof *job_ranks);
    for (int r = 0; r < world && !PyErr_Occurred(); r++)
        job_ranks[r] = (int)PyLong_AsLong(PyTuple_GET_ITEM(ranks, r));
    fsdpc_py_comm *self = PyErr_Occurred() ? NULL : (fsdpc_py_comm *)type->tp_alloc(type, 0);
    if (!self) {
        PyMem_Free(job_ranks);
        return NULL;
    }
    self->device = Py_NewRef(device);
    self->exchange = Py_NewRef(exchange);
    self->timeout = Py_NewRef(timeout);
    self->comm.device = ((fsdpc_py_device *)device)->device;
    self->comm.host = (fsdpc_host){
        rank, world, job_ranks, .context = self, .exchange = host_exchange, .poll = host_poll};
    return (PyObject *)self;
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
    fsdpc_py_comm *self = (fsdpc_py_comm *)object;
    Py_VISIT(self->exchange);
    Py_VISIT(self->timeout);
    Py_VISIT(self->communicator);
    return fsdpc_py_c10d_traverse(self->comm.transport, visit, arg);
}

static void destroy(PyObject *object) {
    fsdpc_py_comm *self = (fsdpc_py_comm *)object;
    PyObject_GC_UnTrack(object);
    fsdpc_comm_close(&self->comm);
    PyMem_Free((int *)self->comm.host.job_ranks);
    Py_DECREF(self->device);
    Py_DECREF(self->exchange);
    Py_DECREF(self->timeout);
    Py_XDECREF(self->communicator);
    Py_TYPE(object)->tp_free(object);
}

// ---- Connecting

// Across several ranks, shared memory carries ballots whatever the device; on the CPU it can also
// carry the buckets.
static fsdpc_status open_nearby(fsdpc_comm *comm, fsdpc_error *error) {
    if (comm->nearby)
        return FSDPC_OK;
    if (comm->host.world == 1)
        return fsdpc_alone_open(comm->device, &comm->nearby, error);
    const fsdpc_device *cpu = comm->device->stream ? fsdpc_cpu_variant(0) : comm->device;
    return fsdpc_shm_open(cpu, &comm->host, &comm->nearby, error);
}

static PyObject *meet_nearby(fsdpc_py_comm *self, PyObject *unused) {
    bool ok;
    FSDPC_PY_WORK(self, ok, open_nearby(&self->comm, &error));
    return fsdpc_py_none_if(ok);
}

static bool is_unconnected(const fsdpc_py_comm *self) {
    if (self->comm.transport)
        PyErr_SetString(PyExc_RuntimeError, "the group is already connected");
    return !self->comm.transport;
}

static PyObject *connect_nearby(fsdpc_py_comm *self, PyObject *args) {
    fsdpc_comm *comm = &self->comm;
    long long least_bytes = -1;
    if (!PyArg_ParseTuple(args, "|L", &least_bytes) || !is_unconnected(self))
        return NULL;
    if (!comm->nearby || (comm->device->stream && comm->host.world > 1))
        return PyErr_Format(PyExc_OSError, "shared memory carries only CPU tensors on one host");
    if (least_bytes >= 0 && comm->host.world > 1) {
        const fsdpc_device *lone;
        fsdpc_error error;
        if (!fsdpc_py_ok(fsdpc_cpu_device(comm->device->name, &lone, &error), &error))
            return NULL;
        fsdpc_shm_overlap(comm->nearby, lone, least_bytes);
    }
    comm->transport = comm->nearby;
    Py_RETURN_NONE;
}

// Without a library, the other ranks do not exist.
static fsdpc_status open_on_streams(fsdpc_py_comm *self, const char *library, bool borrows,
                                    bool in_place, fsdpc_error *error) {
    fsdpc_comm *comm = &self->comm;
    const fsdpc_device *device = comm->device;
    fsdpc_fabric *fabric;
    if (!device->stream)
        return fsdpc_fail(error, FSDPC_UNAVAILABLE, "NCCL carries only CUDA tensors");
    FSDPC_TRY(host_poll(self, &comm->host.timeout, error));
    FSDPC_TRY(library ? fsdpc_nccl_open(device, &comm->host, library, borrows, &fabric, error)
                      : fsdpc_fake_open(&comm->host, &fabric, error));
    FSDPC_TRY(
        fsdpc_staged_open(device, comm->host.world, fabric, in_place, &comm->transport, error));
    self->nccl = library ? fabric : NULL;
    return FSDPC_OK;
}

static PyObject *connect_nccl(fsdpc_py_comm *self, PyObject *args) {
    const char *library;
    int in_place;
    PyObject *communicator;
    bool ok =
        PyArg_ParseTuple(args, "spO", &library, &in_place, &communicator) && is_unconnected(self);
    if (ok)
        FSDPC_PY_WORK(self, ok,
                      open_on_streams(self, library, communicator != Py_None, in_place, &error));
    if (ok && communicator != Py_None)
        self->communicator = Py_NewRef(communicator);
    return fsdpc_py_none_if(ok);
}

static PyObject *connect_fake(fsdpc_py_comm *self, PyObject *args) {
    int in_place;
    bool ok = PyArg_ParseTuple(args, "p", &in_place) && is_unconnected(self);
    if (ok)
        FSDPC_PY_WORK(self, ok, open_on_streams(self, NULL, false, in_place, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *connect_c10d(fsdpc_py_comm *self, PyObject *args) {
    fsdpc_comm *comm = &self->comm;
    PyObject *launch, *wait;
    if (!PyArg_ParseTuple(args, "OO", &launch, &wait) || !is_unconnected(self))
        return NULL;
    comm->transport = fsdpc_py_c10d_transport(comm, launch, wait);
    return fsdpc_py_none_if(comm->transport != NULL);
}

// ---- Using it

bool fsdpc_py_brief(fsdpc_py_comm *self, bool with_timeout) {
    if (!self->nccl || self->busy) // the claim that follows says so
        return true;
    fsdpc_host *host = &self->comm.host;
    fsdpc_error error;
    double now = fsdpc_now();
    if (with_timeout || now - self->timeout_asked_at > 1) {
        if (host_poll(self, &host->timeout, &error) != FSDPC_OK)
            return false;
        self->timeout_asked_at = now;
    }
    if (!self->communicator)
        return true;
    PyObject *fetch = Py_NewRef(self->communicator), *address = PyObject_CallNoArgs(fetch);
    Py_DECREF(fetch);
    host->communicator = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return !PyErr_Occurred();
}

static PyObject *all_reduce(fsdpc_py_comm *self, PyObject *tensor) {
    fsdpc_view view;
    bool ok = fsdpc_py_brief(self, false) &&
              fsdpc_py_borrow(tensor, self->comm.device, "the", "tensor to sum", &view);
    if (ok)
        FSDPC_PY_WORK(
            self, ok,
            fsdpc_comm_all_reduce(&self->comm, view.data, view.dtype, view.numel, &error));
    return fsdpc_py_none_if(ok);
}

// ---- Ending it. Only NCCL has anything to do.

static PyObject *drain(fsdpc_py_comm *self, PyObject *args) {
    double seconds;
    bool ok = PyArg_ParseTuple(args, "d", &seconds);
    if (ok && self->nccl)
        FSDPC_PY_WORK(self, ok, fsdpc_nccl_drain(self->nccl, seconds, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *let_go(fsdpc_py_comm *self, PyObject *args) {
    int finalize;
    bool ok = PyArg_ParseTuple(args, "p", &finalize);
    if (ok && self->nccl && finalize)
        FSDPC_PY_WORK(self, ok, fsdpc_nccl_let_go(self->nccl, true, &error));
    else if (ok &&
             self->nccl) // as when one thread aborts a process group on which another is stuck
        fsdpc_nccl_let_go(self->nccl, false, &(fsdpc_error){0});
    Py_CLEAR(self->communicator);
    return fsdpc_py_none_if(ok);
}

// ---- Asking about it

static const fsdpc_transport *transport_of(PyObject *self) {
    static const fsdpc_transport unconnected = {0};
    const fsdpc_transport *transport = ((fsdpc_py_comm *)self)->comm.transport;
    return transport ? transport : &unconnected;
}

static PyObject *get_transport(PyObject *self, void *unused) {
    return Py_BuildValue("z", transport_of(self)->name);
}

static PyObject *get_is_nearby(PyObject *self, void *unused) {
    return PyBool_FromLong(((fsdpc_py_comm *)self)->comm.nearby != NULL);
}

static PyObject *get_overlaps(PyObject *self, void *unused) {
    return PyBool_FromLong(transport_of(self)->start_gather != NULL);
}

static PyObject *get_gathers_in_place(PyObject *self, void *unused) {
    return PyBool_FromLong(transport_of(self)->gathers_in_place);
}

static PyMethodDef methods[] = {
    FSDPC_PY_METHOD(meet_nearby, METH_NOARGS),
    FSDPC_PY_METHOD(connect_nearby, METH_VARARGS),
    FSDPC_PY_METHOD(connect_nccl, METH_VARARGS),
    FSDPC_PY_METHOD(connect_c10d, METH_VARARGS),
    FSDPC_PY_METHOD(connect_fake, METH_VARARGS),
    FSDPC_PY_METHOD(all_reduce, METH_O),
    FSDPC_PY_METHOD(drain, METH_VARARGS),
    FSDPC_PY_METHOD(let_go, METH_VARARGS),
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "transport", .get = get_transport},
    {.name = "is_nearby", .get = get_is_nearby},
    {.name = "overlaps", .get = get_overlaps},
    {.name = "gathers_in_place", .get = get_gathers_in_place},
    {0},
};

static PyMemberDef members[] = {
    {"has_refused", T_BOOL, offsetof(fsdpc_py_comm, comm.refused), READONLY, NULL},
    {"serves", T_BOOL, offsetof(fsdpc_py_comm, comm.serves), 0, NULL},
    {"always_votes", T_BOOL, offsetof(fsdpc_py_comm, comm.always_votes), 0, NULL},
    {0},
};

PyTypeObject fsdpc_py_comm_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Comm",
    .tp_basicsize = sizeof(fsdpc_py_comm),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_traverse = traverse,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = properties,
};
