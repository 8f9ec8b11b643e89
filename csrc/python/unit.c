// _C.Unit: checks the tensors that Python hands to core/unit.h, and exports its results.
#include "python/unit.h"

#include <structmember.h>

#include "python/c10d.h"
#include "python/heap.h"

// A unit may work on each of its groups, and no other thread may meanwhile.
static bool claim(py_unit *self) {
    for (int g = 0; g < GROUPS; g++)
        if (self->groups[g] && !fsdpc_py_claim(&self->groups[g]->busy)) {
            while (g-- > 0)
                if (self->groups[g])
                    self->groups[g]->busy = false;
            return false;
        }
    return true;
}

static void unclaim(py_unit *self) {
    for (int g = 0; g < GROUPS; g++)
        if (self->groups[g])
            self->groups[g]->busy = false;
}

// Comes before a call that may launch. The root has only a few of those in a step.
static bool brief(py_unit *self) {
    for (int g = 0; g < GROUPS; g++)
        if (self->groups[g] && !fsdpc_py_brief(self->groups[g], self->unit.settings.root))
            return false;
    return true;
}

// Units that were dropped with a job open while a call was at work on their group: by a signal
// handler, a collection or another thread. The job cannot be ended until that call has returned.
// The list holds a reference to each.
static py_unit *orphans;

// Ending a job may call the unit's collectives, so it comes before the collector takes those apart.
static void end_jobs(PyObject *object) {
    py_unit *self = (py_unit *)object;
    fsdpc_unit *unit = &self->unit;
    if (!fsdpc_unit_is_gathering(unit) && !unit->reduction.plan &&
        !fsdpc_unit_last_stage(unit)->reduction.plan)
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (claim(self)) {
        fsdpc_error ignored;
        fsdpc_unit_release(unit, &ignored);
        PyErr_Clear();
        fsdpc_unit_reset(unit, false, &ignored);
        unclaim(self);
    } else {
        self->next_orphan = orphans;
        orphans = (py_unit *)Py_NewRef(object);
    }
    PyErr_Restore(type, value, traceback);
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
    py_unit *self = (py_unit *)object;
    for (int g = 0; g < GROUPS; g++)
        Py_VISIT(self->groups[g]);
    Py_VISIT(self->gathered);
    Py_VISIT(self->gradients);
    return fsdpc_py_c10d_traverse(self->unit.transport, visit, arg);
}

static void destroy(PyObject *object) {
    py_unit *self = (py_unit *)object;
    if (PyObject_CallFinalizerFromDealloc(object) != 0)
        return;
    PyObject_GC_UnTrack(object);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    fsdpc_unit_clear(&self->unit);
    PyErr_Restore(type, value, traceback);
    Py_XDECREF(self->gradients);
    Py_XDECREF(self->gathered);
    Py_XDECREF(self->family);
    for (int g = 0; g < GROUPS; g++)
        Py_XDECREF(self->groups[g]);
    if (self->keeps_heap) // a model that goes on training takes what it needs again
        fsdpc_heap_let_go();
    Py_TYPE(object)->tp_free(object);
}

static bool conclude(py_unit *self, fsdpc_status status, const fsdpc_error *error) {
    unclaim(self);
    py_unit *waiting = orphans;
    for (orphans = NULL; waiting;) {
        py_unit *orphan = waiting;
        waiting = orphan->next_orphan;
        end_jobs((PyObject *)orphan);
        Py_DECREF(orphan);
    }
    if (!self->unit.reduction.plan)
        Py_CLEAR(self->gradients);
    if (!fsdpc_unit_is_gathering(&self->unit))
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
            FSDPC_PY_UNLOCKED((self)->unit.group->device, status_ = (call));                       \
            (ok) = conclude(self, status_, &error);                                                \
        }                                                                                          \
    } while (0)

