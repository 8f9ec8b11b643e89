// _C.Bucket: checks the tensors that Python hands to core/bucket.h, and exports its results.
#include "python/bucket.h"

#include <structmember.h>

#include "python/c10d.h"
#include "python/heap.h"

// A bucket may work on each of its comms, and no other thread may meanwhile.
static bool claim(py_bucket *self) {
    for (int g = 0; g < COMMS; g++)
        if (self->comms[g] && !fsdpc_py_claim(&self->comms[g]->busy)) {
            while (g-- > 0)
                if (self->comms[g])
                    self->comms[g]->busy = false;
            return false;
        }
    return true;
}

static void unclaim(py_bucket *self) {
    for (int g = 0; g < COMMS; g++)
        if (self->comms[g])
            self->comms[g]->busy = false;
}

// Comes before a call that may launch. The root has only a few of those in a step.
static bool brief(py_bucket *self) {
    for (int g = 0; g < COMMS; g++)
        if (self->comms[g] && !fsdpc_py_brief(self->comms[g], self->bucket.settings.root))
            return false;
    return true;
}

// Buckets that were dropped with a job open while a call was at work on their comm: by a signal
// handler, a collection or another thread. The job cannot be ended until that call has returned.
// The list holds a reference to each.
static py_bucket *orphans;

// Ending a job may call the bucket's collectives, so it comes before the collector takes those
// apart.
static void end_jobs(PyObject *object) {
    py_bucket *self = (py_bucket *)object;
    fsdpc_bucket *bucket = &self->bucket;
    if (!fsdpc_bucket_is_gathering(bucket) && !fsdpc_bucket_is_reducing(bucket))
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (claim(self)) {
        fsdpc_error ignored;
        fsdpc_bucket_release(bucket, &ignored);
        PyErr_Clear();
        fsdpc_bucket_reset(bucket, false, &ignored);
        unclaim(self);
    } else {
        self->next_orphan = orphans;
        orphans = (py_bucket *)Py_NewRef(object);
    }
    PyErr_Restore(type, value, traceback);
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
    py_bucket *self = (py_bucket *)object;
    for (int g = 0; g < COMMS; g++)
        Py_VISIT(self->comms[g]);
    Py_VISIT(self->gathered);
    Py_VISIT(self->gradients);
    return fsdpc_py_c10d_traverse(self->bucket.transport, visit, arg);
}

static void destroy(PyObject *object) {
    py_bucket *self = (py_bucket *)object;
    if (PyObject_CallFinalizerFromDealloc(object) != 0)
        return;
    PyObject_GC_UnTrack(object);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    fsdpc_bucket_clear(&self->bucket);
    PyErr_Restore(type, value, traceback);
    Py_XDECREF(self->gradients);
    Py_XDECREF(self->gathered);
    Py_XDECREF(self->family);
    for (int g = 0; g < COMMS; g++)
        Py_XDECREF(self->comms[g]);
    if (self->keeps_heap) // a model that goes on training takes what it needs again
        fsdpc_heap_let_go();
    Py_TYPE(object)->tp_free(object);
}

static bool conclude(py_bucket *self, fsdpc_status status, const fsdpc_error *error) {
    unclaim(self);
    py_bucket *waiting = orphans;
    for (orphans = NULL; waiting;) {
        py_bucket *orphan = waiting;
        waiting = orphan->next_orphan;
        end_jobs((PyObject *)orphan);
        Py_DECREF(orphan);
    }
    if (!self->bucket.reduction.plan)
        Py_CLEAR(self->gradients);
    if (!fsdpc_bucket_is_gathering(&self->bucket))
        Py_CLEAR(self->gathered);
    return fsdpc_py_ok(status, error);
}

// Both run a call into the core, which may use an fsdpc_error named `error`, and set `ok`. The
// first is for a short call, and the second lets go of the GIL.
#define CHANGE(self, ok, call)                                                                     \
    do {                                                                                           \
        fsdpc_error error;                                                                         \
        (ok) = claim(self) && conclude(self, call, &error);                                        \
    } while (0)

#define WORK(self, ok, call)                                                                       \
    do {                                                                                           \
        fsdpc_error error;                                                                         \
        fsdpc_status status_;                                                                      \
        if (((ok) = claim(self))) {                                                                \
            FSDPC_PY_UNLOCKED((self)->bucket.comm->device, status_ = (call));                      \
            (ok) = conclude(self, status_, &error);                                                \
        }                                                                                          \
    } while (0)

