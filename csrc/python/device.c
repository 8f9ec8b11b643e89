// _C.Device: a device, with the optimizer's kernels, and the others for tests and benchmarks.
#include "python/binding.h"

#include <dlfcn.h>

#include "cpu/cpu.h"

// Torch's own threads, as many as torch.get_num_threads(). It loads their runtime globally.
static fsdpc_workers torchs_workers(void) {
    fsdpc_workers workers;
    *(void **)&workers.count = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    *(void **)&workers.run = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    bool found = workers.count && workers.run;
    return found && PyDict_GetItemString(PyImport_GetModuleDict(), "torch") ? workers
                                                                            : (fsdpc_workers){0};
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *variant;
    const fsdpc_device *device;
    fsdpc_error error;
    if (!PyArg_ParseTuple(args, "z", &variant) ||
        !fsdpc_py_ok(fsdpc_cpu_open(variant, torchs_workers(), &device, &error), &error))
        return NULL;
    fsdpc_py_device *self = (fsdpc_py_device *)type->tp_alloc(type, 0);
    if (self)
        self->device = device;
    else
        device->close(device);
    return (PyObject *)self;
}

static void destroy(PyObject *self) {
    const fsdpc_device *device = ((fsdpc_py_device *)self)->device;
    if (device && device->close)
        device->close(device);
    Py_XDECREF(((fsdpc_py_device *)self)->lent);
    Py_TYPE(self)->tp_free(self);
}

static bool casts(fsdpc_dtype from, fsdpc_dtype to) {
    if (!fsdpc_dtype_casts(from, to))
        PyErr_Format(PyExc_ValueError, "cannot cast %s to %s", fsdpc_dtype_name(from),
                     fsdpc_dtype_name(to));
    return fsdpc_dtype_casts(from, to);
}

static bool borrow_source(fsdpc_py_device *self, PyObject *tensor, const fsdpc_view *to,
                          fsdpc_view *from) {
    return fsdpc_py_borrow(tensor, self->device, "the", "source", from) &&
           fsdpc_py_expect(from, FSDPC_NO_DTYPE, to->shape, to->ndim, "the", "source");
}

static PyObject *convert(fsdpc_py_device *self, PyObject *args) {
    PyObject *target, *source;
    fsdpc_view to, from;
    if (!PyArg_ParseTuple(args, "OO", &target, &source) ||
        !fsdpc_py_borrow(target, self->device, "the", "target", &to) ||
        !borrow_source(self, source, &to, &from) ||
        (from.dtype != to.dtype && !casts(from.dtype, to.dtype)))
        return NULL;
    fsdpc_copy copy = {to.data, from.data, to.dtype, from.dtype, to.numel, .repeat = {0}};
    fsdpc_error error;
    fsdpc_status status;
    FSDPC_PY_UNLOCKED(self->device, status = self->device->pack(self->device, &copy, 1, &error));
    return fsdpc_py_none_if(fsdpc_py_ok(status, &error));
}

static PyObject *sum(fsdpc_py_device *self, PyObject *args) {
    PyObject *target, *sources;
    fsdpc_dtype reduce;
    double divisor;
    int accumulate;
    fsdpc_view to;
    if (!PyArg_ParseTuple(args, "OO!O&dp", &target, &PyTuple_Type, &sources, fsdpc_py_dtype,
                          &reduce, &divisor, &accumulate) ||
        !fsdpc_py_borrow(target, self->device, "the", "target", &to) || !casts(reduce, to.dtype))
        return NULL;
    int count = (int)PyTuple_GET_SIZE(sources);
    if (count > self->device->max_terms)
        return PyErr_Format(PyExc_ValueError, "this device sums at most %d sources",
                            self->device->max_terms);
    fsdpc_term *terms = fsdpc_py_array(count, sizeof *terms);
    bool ok = terms != NULL;
    for (int t = 0; ok && t < count; t++) {
        fsdpc_view from;
        ok = borrow_source(self, PyTuple_GET_ITEM(sources, t), &to, &from) &&
             casts(from.dtype, reduce);
        if (ok)
            terms[t] = (fsdpc_term){from.data, from.dtype};
    }
    if (ok) {
        fsdpc_sum job = {to.data,    terms,   count,    to.dtype,     reduce,
                         accumulate, divisor, to.numel, .repeat = {0}};
        fsdpc_error error;
        fsdpc_status status;
        FSDPC_PY_UNLOCKED(self->device, status = self->device->sum(self->device, &job, 1, &error));
        ok = fsdpc_py_ok(status, &error);
    }
    PyMem_Free(terms);
    return fsdpc_py_none_if(ok);
}

