// The fabric over a torch process group: it hands the buffers to Python as DLPack capsules.
#include "python/c10d.h"

#include "transport/staged.h"

typedef struct c10d {
    fsdpc_fabric table;
    const fsdpc_device *device;
    int world;
    PyObject *launch, *wait;
} c10d;

// One row per rank. The capsule keeps the buffer alive for a collective that outlives its failure.
static PyObject *export_parts(const c10d *self, const fsdpc_collective *collective, void *data) {
    if (!data)
        return Py_NewRef(Py_None);
    bool whole = collective->pattern == FSDPC_PATTERN_ALL_REDUCE;
    int64_t shape[] = {whole ? 1 : self->world, collective->count};
    fsdpc_view view = {data, collective->dtype, 2, shape, 0};
    return fsdpc_py_export(collective->owner, self->device, &view);
}

// Nothing stays open of a launch that raises, unless Ctrl-C or an exit has cut it short.
static fsdpc_status launch_failure(fsdpc_error *error) {
    bool declined = PyErr_ExceptionMatches(PyExc_Exception);
    fsdpc_status status = fsdpc_py_failure(error);
    return declined ? FSDPC_DECLINED : status;
}

static fsdpc_status launch(fsdpc_fabric *table, const fsdpc_device *on,
                           const fsdpc_collective *collectives, int count, const char *label,
                           void **work, fsdpc_error *error) {
    c10d *self = (c10d *)table;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        const fsdpc_collective *c = &collectives[i];
        PyObject *item = Py_BuildValue("(iNN)", (int)c->pattern, export_parts(self, c, c->data),
                                       export_parts(self, c, c->received));
        if (!item || PyList_SetItem(list, i, item) != 0)
            Py_CLEAR(list);
    }
    *work = list ? PyObject_CallOneArg(self->launch, list) : NULL;
    Py_XDECREF(list);
    fsdpc_status status = *work ? FSDPC_OK : launch_failure(error);
    PyGILState_Release(gil);
    return status;
}

static fsdpc_status await(fsdpc_fabric *table, void *work, fsdpc_error *error) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallOneArg(((c10d *)table)->wait, work);
    fsdpc_status status = result ? FSDPC_OK : fsdpc_py_failure(error);
    Py_XDECREF(result);
    Py_DECREF((PyObject *)work);
    PyGILState_Release(gil);
    return status;
}

// Called with the GIL, as the comm closes or fails to connect.
static void close_c10d(fsdpc_fabric *table) {
    c10d *self = (c10d *)table;
    Py_CLEAR(self->launch);
    Py_CLEAR(self->wait);
    PyMem_Free(self);
}

int fsdpc_py_c10d_traverse(const fsdpc_transport *transport, visitproc visit, void *arg) {
    const fsdpc_fabric *fabric = fsdpc_staged_fabric(transport);
    if (fabric && fabric->close == close_c10d) {
        Py_VISIT(((const c10d *)fabric)->launch);
        Py_VISIT(((const c10d *)fabric)->wait);
    }
    return 0;
}

fsdpc_transport *fsdpc_py_c10d_transport(const fsdpc_comm *comm, PyObject *launch_all,
                                         PyObject *wait_all) {
    c10d *self = PyMem_Malloc(sizeof *self);
    if (!self) {
        PyErr_NoMemory();
        return NULL;
    }
    *self = (c10d){.table = {"c10d", launch, await, close_c10d},
                   .device = comm->device,
                   .world = comm->host.world,
                   .launch = Py_NewRef(launch_all),
                   .wait = Py_NewRef(wait_all)};
    fsdpc_transport *transport;
    fsdpc_error error;
    fsdpc_status status =
        fsdpc_staged_open(self->device, self->world, &self->table, false, &transport, &error);
    return fsdpc_py_ok(status, &error) ? transport : NULL;
}