// ---- Setting up

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *comms[COMMS] = {NULL, Py_None, Py_None};
    const char *name;
    fsdpc_policy policy;
    if (!PyArg_ParseTuple(args, "O!sO&O&|OO", &fsdpc_py_comm_type, &comms[0], &name, fsdpc_py_dtype,
                          &policy.param, fsdpc_py_dtype, &policy.reduce, &comms[1], &comms[2]))
        return NULL;
    for (int g = 1; g < COMMS; g++)
        if (comms[g] != Py_None && !Py_IS_TYPE(comms[g], &fsdpc_py_comm_type))
            return PyErr_Format(PyExc_TypeError, "replicas and neighbours must be Comms or None");
    py_bucket *self = (py_bucket *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    fsdpc_comm *cores[COMMS] = {0};
    for (int g = 0; g < COMMS; g++)
        if (comms[g] != Py_None) {
            self->comms[g] = (fsdpc_py_comm *)Py_NewRef(comms[g]);
            cores[g] = &self->comms[g]->comm;
        }
    fsdpc_bucket_init(&self->bucket, cores[0], policy);
    fsdpc_error error;
    if (!fsdpc_py_ok(fsdpc_bucket_extend(&self->bucket, cores[1], cores[2], &error), &error) ||
        !fsdpc_py_ok(fsdpc_bucket_set_name(&self->bucket, name, 0, &error), &error) ||
        !fsdpc_py_ok(fsdpc_bucket_plan(&self->bucket, NULL, 0, &error), &error))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *set_collectives(py_bucket *self, PyObject *args) {
    const fsdpc_comm *comm = self->bucket.comm;
    PyObject *launch, *wait;
    int reduce_scatter;
    if (!PyArg_ParseTuple(args, "OOp", &launch, &wait, &reduce_scatter))
        return NULL;
    fsdpc_transport *transport = NULL;
    if (launch != Py_None && !(transport = fsdpc_py_c10d_transport(comm, launch, wait)))
        return NULL;
    if (transport && reduce_scatter) {
        transport->name = "c10d with a reduce-scatter";
        transport->reads_dtypes = false;
    }
    if (!claim(self)) {
        if (transport)
            transport->close(transport);
        return NULL;
    }
    fsdpc_error error;
    return fsdpc_py_none_if(
        conclude(self, fsdpc_bucket_set_transport(&self->bucket, transport, &error), &error));
}

// Gives what `family` points into, or NULL with an exception. See Number, in _units/roots.py.
static PyObject *read_family(PyObject *number, fsdpc_family *family) {
    PyObject *parts = PyObject_GetAttrString(number, "family"), *size;
    if (parts && PyArg_ParseTuple(parts, "yIY", &family->description, &family->signature, &size)) {
        family->size = (const uint32_t *)(void *)PyByteArray_AS_STRING(size);
        return parts;
    }
    Py_XDECREF(parts);
    return NULL;
}

static PyObject *set_name(py_bucket *self, PyObject *args) {
    const char *name;
    PyObject *number, *parts = NULL;
    unsigned model;
    fsdpc_family family = {0};
    fsdpc_bucket *bucket = &self->bucket;
    bool ok = PyArg_ParseTuple(args, "sO|I", &name, &number, &bucket->subject.units) &&
              PyArg_Parse(number, "I", &model) &&
              (PyLong_CheckExact(number) || (parts = read_family(number, &family)));
    if (ok)
        CHANGE(self, ok, fsdpc_bucket_set_name(bucket, name, model, &error));
    if (ok) {
        fsdpc_bucket *stages[COMMS] = {bucket, bucket->replicas, bucket->neighbours};
        for (int g = 0; g < COMMS; g++)
            if (stages[g])
                stages[g]->subject.family = family;
        Py_XSETREF(self->family, Py_XNewRef(parts));
    }
    Py_XDECREF(parts);
    return fsdpc_py_none_if(ok);
}

static PyObject *set_divisor(py_bucket *self, PyObject *args) {
    double divisor;
    bool ok = PyArg_ParseTuple(args, "d", &divisor);
    if (ok)
        CHANGE(self, ok, fsdpc_bucket_set_divisor(&self->bucket, divisor, &error));
    return fsdpc_py_none_if(ok);
}

static bool parse_spec(PyObject *item, fsdpc_spec *spec) {
    PyObject *shape;
    int trainable;
    if (!PyTuple_Check(item))
        return PyErr_Format(PyExc_TypeError, "a parameter's spec must be a tuple");
    if (!PyArg_ParseTuple(item, "sO!iO&O&p|O&", &spec->name, &PyTuple_Type, &shape, &spec->dim,
                          fsdpc_py_dtype, &spec->master, fsdpc_py_dtype, &spec->compute, &trainable,
                          fsdpc_py_dtype, &spec->grad))
        return false;
    spec->trainable = trainable;
    spec->ndim = (int)PyTuple_GET_SIZE(shape); // the core refuses too many
    for (int d = 0; d < spec->ndim && d < FSDPC_MAX_DIMS && !PyErr_Occurred(); d++)
        spec->shape[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, d));
    return !PyErr_Occurred();
}

