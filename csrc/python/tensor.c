// Tensors in and out, by DLPack.
#include "python/binding.h"

#include "python/arrays.h"
#include "python/dlpack.h"

#define CAPSULE "dltensor_versioned"

// ---- In

static const fsdpc_dl_exchange *exchange_table(PyObject *type) {
    static PyObject *attribute;
    if (!attribute && !(attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__")))
        return NULL;
    PyObject *capsule = PyObject_GetAttr(type, attribute);
    const fsdpc_dl_exchange *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule); // the table lives as long as the process
    while (table && table->header.version.major != FSDPC_DLPACK_MAJOR)
        table = table->header.prev_api;
    return table && table->dltensor_from_py_object_no_sync ? table : NULL;
}

// Strides mean nothing on a dimension of size 1, and exporters leave anything there.
static bool is_contiguous(const fsdpc_dl_tensor *tensor) {
    int64_t step = 1;
    for (int d = tensor->ndim - 1; tensor->strides && d >= 0; step *= tensor->shape[d--])
        if (tensor->shape[d] != 1 && tensor->strides[d] != step)
            return false;
    return true;
}

static bool describe(PyObject *object, const char *role, const char *name,
                     fsdpc_dl_tensor *tensor) {
    if (fsdpc_py_is_array(object)) {
        const char *fault = fsdpc_py_describe_array(object, tensor);
        if (fault)
            PyErr_Format(PyExc_ValueError, "%s %s %s", role, name, fault);
        return !fault;
    }
    const fsdpc_dl_exchange *table = exchange_table((PyObject *)Py_TYPE(object));
    if (!table) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s %s must be a tensor, not %s", role, name,
                     Py_TYPE(object)->tp_name);
        return false;
    }
    return table->dltensor_from_py_object_no_sync(object, tensor) == 0;
}

bool fsdpc_py_borrow(PyObject *object, const fsdpc_device *device, const char *role,
                     const char *name, fsdpc_view *view) {
    fsdpc_dl_tensor tensor;
    if (!describe(object, role, name, &tensor))
        return false;
    *view = (fsdpc_view){
        .data = tensor.data ? (char *)tensor.data + tensor.byte_offset : NULL,
        .dtype = fsdpc_dtype_from_dlpack(tensor.dtype.code, tensor.dtype.bits),
        .ndim = tensor.ndim,
        .shape = tensor.shape,
        .numel = 1,
    };
    for (int d = 0; d < tensor.ndim; d++)
        view->numel *= tensor.shape[d];

    const char *fault = NULL;
    if (tensor.device.device_type != device->type || tensor.device.device_id != device->index)
        fault = "is on another device than the mesh";
    else if (!view->dtype || tensor.dtype.lanes != 1)
        fault = "has a dtype that fsdpc does not support";
    else if (view->numel > 0 && !view->data)
        fault = "has no memory of its own: its storage was freed, or it wraps another tensor";
    else if (view->numel > 0 && !is_contiguous(&tensor))
        fault = "is not contiguous";
    if (fault)
        PyErr_Format(PyExc_ValueError, "%s %s %s", role, name, fault);
    return !fault;
}

// `method` is where the name's object is kept.
static bool answers_zero(PyObject *tensor, const char *name, PyObject **method) {
    if (!*method && !(*method = PyUnicode_InternFromString(name)))
        return false;
    PyObject *answer = PyObject_CallMethodNoArgs(tensor, *method);
    bool zero = answer && PyObject_Not(answer) == 1;
    Py_XDECREF(answer);
    return zero;
}

// DLPack knows nothing of torch's lazy negation and conjugation.
static bool is_resolved(PyObject *tensor, fsdpc_dtype dtype) {
    static PyObject *is_neg, *is_conj;
    return answers_zero(tensor, "is_neg", &is_neg) &&
           (fsdpc_dtype_parts(dtype) < 2 || answers_zero(tensor, "is_conj", &is_conj));
}

bool fsdpc_py_borrow_values(PyObject *object, const fsdpc_device *device, const char *role,
                            const char *name, fsdpc_view *view) {
    if (!fsdpc_py_borrow(object, device, role, name, view))
        return false;
    bool ok = fsdpc_py_is_array(object) || is_resolved(object, view->dtype);
    if (!ok && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "%s %s is a negated or conjugated view", role, name);
    return ok;
}