// ---- Setting up

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *groups[GROUPS] = {NULL, Py_None, Py_None};
    const char *name;
    fsdpc_policy policy;
    if (!PyArg_ParseTuple(args, "O!sO&O&|OO", &fsdpc_py_group_type, &groups[0], &name,
                          fsdpc_py_dtype, &policy.param, fsdpc_py_dtype, &policy.reduce, &groups[1],
                          &groups[2]))
        return NULL;
    for (int g = 1; g < GROUPS; g++)
        if (groups[g] != Py_None && !Py_IS_TYPE(groups[g], &fsdpc_py_group_type))
            return PyErr_Format(PyExc_TypeError, "replicas and neighbours must be Groups or None");
    py_unit *self = (py_unit *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    fsdpc_group *cores[GROUPS] = {0};
    for (int g = 0; g < GROUPS; g++)
        if (groups[g] != Py_None) {
            self->groups[g] = (fsdpc_py_group *)Py_NewRef(groups[g]);
            cores[g] = &self->groups[g]->group;
        }
    fsdpc_unit_init(&self->unit, cores[0], policy);
    fsdpc_error error;
    if (!fsdpc_py_ok(fsdpc_unit_extend(&self->unit, cores[1], cores[2], &error), &error) ||
        !fsdpc_py_ok(fsdpc_unit_set_name(&self->unit, name, 0, &error), &error) ||
        !fsdpc_py_ok(fsdpc_unit_plan(&self->unit, NULL, 0, &error), &error))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *set_collectives(py_unit *self, PyObject *args) {
    const fsdpc_group *group = self->unit.group;
    PyObject *launch, *wait;
    int reduce_scatter;
    if (!PyArg_ParseTuple(args, "OOp", &launch, &wait, &reduce_scatter))
        return NULL;
    fsdpc_transport *transport = NULL;
    if (launch != Py_None && !(transport = fsdpc_py_c10d_transport(group, launch, wait)))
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
        conclude(self, fsdpc_unit_set_transport(&self->unit, transport, &error), &error));
}

// Gives what `family` points into, or NULL with an exception. See Number, in _roots.py.
static PyObject *read_family(PyObject *number, fsdpc_family *family) {
    PyObject *parts = PyObject_GetAttrString(number, "family"), *size;
    if (parts && PyArg_ParseTuple(parts, "yIY", &family->description, &family->signature, &size)) {
        family->size = (const uint32_t *)(void *)PyByteArray_AS_STRING(size);
        return parts;
    }
    Py_XDECREF(parts);
    return NULL;
}

static PyObject *set_name(py_unit *self, PyObject *args) {
    const char *name;
    PyObject *number, *parts = NULL;
    unsigned model;
    fsdpc_family family = {0};
    fsdpc_unit *unit = &self->unit;
    bool ok = PyArg_ParseTuple(args, "sO|I", &name, &number, &unit->subject.units) &&
              PyArg_Parse(number, "I", &model) &&
              (PyLong_CheckExact(number) || (parts = read_family(number, &family)));
    if (ok)
        CHANGE(self, ok, fsdpc_unit_set_name(unit, name, model, &error));
    if (ok) {
        fsdpc_unit *stages[GROUPS] = {unit, unit->replicas, unit->neighbours};
        for (int g = 0; g < GROUPS; g++)
            if (stages[g])
                stages[g]->subject.family = family;
        Py_XSETREF(self->family, Py_XNewRef(parts));
    }
    Py_XDECREF(parts);
    return fsdpc_py_none_if(ok);
}