static PyObject *describe_gathered(const fsdpc_plan *plan) {
    PyObject *places = PyList_New(plan->count);
    for (int i = 0; places && i < plan->count; i++) {
        const fsdpc_param *param = &plan->params[i];
        PyObject *place = Py_BuildValue("(Ls)", (long long)param->gathered_offset,
                                        fsdpc_dtype_name(param->compute));
        if (!place || PyList_SetItem(places, i, place) != 0)
            Py_CLEAR(places);
    }
    return Py_BuildValue("(LN)", (long long)plan->gathered_bytes, places);
}

static PyObject *plan(py_bucket *self, PyObject *args) {
    PyObject *items;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &items))
        return NULL;
    int count = (int)PyTuple_GET_SIZE(items);
    fsdpc_spec *specs = fsdpc_py_array(count, sizeof *specs);
    bool ok = specs != NULL;
    for (int i = 0; ok && i < count; i++)
        ok = parse_spec(PyTuple_GET_ITEM(items, i), &specs[i]);
    if (ok)
        WORK(self, ok, fsdpc_bucket_plan(&self->bucket, specs, count, &error));
    PyMem_Free(specs);
    return ok ? describe_gathered(self->bucket.plan) : NULL;
}

// ---- Shards

// A tuple, because unlike a list it keeps its tensors alive while the GIL is released.
static bool is_one_per_param(const py_bucket *self, PyObject *tensors) {
    bool ok = PyTuple_Check(tensors) && PyTuple_GET_SIZE(tensors) == self->bucket.plan->count;
    if (!ok)
        PyErr_Format(PyExc_TypeError, "%s: expected a tuple of %d tensors",
                     self->bucket.subject.name, self->bucket.plan->count);
    return ok;
}

// Borrows a tensor that must look like this rank's shard of parameter `i`.
static bool borrow_shard(const py_bucket *self, int i, PyObject *tensor, const char *role,
                         fsdpc_dtype dtype, void **data) {
    const fsdpc_spec *spec = &self->bucket.plan->params[i].spec;
    int64_t shape[FSDPC_MAX_DIMS];
    fsdpc_shard_shape(&self->bucket.plan->params[i], self->bucket.plan->rank, shape);
    fsdpc_view view;
    if (!fsdpc_py_borrow(tensor, self->bucket.comm->device, role, spec->name, &view))
        return false;
    *data = view.data;
    return fsdpc_py_expect(&view, dtype, shape, spec->ndim, role, spec->name);
}

static PyObject *export_shard(const py_bucket *self, int i, fsdpc_py_cutter *cutter, void *data,
                              fsdpc_dtype dtype) {
    const fsdpc_param *param = &self->bucket.plan->params[i];
    int64_t shape[FSDPC_MAX_DIMS];
    fsdpc_shard_shape(param, self->bucket.plan->rank, shape);
    fsdpc_view view = {data, dtype, param->spec.ndim, shape, 0};
    return fsdpc_py_cut(cutter, &view);
}

// Returns their addresses, for PyMem_Free.
static const void **borrow_shards(const py_bucket *self, PyObject *tensors) {
    int count = self->bucket.plan->count;
    void **shards = is_one_per_param(self, tensors) ? fsdpc_py_array(count, sizeof *shards) : NULL;
    for (int i = 0; shards && i < count; i++)
        if (!borrow_shard(self, i, PyTuple_GET_ITEM(tensors, i), "the shard of",
                          self->bucket.plan->params[i].spec.master, &shards[i])) {
            PyMem_Free(shards);
            shards = NULL;
        }
    return (const void **)shards;
}