bool fsdpc_py_expect(const fsdpc_view *view, fsdpc_dtype dtype, const int64_t *shape, int ndim,
                     const char *role, const char *name) {
    if (dtype && view->dtype != dtype) {
        PyErr_Format(PyExc_ValueError, "%s %s is %s, but must be %s", role, name,
                     fsdpc_dtype_name(view->dtype), fsdpc_dtype_name(dtype));
        return false;
    }
    bool same = view->ndim == ndim;
    for (int d = 0; same && d < ndim; d++)
        same = view->shape[d] == shape[d];
    char found[FSDPC_SHAPE_TEXT], wanted[FSDPC_SHAPE_TEXT];
    if (!same)
        PyErr_Format(PyExc_ValueError, "%s %s has shape %s, but must have %s", role, name,
                     fsdpc_format_shape(view->shape, view->ndim, found),
                     fsdpc_format_shape(shape, ndim, wanted));
    return same;
}

void fsdpc_py_warm(PyObject *const *items, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++)
        __builtin_prefetch(items[i]);
    // In torch the first field points at the rest. A wrong guess costs nothing.
    for (Py_ssize_t i = 0; i < count; i++)
        if (Py_TYPE(items[i])->tp_basicsize > (Py_ssize_t)sizeof(PyObject))
            for (int line = 0; line < 4; line++)
                __builtin_prefetch((void *)(*(uintptr_t *)(items[i] + 1) + 64 * line));
}

// ---- Questions about many tensors

static bool is_same_memory(PyObject *first, PyObject *second) {
    const fsdpc_dl_exchange *table = exchange_table((PyObject *)Py_TYPE(first));
    fsdpc_dl_tensor a, b;
    if (!table || table->dltensor_from_py_object_no_sync(first, &a) != 0 ||
        table->dltensor_from_py_object_no_sync(second, &b) != 0) {
        PyErr_Clear();
        return false;
    }
    bool same = a.data && a.data == b.data && a.byte_offset == b.byte_offset && a.ndim == b.ndim &&
                a.dtype.code == b.dtype.code && a.dtype.bits == b.dtype.bits;
    for (int d = 0; same && d < a.ndim; d++)
        same = a.shape[d] == b.shape[d];
    return same && is_contiguous(&a) && is_contiguous(&b);
}

bool fsdpc_py_same_memory(PyObject *a, PyObject *b) {
    if (!PyList_Check(a) || !PyList_Check(b))
        return false;
    fsdpc_py_warm_all(a);
    fsdpc_py_warm_all(b);
    bool same = PyList_GET_SIZE(a) == PyList_GET_SIZE(b);
    for (Py_ssize_t i = 0; same && i < PyList_GET_SIZE(a) && i < PyList_GET_SIZE(b); i++)
        same = is_same_memory(PyList_GET_ITEM(a, i), PyList_GET_ITEM(b, i));
    return same;
}

// A view of freed storage exports its offset as if that were an address.
static bool lies_plainly(PyObject *tensor) {
    static PyObject *offset;
    fsdpc_dl_tensor found;
    return describe(tensor, "a", "tensor", &found) && is_contiguous(&found) &&
           is_resolved(tensor, fsdpc_dtype_from_dlpack(found.dtype.code, found.dtype.bits)) &&
           answers_zero(tensor, "storage_offset", &offset);
}

int fsdpc_py_lie_plainly(PyObject *tensors, PyObject *types) {
    bool all = PyTuple_Check(tensors);
    if (all)
        fsdpc_py_warm_all(tensors);
    for (Py_ssize_t i = 0; all && i < PyTuple_GET_SIZE(tensors); i++) {
        PyObject *tensor = PyTuple_GET_ITEM(tensors, i);
        all = tensor == Py_None ||
              (PySet_Contains(types, (PyObject *)Py_TYPE(tensor)) == 1 && lies_plainly(tensor));
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return -1;
    PyErr_Clear(); // such as torch's refusal to describe a sparse tensor
    return all;
}

// ---- Out

typedef struct export {
    fsdpc_dl_managed managed;
    int64_t sizes[]; // the shape, then the strides
} export;

static void delete_export(fsdpc_dl_managed *managed) {
    fsdpc_buffer_release(managed->manager_ctx);
    free(managed);
}

static void delete_unless_consumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, CAPSULE))
        delete_export(PyCapsule_GetPointer(capsule, CAPSULE));
}