static PyObject *set_divisor(py_unit *self, PyObject *args) {
    double divisor;
    bool ok = PyArg_ParseTuple(args, "d", &divisor);
    if (ok)
        CHANGE(self, ok, fsdpc_unit_set_divisor(&self->unit, divisor, &error));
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

static PyObject *plan(py_unit *self, PyObject *args) {
    PyObject *items;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &items))
        return NULL;
    int count = (int)PyTuple_GET_SIZE(items);
    fsdpc_spec *specs = fsdpc_py_array(count, sizeof *specs);
    bool ok = specs != NULL;
    for (int i = 0; ok && i < count; i++)
        ok = parse_spec(PyTuple_GET_ITEM(items, i), &specs[i]);
    if (ok)
        WORK(self, ok, fsdpc_unit_plan(&self->unit, specs, count, &error));
    PyMem_Free(specs);
    return ok ? describe_gathered(self->unit.plan) : NULL;
}

// ---- Shards

// A tuple, because unlike a list it keeps its tensors alive while the GIL is released.
static bool is_one_per_param(const py_unit *self, PyObject *tensors) {
    bool ok = PyTuple_Check(tensors) && PyTuple_GET_SIZE(tensors) == self->unit.plan->count;
    if (!ok)
        PyErr_Format(PyExc_TypeError, "%s: expected a tuple of %d tensors", self->unit.subject.name,
                     self->unit.plan->count);
    return ok;
}

// Borrows a tensor that must look like this rank's shard of parameter `i`.
static bool borrow_shard(const py_unit *self, int i, PyObject *tensor, const char *role,
                         fsdpc_dtype dtype, void **data) {
    const fsdpc_spec *spec = &self->unit.plan->params[i].spec;
    int64_t shape[FSDPC_MAX_DIMS];
    fsdpc_shard_shape(&self->unit.plan->params[i], self->unit.plan->rank, shape);
    fsdpc_view view;
    if (!fsdpc_py_borrow(tensor, self->unit.group->device, role, spec->name, &view))
        return false;
    *data = view.data;
    return fsdpc_py_expect(&view, dtype, shape, spec->ndim, role, spec->name);
}

static PyObject *export_shard(const py_unit *self, int i, fsdpc_py_cutter *cutter, void *data,
                              fsdpc_dtype dtype) {
    const fsdpc_param *param = &self->unit.plan->params[i];
    int64_t shape[FSDPC_MAX_DIMS];
    fsdpc_shard_shape(param, self->unit.plan->rank, shape);
    fsdpc_view view = {data, dtype, param->spec.ndim, shape, 0};
    return fsdpc_py_cut(cutter, &view);
}

// Returns their addresses, for PyMem_Free.
static const void **borrow_shards(const py_unit *self, PyObject *tensors) {
    int count = self->unit.plan->count;
    void **shards = is_one_per_param(self, tensors) ? fsdpc_py_array(count, sizeof *shards) : NULL;
    for (int i = 0; shards && i < count; i++)
        if (!borrow_shard(self, i, PyTuple_GET_ITEM(tensors, i), "the shard of",
                          self->unit.plan->params[i].spec.master, &shards[i])) {
            PyMem_Free(shards);
            shards = NULL;
        }
    return (const void **)shards;
}

static PyObject *adopt(py_unit *self, PyObject *tensors) {
    fsdpc_unit *unit = &self->unit;
    const void **shards = borrow_shards(self, tensors);
    bool ok = shards != NULL;
    if (ok)
        WORK(self, ok, fsdpc_unit_adopt(unit, shards, &error));
    PyMem_Free(shards);
    PyObject *capsules = ok ? PyList_New(unit->plan->count) : NULL;
    fsdpc_py_cutter cutter = {.buffer = unit->shards, .device = unit->group->device};
    for (int i = 0; capsules && i < unit->plan->count; i++) {
        void *data = fsdpc_buffer_at(unit->shards, unit->plan->params[i].shard_offset);
        PyObject *capsule = export_shard(self, i, &cutter, data, unit->plan->params[i].spec.master);
        if (!capsule || PyList_SetItem(capsules, i, capsule) != 0)
            Py_CLEAR(capsules);
    }
    return capsules;
}