static PyObject *adopt(py_bucket *self, PyObject *tensors) {
    fsdpc_bucket *bucket = &self->bucket;
    const void **shards = borrow_shards(self, tensors);
    bool ok = shards != NULL;
    if (ok)
        WORK(self, ok, fsdpc_bucket_adopt(bucket, shards, &error));
    PyMem_Free(shards);
    PyObject *capsules = ok ? PyList_New(bucket->plan->count) : NULL;
    fsdpc_py_cutter cutter = {.buffer = bucket->shards, .device = bucket->comm->device};
    for (int i = 0; capsules && i < bucket->plan->count; i++) {
        void *data = fsdpc_buffer_at(bucket->shards, bucket->plan->params[i].shard_offset);
        PyObject *capsule =
            export_shard(self, i, &cutter, data, bucket->plan->params[i].spec.master);
        if (!capsule || PyList_SetItem(capsules, i, capsule) != 0)
            Py_CLEAR(capsules);
    }
    return capsules;
}

bool fsdpc_py_holds(const py_bucket *self, PyObject *tensors) {
    const void **shards = borrow_shards(self, tensors);
    PyErr_Clear(); // a tensor that cannot be a shard is not held; adopting it will say why
    bool held = shards && fsdpc_bucket_holds(&self->bucket, shards);
    PyMem_Free(shards);
    return held;
}

static PyObject *holds(py_bucket *self, PyObject *tensors) {
    return PyBool_FromLong(fsdpc_py_holds(self, tensors));
}

// ---- Gathering

static int parse_purpose(PyObject *number, void *purpose) {
    long value = PyLong_AsLong(number);
    *(fsdpc_operation *)purpose = (fsdpc_operation)value;
    if (value < 0 || value > FSDPC_GATHER_FOR_USER)
        PyErr_SetString(PyExc_ValueError, "the purpose must be one of the GATHER_FOR constants");
    return !PyErr_Occurred();
}

static bool borrow_gathered(const py_bucket *self, PyObject *tensor, void **data) {
    const fsdpc_bucket *bucket = &self->bucket;
    const char *role = "the gathered copy of", *name = bucket->subject.name;
    fsdpc_view view;
    if (!fsdpc_py_borrow(tensor, bucket->comm->device, role, name, &view))
        return false;
    *data = view.data;
    return fsdpc_py_expect(&view, FSDPC_U8, &bucket->plan->gathered_bytes, 1, role, name);
}

static PyObject *prefetch(py_bucket *self, PyObject *args) {
    fsdpc_operation purpose;
    PyObject *tensor;
    int ahead = false;
    void *data = NULL;
    bool ok =
        PyArg_ParseTuple(args, "O&O|p", parse_purpose, &purpose, &tensor, &ahead) && brief(self);
    if (ok && fsdpc_bucket_gathers_in_place(&self->bucket, purpose))
        ok = borrow_gathered(self, tensor, &data);
    if (ok)
        WORK(self, ok, fsdpc_bucket_prefetch(&self->bucket, purpose, data, ahead, &error));
    if (ok && data && !self->gathered && fsdpc_bucket_is_gathering(&self->bucket))
        self->gathered = Py_NewRef(tensor);
    return fsdpc_py_none_if(ok);
}

static fsdpc_status gather_now(fsdpc_bucket *bucket, fsdpc_operation purpose, void *data,
                               fsdpc_error *error) {
    FSDPC_TRY(fsdpc_bucket_start_gather(bucket, purpose, data, error));
    return fsdpc_bucket_finish_gather(bucket, data, error);
}

// It runs for every bucket and step, so it takes an array: a format is slow to parse.
static PyObject *gather(py_bucket *self, PyObject *const *args, Py_ssize_t count) {
    fsdpc_operation purpose;
    void *data;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected two arguments");
    bool ok =
        parse_purpose(args[0], &purpose) && brief(self) && borrow_gathered(self, args[1], &data);
    if (ok)
        WORK(self, ok, gather_now(&self->bucket, purpose, data, &error));
    return fsdpc_py_none_if(ok);
}

// ---- Taking turns

bool fsdpc_py_vote(py_bucket *self, fsdpc_bucket *stage, fsdpc_turn *turn) {
    if (!claim(self))
        return false;
    fsdpc_error error;
    PyThreadState *thread = PyEval_SaveThread(); // a vote needs no stream
    fsdpc_status status = fsdpc_bucket_vote(stage, turn, &error);
    PyEval_RestoreThread(thread);
    return conclude(self, status, &error);
}