// ---- The optimizer's kernels

// Borrows a tensor that holds one number.
static void *borrow_number(fsdpc_py_device *self, PyObject *tensor, fsdpc_dtype dtype,
                           const char *name) {
    fsdpc_view view;
    bool ok = fsdpc_py_borrow_values(tensor, self->device, "the", name, &view) &&
              fsdpc_py_expect(&view, dtype, NULL, 0, "the", name);
    return ok ? view.data : NULL;
}

static bool read_number(fsdpc_py_device *self, PyObject *object, const char *name,
                        fsdpc_number *number) {
    if (!PyFloat_Check(object))
        return (number->at = borrow_number(self, object, FSDPC_F64, name)) != NULL;
    number->value = PyFloat_AS_DOUBLE(object);
    return true;
}

// The kernels see a complex number as two real ones.
static bool borrow_reals(fsdpc_py_device *self, PyObject *tensor, const char *name,
                         fsdpc_view *view) {
    return fsdpc_py_borrow_values(tensor, self->device, "the", name, view) &&
           casts(view->dtype, view->dtype);
}

enum { PARAM, GRAD, MEAN, SQUARE, PEAK, STEP, PLACE, COLUMNS };
enum { WARM_ROWS = 8 };

// The dtypes that the kernels take beside the parameter's, nearest to those that were found.
static void choose_dtypes(fsdpc_dtype param, fsdpc_dtype *grad, fsdpc_dtype *moments) {
    if (param == FSDPC_BF16 || param == FSDPC_F16) {
        *moments = *moments == FSDPC_F32 ? FSDPC_F32 : FSDPC_BF16;
        *grad = *grad == FSDPC_F32 || *moments == FSDPC_F32 ? FSDPC_F32 : param;
    } else {
        *grad = *moments = param == FSDPC_C32 ? FSDPC_C64 : param;
    }
}

static bool read_place(PyObject *object, int parts, fsdpc_place *place) {
    unsigned parameter, first, gap; // "I" takes any integer, modulo 2^32
    long long width;
    if (!PyArg_Parse(object, "(IILI)", &parameter, &first, &width, &gap))
        return false;
    if (gap != 0 && (width <= 0 || width > INT64_MAX / 2)) {
        PyErr_Format(PyExc_ValueError, "rows with gaps cannot be %lld wide", width);
        return false;
    }
    *place = (fsdpc_place){parameter, first * parts, gap * parts, gap ? width * parts : 0};
    return true;
}

static bool borrow_run(fsdpc_py_device *self, PyObject *const *columns, Py_ssize_t i,
                       fsdpc_adamw_run *run) {
    static const char *const names[] = {"parameter", "gradient", "exp_avg", "exp_avg_sq",
                                        "max_exp_avg_sq"};
    const int arrays = PyTuple_GET_SIZE(columns[PEAK]) > 0 ? PEAK + 1 : PEAK;
    fsdpc_view views[PEAK + 1];
    const fsdpc_view *param = &views[PARAM];
    if (!borrow_reals(self, PyTuple_GET_ITEM(columns[PARAM], i), names[PARAM], &views[PARAM]))
        return false;
    for (int c = GRAD; c < arrays; c++)
        if (!fsdpc_py_borrow_values(PyTuple_GET_ITEM(columns[c], i), self->device, "the", names[c],
                                    &views[c]))
            return false;
    fsdpc_dtype grad = views[GRAD].dtype, moments = views[MEAN].dtype;
    choose_dtypes(param->dtype, &grad, &moments);
    for (int c = GRAD; c < arrays; c++)
        if (!fsdpc_py_expect(&views[c], c == GRAD ? grad : moments, param->shape, param->ndim,
                             "the", names[c]))
            return false;
    const int parts = fsdpc_dtype_parts(param->dtype);
    *run = (fsdpc_adamw_run){
        .param = param->data,
        .grad = views[GRAD].data,
        .mean = views[MEAN].data,
        .square = views[SQUARE].data,
        .peak = arrays > PEAK ? views[PEAK].data : NULL,
        .step = borrow_number(self, PyTuple_GET_ITEM(columns[STEP], i), FSDPC_F32, "step"),
        .count = param->numel * parts,
        .dtype = fsdpc_dtypes[param->dtype].part,
        .grad_dtype = fsdpc_dtypes[grad].part,
        .moment_dtype = fsdpc_dtypes[moments].part,
        .place = {.parameter = (uint32_t)i},
    };
    return run->step && (PyTuple_GET_SIZE(columns[PLACE]) == 0 ||
                         read_place(PyTuple_GET_ITEM(columns[PLACE], i), parts, &run->place));
}