bool fsdpc_py_holds(const py_unit *self, PyObject *tensors) {
    const void **shards = borrow_shards(self, tensors);
    PyErr_Clear(); // a tensor that cannot be a shard is not held; adopting it will say why
    bool held = shards && fsdpc_unit_holds(&self->unit, shards);
    PyMem_Free(shards);
    return held;
}

static PyObject *holds(py_unit *self, PyObject *tensors) {
    return PyBool_FromLong(fsdpc_py_holds(self, tensors));
}

// ---- Forward

static int parse_purpose(PyObject *number, void *purpose) {
    long value = PyLong_AsLong(number);
    *(fsdpc_operation *)purpose = (fsdpc_operation)value;
    if (value < 0 || value > FSDPC_GATHER_FOR_USER)
        PyErr_SetString(PyExc_ValueError, "the purpose must be one of the GATHER_FOR constants");
    return !PyErr_Occurred();
}

static PyObject *needs_gather(py_unit *self, PyObject *number) {
    fsdpc_operation purpose;
    return parse_purpose(number, &purpose)
               ? PyBool_FromLong(fsdpc_unit_needs_gather(&self->unit, purpose))
               : NULL;
}

static bool borrow_gathered(const py_unit *self, PyObject *tensor, void **data) {
    const fsdpc_unit *unit = &self->unit;
    const char *role = "the gathered copy of", *name = unit->subject.name;
    fsdpc_view view;
    if (!fsdpc_py_borrow(tensor, unit->group->device, role, name, &view))
        return false;
    *data = view.data;
    return fsdpc_py_expect(&view, FSDPC_U8, &unit->plan->gathered_bytes, 1, role, name);
}

static PyObject *prefetch(py_unit *self, PyObject *args) {
    fsdpc_operation purpose;
    PyObject *tensor;
    const char *asker = NULL;
    void *data = NULL;
    bool ok =
        PyArg_ParseTuple(args, "O&O|z", parse_purpose, &purpose, &tensor, &asker) && brief(self);
    const fsdpc_unit *gatherer = ok ? fsdpc_unit_gatherer(&self->unit, purpose) : NULL;
    const fsdpc_transport *transport = ok ? fsdpc_unit_transport(gatherer) : NULL;
    if (transport && fsdpc_gathers_in_place(transport, gatherer->plan))
        ok = borrow_gathered(self, tensor, &data);
    if (ok)
        WORK(self, ok, fsdpc_unit_prefetch(&self->unit, purpose, data, asker, &error));
    if (ok && data && !self->gathered && fsdpc_unit_is_gathering(&self->unit))
        self->gathered = Py_NewRef(tensor);
    return fsdpc_py_none_if(ok);
}

static fsdpc_status gather_now(fsdpc_unit *unit, fsdpc_operation purpose, void *data,
                               fsdpc_error *error) {
    FSDPC_TRY(fsdpc_unit_start_gather(unit, purpose, data, error));
    return fsdpc_unit_finish_gather(unit, data, error);
}

// What runs for every unit and step takes its arguments as an array: a format is slow to parse.
static bool are_two(Py_ssize_t count) {
    if (count != 2)
        PyErr_SetString(PyExc_TypeError, "expected two arguments");
    return count == 2;
}