static PyObject *serve_gather(py_bucket *self, PyObject *number) {
    fsdpc_operation purpose;
    bool ok = parse_purpose(number, &purpose) && brief(self);
    if (ok)
        WORK(self, ok, fsdpc_bucket_serve_gather(&self->bucket, purpose, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *serve_replicas(py_bucket *self, PyObject *unused) {
    if (!self->bucket.replicas || !self->bucket.replicas->subject.granted[0])
        return PyErr_Format(PyExc_RuntimeError, "no rank has asked for this reduction");
    bool ok = brief(self);
    if (ok)
        WORK(self, ok, fsdpc_bucket_serve_replicas(&self->bucket, &error));
    return fsdpc_py_none_if(ok);
}

// ---- Reducing

void fsdpc_py_keep_heap(py_bucket *self) {
    if ((self->keeps_heap = !self->bucket.comm->device->stream))
        fsdpc_heap_keep();
}

static bool borrow_gradient(const py_bucket *self, int i, PyObject *tensor, fsdpc_term *term) {
    const fsdpc_spec *spec = &self->bucket.plan->params[i].spec;
    const char *role = "the gradient of";
    fsdpc_view view;
    if (!fsdpc_py_borrow(tensor, self->bucket.comm->device, role, spec->name, &view))
        return false;
    *term = (fsdpc_term){view.data, view.dtype};
    return fsdpc_py_expect(&view, FSDPC_NO_DTYPE, spec->shape, spec->ndim, role, spec->name);
}

static bool borrow_earlier(const py_bucket *self, int i, PyObject *tensor, fsdpc_term *term) {
    void *data = NULL;
    fsdpc_dtype dtype = self->bucket.plan->params[i].grad;
    bool ok = borrow_shard(self, i, tensor, "the sharded gradient of", dtype, &data);
    *term = (fsdpc_term){data, dtype};
    return ok;
}

// Borrows a tensor, or None, for each parameter. The result is for PyMem_Free.
static fsdpc_term *borrow_each(const py_bucket *self, PyObject *tensors,
                               bool (*borrow)(const py_bucket *, int, PyObject *, fsdpc_term *)) {
    int count = self->bucket.plan->count;
    fsdpc_term *terms =
        is_one_per_param(self, tensors) ? fsdpc_py_array(count, sizeof *terms) : NULL;
    for (int i = 0; terms && i < count; i++)
        if (PyTuple_GET_ITEM(tensors, i) != Py_None &&
            !borrow(self, i, PyTuple_GET_ITEM(tensors, i), &terms[i])) {
            PyMem_Free(terms);
            terms = NULL;
        }
    return terms;
}

// Appends (index, value) to a list, or clears the list. Takes over `value`, which may be NULL.
static void append_pair(PyObject **list, int index, PyObject *value) {
    PyObject *number = value ? PyLong_FromLong(index) : NULL;
    PyObject *pair = number ? PyTuple_Pack(2, number, value) : NULL;
    Py_XDECREF(number);
    Py_XDECREF(value);
    if (!pair || PyList_Append(*list, pair) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(pair);
}

static PyObject *start_reduction(py_bucket *self, PyObject *tensors) {
    fsdpc_bucket *bucket = &self->bucket;
    fsdpc_term *gradients = brief(self) ? borrow_each(self, tensors, borrow_gradient) : NULL;
    bool ok = gradients != NULL;
    if (ok)
        WORK(self, ok, fsdpc_bucket_start_reduction(bucket, gradients, &error));
    if (ok && bucket->reduction.plan && !bucket->reduction.flight)
        Py_XSETREF(self->gradients, Py_NewRef(tensors));
    fsdpc_py_keep_heap(self);
    PyMem_Free(gradients);
    return fsdpc_py_none_if(ok);
}

static PyObject *pass_to_replicas(py_bucket *self, PyObject *unused) {
    bool ok = brief(self);
    if (ok)
        WORK(self, ok, fsdpc_bucket_pass_to_replicas(&self->bucket, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *finish_reduction(py_bucket *self, PyObject *tensors) {
    fsdpc_bucket *bucket = &self->bucket;
    fsdpc_term *earlier = borrow_each(self, tensors, borrow_earlier);
    fsdpc_reduction job = fsdpc_bucket_last_stage(bucket)->reduction;
    fsdpc_buffer *fresh = NULL;
    bool ok = earlier != NULL;
    if (ok)
        WORK(self, ok, fsdpc_bucket_finish_reduction(bucket, earlier, &fresh, &error));
    fsdpc_py_keep_heap(self);
    PyObject *list = ok ? PyList_New(0) : NULL;
    fsdpc_py_cutter cutter = {.buffer = fresh, .device = bucket->comm->device};
    for (int i = 0; list && i < bucket->plan->count; i++) {
        const fsdpc_gradient *entry = &job.gradients[i];
        if (entry->reduced)
            append_pair(&list, i,
                        entry->accumulate ? Py_NewRef(Py_None)
                                          : export_shard(self, i, &cutter, entry->shard,
                                                         fsdpc_result_dtype(&job, i)));
    }
    Py_XDECREF(cutter.typed);
    fsdpc_buffer_release(fresh);
    PyMem_Free(earlier);
    return list;
}

static PyObject *release(py_bucket *self, PyObject *unused) {
    bool ok;
    if (fsdpc_bucket_is_gathering(&self->bucket))
        WORK(self, ok, fsdpc_bucket_release(&self->bucket, &error));
    else // nothing to wait for
        CHANGE(self, ok, fsdpc_bucket_release(&self->bucket, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *release_to_neighbours(py_bucket *self, PyObject *tensor) {
    if (!self->bucket.neighbours || !self->bucket.gathered)
        return release(self, NULL);
    void *data;
    bool ok = borrow_gathered(self, tensor, &data);
    if (ok)
        WORK(self, ok, fsdpc_bucket_release_to_neighbours(&self->bucket, data, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *reset(py_bucket *self, PyObject *args) {
    int also_unsynced;
    bool ok = PyArg_ParseTuple(args, "p", &also_unsynced);
    if (ok)
        WORK(self, ok, fsdpc_bucket_reset(&self->bucket, also_unsynced, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *drop_unsynced(py_bucket *self, PyObject *args) {
    int index;
    bool ok = PyArg_ParseTuple(args, "i", &index) && claim(self);
    if (ok) {
        if (index >= 0 && !fsdpc_bucket_is_reducing(&self->bucket))
            fsdpc_bucket_drop_unsynced(&self->bucket, index);
        unclaim(self);
    }
    return fsdpc_py_none_if(ok);
}

static PyObject *forget_arrivals(py_bucket *self, PyObject *unused) {
    for (int i = 0; i < self->bucket.plan->count; i++)
        self->bucket.gradients->tallies[i].arrivals = 0;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    FSDPC_PY_METHOD(set_name, METH_VARARGS),
    FSDPC_PY_METHOD(set_divisor, METH_VARARGS),
    FSDPC_PY_METHOD(set_collectives, METH_VARARGS),
    FSDPC_PY_METHOD(plan, METH_VARARGS),
    FSDPC_PY_METHOD(adopt, METH_O),
    FSDPC_PY_METHOD(holds, METH_O),
    FSDPC_PY_METHOD(prefetch, METH_VARARGS),
    FSDPC_PY_METHOD(gather, METH_FASTCALL),
    FSDPC_PY_METHOD(serve_gather, METH_O),
    FSDPC_PY_METHOD(serve_replicas, METH_NOARGS),
    FSDPC_PY_METHOD(start_reduction, METH_O),
    FSDPC_PY_METHOD(pass_to_replicas, METH_NOARGS),
    FSDPC_PY_METHOD(finish_reduction, METH_O),
    FSDPC_PY_METHOD(release, METH_NOARGS),
    FSDPC_PY_METHOD(release_to_neighbours, METH_O),
    FSDPC_PY_METHOD(reset, METH_VARARGS),
    FSDPC_PY_METHOD(drop_unsynced, METH_VARARGS),
    FSDPC_PY_METHOD(forget_arrivals, METH_NOARGS),
    {0},
};

#define SETTING(name) {#name, T_BOOL, offsetof(py_bucket, bucket.settings.name), 0, NULL}

static PyMemberDef members[] = {
    {"steps", T_UINT, offsetof(py_bucket, bucket.subject.steps), 0, NULL},
    {"undone", T_UINT, offsetof(py_bucket, bucket.subject.undone), 0, NULL},
    SETTING(sync),
    SETTING(all_reduce),
    SETTING(root),
    SETTING(unfinished),
    SETTING(transient),
    {0},
};

PyTypeObject fsdpc_py_bucket_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Bucket",
    .tp_basicsize = sizeof(py_bucket),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_finalize = end_jobs,
    .tp_traverse = traverse,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = fsdpc_py_bucket_properties,
};