// Those of a contiguous tensor. Returns whether it is empty.
static bool find_strides(const fsdpc_view *view, int64_t *strides) {
    bool empty = false;
    int64_t step = 1;
    for (int d = view->ndim - 1; d >= 0; d--) {
        empty |= view->shape[d] == 0;
        strides[d] = step;
        step *= view->shape[d] ? view->shape[d] : 1;
    }
    return empty;
}

PyObject *fsdpc_py_export(fsdpc_buffer *buffer, const fsdpc_device *device,
                          const fsdpc_view *view) {
    export *out = malloc(sizeof *out + 2 * (size_t)view->ndim * sizeof *out->sizes);
    if (!out)
        return PyErr_NoMemory();
    int64_t *shape = out->sizes, *strides = shape + view->ndim;
    for (int d = 0; d < view->ndim; d++)
        shape[d] = view->shape[d];
    // The address of an empty one may be the next tensor's, which confuses torch.save.
    bool empty = find_strides(view, strides);
    const fsdpc_dtype_info *dtype = &fsdpc_dtypes[view->dtype];
    out->managed = (fsdpc_dl_managed){
        .version = {FSDPC_DLPACK_MAJOR, FSDPC_DLPACK_MINOR},
        .manager_ctx = fsdpc_buffer_retain(buffer), // from here on, delete_export releases it
        .deleter = delete_export,
        .dl_tensor = {.data = empty ? NULL : view->data,
                      .device = {device->type, device->index},
                      .ndim = view->ndim,
                      .dtype = {dtype->dlpack_code, (uint8_t)(8 * dtype->size), 1},
                      .shape = shape,
                      .strides = strides},
    };
    PyObject *capsule = PyCapsule_New(out, CAPSULE, delete_unless_consumed);
    if (!capsule)
        delete_export(&out->managed);
    return capsule;
}

PyObject *fsdpc_py_import(PyObject *capsule, PyObject *tensor_type) {
    if (!PyCapsule_CheckExact(capsule) && exchange_table((PyObject *)Py_TYPE(capsule)))
        return Py_NewRef(capsule);
    PyErr_Clear();
    const fsdpc_dl_exchange *table = exchange_table(tensor_type);
    if (!table)
        return PyErr_Format(PyExc_TypeError, "%R has no DLPack exchange table", tensor_type);
    fsdpc_dl_managed *managed = PyCapsule_GetPointer(capsule, CAPSULE);
    void *tensor = NULL;
    if (managed && PyCapsule_SetName(capsule, "used_" CAPSULE) == 0) // ownership moves here
        table->managed_tensor_to_py_object_no_sync(managed, &tensor);
    return tensor;
}

// ---- Out, as views

static PyObject *tuple_of(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (value)
            PyTuple_SET_ITEM(tuple, i, value);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *view_as(PyObject *bytes, fsdpc_dtype dtype) {
    PyObject *torch = PyImport_ImportModule("torch");
    PyObject *type = torch ? PyObject_GetAttrString(torch, fsdpc_dtype_name(dtype)) : NULL;
    Py_XDECREF(torch);
    return type ? PyObject_CallMethod(bytes, "view", "N", type) : NULL;
}

PyObject *fsdpc_py_cut(fsdpc_py_cutter *self, const fsdpc_view *view) {
    PyObject *whole = fsdpc_py_tensor_of(self->buffer);
    if (!whole)
        return fsdpc_py_export(self->buffer, self->device, view);
    if (!self->typed || self->dtype != view->dtype)
        Py_XSETREF(self->typed, view_as(whole, self->dtype = view->dtype));
    if (!self->typed)
        return NULL;
    int64_t strides[FSDPC_MAX_DIMS];
    bool empty = find_strides(view, strides);
    long long offset = empty ? 0 : (char *)view->data - (char *)self->buffer->memory.data;
    return PyObject_CallMethod(self->typed, "as_strided", "NNL", tuple_of(view->shape, view->ndim),
                               tuple_of(strides, view->ndim),
                               offset / fsdpc_dtype_size(view->dtype));
}