static PyObject *gather(py_unit *self, PyObject *const *args, Py_ssize_t count) {
    fsdpc_operation purpose;
    void *data;
    bool ok = are_two(count) && parse_purpose(args[0], &purpose) && brief(self) &&
              borrow_gathered(self, args[1], &data);
    if (ok)
        WORK(self, ok, gather_now(&self->unit, purpose, data, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *keep(py_unit *self, PyObject *unused) {
    fsdpc_unit_keep(&self->unit);
    Py_RETURN_NONE;
}

static PyObject *end_forward(py_unit *self, PyObject *number) {
    long forward = PyLong_AsLong(number);
    if (forward == -1 && PyErr_Occurred())
        return NULL;
    return PyBool_FromLong(fsdpc_unit_end_forward(&self->unit, (fsdpc_forward)forward));
}

// ---- Backward

// For the moments at which a step holds most: all its activations, or a unit's whole gradients.
static void keep_heap(py_unit *self) {
    if ((self->keeps_heap = !self->unit.group->device->stream))
        fsdpc_heap_keep();
}

static PyObject *begin_backward(py_unit *self, PyObject *unused) {
    keep_heap(self);
    fsdpc_unit_begin_backward(&self->unit);
    Py_RETURN_NONE;
}

static PyObject *expect_gradients(py_unit *self, PyObject *unused) {
    fsdpc_unit_expect_gradients(&self->unit);
    Py_RETURN_NONE;
}

static PyObject *owes_reduction(py_unit *self, PyObject *unused) {
    return PyBool_FromLong(fsdpc_unit_owes_reduction(&self->unit));
}

static bool borrow_gradient(const py_unit *self, int i, PyObject *tensor, fsdpc_term *term) {
    const fsdpc_spec *spec = &self->unit.plan->params[i].spec;
    const char *role = "the gradient of";
    fsdpc_view view;
    if (!fsdpc_py_borrow(tensor, self->unit.group->device, role, spec->name, &view))
        return false;
    *term = (fsdpc_term){view.data, view.dtype};
    return fsdpc_py_expect(&view, FSDPC_NO_DTYPE, spec->shape, spec->ndim, role, spec->name);
}

static bool borrow_earlier(const py_unit *self, int i, PyObject *tensor, fsdpc_term *term) {
    void *data = NULL;
    fsdpc_dtype dtype = self->unit.plan->params[i].grad;
    bool ok = borrow_shard(self, i, tensor, "the sharded gradient of", dtype, &data);
    *term = (fsdpc_term){data, dtype};
    return ok;
}

// Borrows a tensor, or None, for each parameter. The result is for PyMem_Free.
static fsdpc_term *borrow_each(const py_unit *self, PyObject *tensors,
                               bool (*borrow)(const py_unit *, int, PyObject *, fsdpc_term *)) {
    int count = self->unit.plan->count;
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

static PyObject *start_reduction(py_unit *self, PyObject *tensors) {
    fsdpc_unit *unit = &self->unit;
    fsdpc_term *gradients = brief(self) ? borrow_each(self, tensors, borrow_gradient) : NULL;
    bool ok = gradients != NULL;
    if (ok)
        WORK(self, ok, fsdpc_unit_start_reduction(unit, gradients, &error));
    if (ok && unit->reduction.plan && !unit->reduction.flight)
        Py_XSETREF(self->gradients, Py_NewRef(tensors));
    keep_heap(self);
    PyMem_Free(gradients);
    return fsdpc_py_none_if(ok);
}

static PyObject *pass_to_replicas(py_unit *self, PyObject *unused) {
    bool ok = brief(self);
    if (ok)
        WORK(self, ok, fsdpc_unit_pass_to_replicas(&self->unit, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *finish_reduction(py_unit *self, PyObject *tensors) {
    fsdpc_unit *unit = &self->unit;
    fsdpc_term *earlier = borrow_each(self, tensors, borrow_earlier);
    fsdpc_reduction job = fsdpc_unit_last_stage(unit)->reduction;
    fsdpc_buffer *fresh = NULL;
    bool ok = earlier != NULL;
    if (ok)
        WORK(self, ok, fsdpc_unit_finish_reduction(unit, earlier, &fresh, &error));
    keep_heap(self);
    PyObject *list = ok ? PyList_New(0) : NULL;
    fsdpc_py_cutter cutter = {.buffer = fresh, .device = unit->group->device};
    for (int i = 0; list && i < unit->plan->count; i++) {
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

static PyObject *end_backward(py_unit *self, PyObject *const *args, Py_ssize_t count) {
    int create_graph = are_two(count) ? PyObject_IsTrue(args[0]) : -1;
    int spent = create_graph < 0 ? -1 : PyObject_IsTrue(args[1]);
    if (spent < 0)
        return NULL;
    return PyBool_FromLong(fsdpc_unit_end_backward(&self->unit, create_graph, spent));
}

static PyObject *release(py_unit *self, PyObject *unused) {
    bool ok;
    if (fsdpc_unit_is_gathering(&self->unit))
        WORK(self, ok, fsdpc_unit_release(&self->unit, &error));
    else // nothing to wait for
        CHANGE(self, ok, fsdpc_unit_release(&self->unit, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *release_until_backward(py_unit *self, PyObject *tensor) {
    if (!self->unit.neighbours || !self->unit.gathered)
        return release(self, NULL);
    void *data;
    bool ok = borrow_gathered(self, tensor, &data);
    if (ok)
        WORK(self, ok, fsdpc_unit_release_until_backward(&self->unit, data, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *reset(py_unit *self, PyObject *args) {
    int also_unsynced;
    bool ok = PyArg_ParseTuple(args, "p", &also_unsynced);
    if (ok)
        WORK(self, ok, fsdpc_unit_reset(&self->unit, also_unsynced, &error));
    return fsdpc_py_none_if(ok);
}

static PyObject *forget_arrivals(py_unit *self, PyObject *unused) {
    for (int i = 0; i < self->unit.plan->count; i++)
        self->unit.gradients->tallies[i].arrivals = 0;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    FSDPC_PY_METHOD(set_name, METH_VARARGS),
    FSDPC_PY_METHOD(set_divisor, METH_VARARGS),
    FSDPC_PY_METHOD(set_collectives, METH_VARARGS),
    FSDPC_PY_METHOD(plan, METH_VARARGS),
    FSDPC_PY_METHOD(adopt, METH_O),
    FSDPC_PY_METHOD(holds, METH_O),
    FSDPC_PY_METHOD(needs_gather, METH_O),
    FSDPC_PY_METHOD(prefetch, METH_VARARGS),
    FSDPC_PY_METHOD(gather, METH_FASTCALL),
    FSDPC_PY_METHOD(keep, METH_NOARGS),
    FSDPC_PY_METHOD(end_forward, METH_O),
    FSDPC_PY_METHOD(begin_backward, METH_NOARGS),
    FSDPC_PY_METHOD(expect_gradients, METH_NOARGS),
    FSDPC_PY_METHOD(owes_reduction, METH_NOARGS),
    FSDPC_PY_METHOD(start_reduction, METH_O),
    FSDPC_PY_METHOD(pass_to_replicas, METH_NOARGS),
    FSDPC_PY_METHOD(finish_reduction, METH_O),
    FSDPC_PY_METHOD(end_backward, METH_FASTCALL),
    FSDPC_PY_METHOD(release, METH_NOARGS),
    FSDPC_PY_METHOD(release_until_backward, METH_O),
    FSDPC_PY_METHOD(reset, METH_VARARGS),
    FSDPC_PY_METHOD(forget_arrivals, METH_NOARGS),
    {0},
};

#define SETTING(name, type) {#name, type, offsetof(py_unit, unit.settings.name), 0, NULL}
_Static_assert(sizeof(fsdpc_reshard) == sizeof(int) && sizeof(bool) == sizeof(char),
               "the settings must have the sizes that Python's members assume");

static PyMemberDef members[] = {
    SETTING(reshard_after_forward, T_INT),
    SETTING(reshard_after_backward, T_BOOL),
    SETTING(sync, T_BOOL),
    SETTING(all_reduce, T_BOOL),
    SETTING(root, T_BOOL),
    SETTING(unfinished, T_BOOL),
    SETTING(transient, T_BOOL),
    {0},
};

PyTypeObject fsdpc_py_unit_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Unit",
    .tp_basicsize = sizeof(py_unit),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_finalize = end_jobs,
    .tp_traverse = traverse,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = fsdpc_py_unit_properties,
};