static PyObject *adamw(fsdpc_py_device *self, PyObject *args) {
    PyObject *columns[COLUMNS], *lr, *beta1, *beta2, *skip;
    fsdpc_adamw settings = {0};
    int maximize;
    if (!PyArg_ParseTuple(args, "OOOOOOOOOOddpO", &columns[PARAM], &columns[GRAD], &columns[MEAN],
                          &columns[SQUARE], &columns[PEAK], &columns[STEP], &columns[PLACE], &lr,
                          &beta1, &beta2, &settings.eps, &settings.weight_decay, &maximize,
                          &skip) ||
        !read_number(self, lr, "learning rate", &settings.lr) ||
        !read_number(self, beta1, "first beta", &settings.beta1) ||
        !read_number(self, beta2, "second beta", &settings.beta2) ||
        !read_number(self, skip, "order to skip", &settings.skip))
        return NULL;
    settings.maximize = maximize;
    Py_ssize_t count = 0;
    for (int c = 0; c < COLUMNS; c++) {
        if (!PyTuple_Check(columns[c]))
            return PyErr_Format(PyExc_TypeError, "the tensors must come in tuples");
        Py_ssize_t size = PyTuple_GET_SIZE(columns[c]);
        count = c == PARAM ? size : count;
        if (size != count && ((c != PEAK && c != PLACE) || size != 0))
            return PyErr_Format(PyExc_ValueError, "each parameter needs one tensor of each kind");
    }
    fsdpc_adamw_run *runs = fsdpc_py_array(count, sizeof *runs);
    bool ok = runs != NULL;
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        for (int c = 0; c <= STEP && i % WARM_ROWS == 0; c++)
            if (PyTuple_GET_SIZE(columns[c]) > 0)
                fsdpc_py_warm(&PyTuple_GET_ITEM(columns[c], i), Py_MIN(WARM_ROWS, count - i));
        ok = borrow_run(self, columns, i, &runs[i]);
    }
    if (ok) {
        fsdpc_error error;
        fsdpc_status status;
        FSDPC_PY_UNLOCKED(self->device, status = self->device->adamw(self->device, &settings, runs,
                                                                     (int)count, &error));
        ok = fsdpc_py_ok(status, &error);
    }
    PyMem_Free(runs);
    return fsdpc_py_none_if(ok);
}

static PyObject *list_of(const double *values, int count) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *value = PyFloat_FromDouble(values[i]);
        if (value)
            PyList_SET_ITEM(list, i, value);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *squares(fsdpc_py_device *self, PyObject *args) {
    PyObject *tensors;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &tensors))
        return NULL;
    if (!self->device->squares)
        Py_RETURN_NONE;
    int count = (int)PyTuple_GET_SIZE(tensors);
    fsdpc_term *terms = fsdpc_py_array(count, sizeof *terms);
    int64_t *counts = fsdpc_py_array(count, sizeof *counts);
    double *totals = fsdpc_py_array(count, sizeof *totals);
    bool ok = terms && counts && totals;
    for (int i = 0; ok && i < count; i++) {
        fsdpc_view view;
        if ((ok = borrow_reals(self, PyTuple_GET_ITEM(tensors, i), "tensor", &view))) {
            terms[i] = (fsdpc_term){view.data, fsdpc_dtypes[view.dtype].part};
            counts[i] = view.numel * fsdpc_dtype_parts(view.dtype);
        }
    }
    if (ok)
        FSDPC_PY_UNLOCKED(self->device,
                          self->device->squares(self->device, terms, counts, totals, count));
    PyObject *result = ok ? list_of(totals, count) : NULL;
    PyMem_Free(terms);
    PyMem_Free(counts);
    PyMem_Free(totals);
    return result;
}

// ---- The type

static PyObject *get_name(PyObject *self, void *unused) {
    return PyUnicode_FromString(((fsdpc_py_device *)self)->device->name);
}

static PyObject *get_max_terms(PyObject *self, void *unused) {
    return PyLong_FromLong(((fsdpc_py_device *)self)->device->max_terms);
}

static PyMethodDef methods[] = {
    FSDPC_PY_METHOD(convert, METH_VARARGS),
    FSDPC_PY_METHOD(sum, METH_VARARGS),
    FSDPC_PY_METHOD(adamw, METH_VARARGS),
    FSDPC_PY_METHOD(squares, METH_VARARGS),
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "name", .get = get_name},
    {.name = "max_terms", .get = get_max_terms},
    {0},
};

PyTypeObject fsdpc_py_device_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Device",
    .tp_basicsize = sizeof(fsdpc_py_device),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_methods = methods,
    .tp_getset = properties,
};
