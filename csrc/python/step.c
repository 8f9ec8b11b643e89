// _C.Unit and _C.Model, whose methods report events to core/step.h, and _C.Latch.
//
// The step holds plain pointers. A model keeps its units, and a unit every member that it has ever
// had. A model that a unit leaves, or that serves for another, is kept until no event is running.
#include "python/step.h"

#include <structmember.h>

typedef struct py_unit {
    PyObject ob_base;
    fsdpc_unit unit;
    PyObject *model, *members, *ahead[2];
    PyObject *everyone; // a set
    PyObject *calls;    // a list, with an object for each open call
} py_unit;

typedef struct py_model {
    PyObject ob_base;
    fsdpc_model model;
    PyObject *units;    // a tuple
    PyObject *reached;  // a list that has the tokens of the open visits
    PyObject *backward; // None, or a weak reference to what will report the running one's end
} py_model;

#define UNIT(object) (&((py_unit *)(object))->unit)
#define MODEL(object) (&((py_model *)(object))->model)

static PyObject *object_of(const fsdpc_unit *unit) {
    return (PyObject *)((char *)unit - offsetof(py_unit, unit));
}

static py_model *owner_of(const fsdpc_model *model) {
    return (py_model *)((char *)model - offsetof(py_model, model));
}

// ---- Running an event

static int running;
static PyObject *kept_models; // a set, or NULL

static bool keep_while_running(PyObject *model) {
    return (kept_models || (kept_models = PySet_New(NULL))) && PySet_Add(kept_models, model) == 0;
}

static bool is_set_up(PyObject *self) {
    bool ok = true;
    if (PyObject_TypeCheck(self, &fsdpc_py_unit_type))
        ok = UNIT(self)->model;
    else if (PyObject_TypeCheck(self, &fsdpc_py_member_type))
        ok = ((py_member *)self)->member.gatherer && ((py_member *)self)->member.reducer;
    if (!ok)
        PyErr_Format(PyExc_RuntimeError, "this %s is not set up", Py_TYPE(self)->tp_name);
    return ok;
}

static PyObject *report_outside(const char *name, PyObject *self, PyObject *const *args,
                                Py_ssize_t count) {
    PyObject *all[5] = {PyObject_GetAttrString(self, name)};
    for (Py_ssize_t i = 0; i < count; i++)
        all[i + 1] = args[i];
    PyObject *result = all[0] ? PyObject_Vectorcall(fsdpc_py_torch.outside_transforms, all,
                                                    (size_t)count + 1, NULL)
                              : NULL;
    Py_XDECREF(all[0]);
    return result;
}

static bool read_circumstances(fsdpc_event *event) {
    PyObject *backward = PyObject_CallNoArgs(fsdpc_py_torch.current_backward);
    event->host = &fsdpc_py_host;
    event->in_backward = backward && PyLong_AsLong(backward) != -1;
    int records = fsdpc_py_done(backward)
                      ? fsdpc_py_truth(PyObject_CallNoArgs(fsdpc_py_torch.is_grad_enabled))
                      : -1;
    event->records = records > 0;
    return records >= 0;
}

PyObject *fsdpc_py_report(const char *name, fsdpc_py_handler *handler, Py_ssize_t wanted,
                          PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != wanted)
        return PyErr_Format(PyExc_TypeError, "%s takes %zd arguments", name, wanted);
    int transformed = fsdpc_py_truth(PyObject_CallNoArgs(fsdpc_py_torch.transforms_are_active));
    if (transformed)
        return transformed < 0 ? NULL : report_outside(name, self, args, count);
    fsdpc_event event;
    if (!is_set_up(self) || !read_circumstances(&event))
        return NULL;
    PyObject *result = Py_NewRef(Py_None);
    running++;
    fsdpc_status status = handler(self, args, &event, &result);
    if (--running == 0)
        Py_CLEAR(kept_models);
    if (status == FSDPC_HOST || !fsdpc_py_ok(status, &event.error))
        Py_CLEAR(result);
    return result;
}

fsdpc_status fsdpc_py_prepare(fsdpc_unit *unit, fsdpc_operation purpose) {
    return fsdpc_py_status(fsdpc_py_done(PyObject_CallMethod(
        (PyObject *)owner_of(unit->model), "prepare", "Oi", object_of(unit), (int)purpose)));
}

fsdpc_status fsdpc_py_conclude(fsdpc_model *model) {
    return fsdpc_py_status(
        fsdpc_py_done(PyObject_CallMethod((PyObject *)owner_of(model), "conclude", NULL)));
}

fsdpc_status fsdpc_py_join(fsdpc_model *model) {
    py_model *self = owner_of(model);
    int joined = self->backward && PyWeakref_CheckRef(self->backward)
                     ? fsdpc_py_truth(PyObject_CallNoArgs(self->backward))
                     : 0;
    return fsdpc_py_status(
        joined > 0 ||
        (!joined && fsdpc_py_done(PyObject_CallMethod((PyObject *)self, "join_backward", NULL))));
}

fsdpc_status fsdpc_py_volunteer(fsdpc_model *asker, fsdpc_unit *unit,
                                const fsdpc_request *request) {
    return fsdpc_py_status(fsdpc_py_done(
        PyObject_CallMethod((PyObject *)owner_of(unit->model), "volunteer", "ON", owner_of(asker),
                            PyBool_FromLong(request->operation == FSDPC_REDUCE))));
}

// ---- A unit's events

// Drops the objects of the calls that the step has closed.
static void trim_calls(fsdpc_unit *unit) {
    PyObject *calls = ((py_unit *)object_of(unit))->calls;
    PyList_SetSlice(calls, unit->calls, PY_SSIZE_T_MAX, NULL);
}

FSDPC_PY_EVENT(enter, 1) {
    fsdpc_entry entry;
    FSDPC_TRY(fsdpc_approach(UNIT(self), event));
    trim_calls(UNIT(self));
    FSDPC_TRY(fsdpc_py_status(PyList_Append(((py_unit *)self)->calls, args[0]) == 0));
    FSDPC_TRY(fsdpc_enter_forward(UNIT(self), &entry, event));
    Py_SETREF(*result, PyLong_FromLong(entry));
    return FSDPC_OK;
}

static bool read_number(PyObject *object, PyObject *name, long long *number) {
    PyObject *found = name ? PyObject_GetAttr(object, name) : Py_NewRef(object);
    *number = found ? PyLong_AsLongLong(found) : -1;
    return fsdpc_py_done(found) && (*number != -1 || !PyErr_Occurred());
}

FSDPC_PY_EVENT(leave, 1) {
    PyObject *calls = ((py_unit *)self)->calls;
    Py_ssize_t last = PyList_GET_SIZE(calls) - 1;
    long long module, outcome;
    if (last < 0)
        return FSDPC_OK;
    if (!read_number(args[0], NULL, &module) ||
        !read_number(PyList_GET_ITEM(calls, last), NAME(outcome), &outcome) ||
        PySequence_DelItem(calls, last) != 0)
        return FSDPC_HOST;
    return fsdpc_leave_forward(UNIT(self), (int)module, (fsdpc_outcome)outcome, event);
}

FSDPC_PY_EVENT(pass_over, 1) {
    long long module;
    FSDPC_TRY(fsdpc_py_status(read_number(args[0], NULL, &module)));
    fsdpc_pass_over(UNIT(self), (int)module);
    return FSDPC_OK;
}

static bool read_visit(PyObject *self, PyObject *token, fsdpc_visit *visit) {
    long long began, inputs = 0;
    bool ok = read_number(token, NAME(began), &began) && read_number(token, NAME(inputs), &inputs);
    *visit = (fsdpc_visit){UNIT(self), began, inputs != 0, token};
    return ok;
}

FSDPC_PY_EVENT(reach_output, 2) {
    fsdpc_visit visit;
    long long time;
    if (!read_visit(self, args[0], &visit) || !read_number(args[1], NULL, &time))
        return FSDPC_HOST;
    if (visit.unit->count)
        fsdpc_py_keep_heap(
            (py_bucket *)((py_member *)PyTuple_GET_ITEM(((py_unit *)self)->members, 0))
                ->objects[CORE]);
    fsdpc_model *model = visit.unit->model;
    fsdpc_status status = fsdpc_reach_output(visit, time, event);
    if (PyList_Append(owner_of(model)->reached, args[0]) == 0)
        return status;
    model->visits.count = 0;
    return FSDPC_HOST;
}

FSDPC_PY_EVENT(reach_input, 1) {
    fsdpc_visit visit;
    return read_visit(self, args[0], &visit) ? fsdpc_reach_input(visit, event) : FSDPC_HOST;
}

FSDPC_PY_EVENT(reach_parameter, 0) { return fsdpc_reach_parameter(UNIT(self), event); }
FSDPC_PY_EVENT(reach_use, 0) { return fsdpc_reach_use(UNIT(self), event); }
FSDPC_PY_EVENT(start_unshard, 0) { return fsdpc_start_unshard(UNIT(self), event); }
FSDPC_PY_EVENT(finish_unshard, 0) { return fsdpc_finish_unshard(UNIT(self), event); }
FSDPC_PY_EVENT(reshard, 0) { return fsdpc_reshard_unit(UNIT(self), event); }
FSDPC_PY_EVENT(begin_half, 0) { return fsdpc_begin_half(UNIT(self), event); }
FSDPC_PY_EVENT(end_half, 1) { return fsdpc_end_half(UNIT(self), args[0] == Py_True, event); }
FSDPC_PY_EVENT(start_sync, 0) { return fsdpc_sync(UNIT(self), event); }

FSDPC_PY_EVENT(await_forward, 1) {
    for (int i = 0; i < UNIT(self)->count; i++)
        if (PyTuple_GET_ITEM(((py_unit *)self)->members, i) == args[0])
            return fsdpc_await_forward(UNIT(self), UNIT(self)->members[i], event);
    return FSDPC_OK;
}

FSDPC_PY_EVENT(begin_backward, 0) {
    fsdpc_begin_backward(UNIT(self));
    return FSDPC_OK;
}

FSDPC_PY_EVENT(resume, 0) {
    fsdpc_resume(UNIT(self));
    trim_calls(UNIT(self));
    return FSDPC_OK;
}

// ---- A unit's attributes

// An array of the structures that lie at `offset` in a tuple's items, for PyMem_Free.
static void *parts_of(PyObject *tuple, PyTypeObject *type, size_t offset) {
    bool ok = tuple && PyTuple_Check(tuple);
    for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(tuple); i++)
        ok = PyObject_TypeCheck(PyTuple_GET_ITEM(tuple, i), type);
    if (!ok)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of %s", type->tp_name);
    void **parts = fsdpc_py_array(PyTuple_GET_SIZE(tuple), sizeof *parts);
    for (Py_ssize_t i = 0; parts && i < PyTuple_GET_SIZE(tuple); i++)
        parts[i] = (char *)PyTuple_GET_ITEM(tuple, i) + offset;
    return parts;
}

static bool read_units(PyObject *tuple, fsdpc_units *units) {
    units->at = parts_of(tuple, &fsdpc_py_unit_type, offsetof(py_unit, unit));
    units->count = units->at ? (int)PyTuple_GET_SIZE(tuple) : 0;
    return units->at;
}

static bool are_set_up(PyObject *tuple) {
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(tuple); i++)
        ok = is_set_up(PyTuple_GET_ITEM(tuple, i));
    return ok;
}

static bool keep_for_life(py_unit *self, PyObject *tuple) {
    return fsdpc_py_done(PyObject_CallMethod(self->everyone, "update", "(O)", tuple));
}

static PyObject *get_tuple(PyObject *self, void *offset) {
    PyObject *tuple = *(PyObject **)((char *)self + (size_t)offset);
    return tuple ? Py_NewRef(tuple) : PyTuple_New(0);
}

static int set_members(PyObject *object, PyObject *tuple, void *unused) {
    py_unit *self = (py_unit *)object;
    fsdpc_member **members = parts_of(tuple, &fsdpc_py_member_type, offsetof(py_member, member));
    if (!members || !are_set_up(tuple) || !keep_for_life(self, tuple))
        return PyMem_Free(members), -1;
    PyMem_Free(self->unit.members);
    self->unit.members = members;
    self->unit.count = (int)PyTuple_GET_SIZE(tuple);
    Py_XSETREF(self->members, Py_NewRef(tuple));
    return 0;
}

static int set_ahead(PyObject *object, PyObject *tuple, void *offset) {
    py_unit *self = (py_unit *)object;
    int direction = (size_t)offset != offsetof(py_unit, ahead);
    fsdpc_units units;
    const fsdpc_model *model = self->unit.model;
    bool in_use = self->ahead[direction] && (running || (model && model->prefetched.count));
    if (!read_units(tuple, &units) || (in_use && !keep_for_life(self, self->ahead[direction])))
        return PyMem_Free(units.at), -1;
    PyMem_Free(self->unit.ahead[direction].at);
    self->unit.ahead[direction] = units;
    Py_XSETREF(self->ahead[direction], Py_NewRef(tuple));
    return 0;
}

static PyObject *has_copy(PyObject *self, void *unused) {
    return PyBool_FromLong(fsdpc_has_copy(UNIT(self)));
}

static PyObject *in_backward(PyObject *self, void *unused) {
    return PyBool_FromLong(UNIT(self)->model && fsdpc_is_in_backward(UNIT(self)));
}

static PyObject *stays_gathered(PyObject *self, void *unused) {
    const fsdpc_unit *unit = UNIT(self);
    return PyBool_FromLong(unit->count && fsdpc_stays_gathered(unit, unit->members[0]));
}

static PyObject *create_unit(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    py_unit *self = fsdpc_py_has_torch() ? (py_unit *)type->tp_alloc(type, 0) : NULL;
    if (self && !((self->everyone = PySet_New(NULL)) && (self->calls = PyList_New(0))))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int init_unit(PyObject *self, PyObject *args, PyObject *keywords) {
    int modules;
    bool *called =
        PyArg_ParseTuple(args, "i", &modules) ? fsdpc_py_array(modules, sizeof *called) : NULL;
    if (!called)
        return -1;
    PyMem_Free(UNIT(self)->called);
    UNIT(self)->called = called;
    UNIT(self)->modules = modules;
    return 0;
}

static int traverse_unit(PyObject *object, visitproc visit, void *arg) {
    py_unit *self = (py_unit *)object;
    PyObject *held[] = {self->model,    self->members,  self->ahead[0],
                        self->ahead[1], self->everyone, self->calls};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        Py_VISIT(held[i]);
    return 0;
}

static int clear_unit(PyObject *object) {
    py_unit *self = (py_unit *)object;
    fsdpc_unit_clear(&self->unit);
    PyMem_Free(self->unit.members);
    PyMem_Free(self->unit.ahead[0].at);
    PyMem_Free(self->unit.ahead[1].at);
    PyMem_Free(self->unit.called);
    self->unit = (fsdpc_unit){0};
    PyObject **held[] = {&self->model,    &self->members,  &self->ahead[0],
                         &self->ahead[1], &self->everyone, &self->calls};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        Py_CLEAR(*held[i]);
    return 0;
}

#define EVENT(name) FSDPC_PY_METHOD(name, METH_FASTCALL)

static PyMethodDef unit_methods[] = {
    EVENT(enter),
    EVENT(leave),
    EVENT(pass_over),
    EVENT(reach_output),
    EVENT(reach_input),
    EVENT(reach_parameter),
    EVENT(reach_use),
    EVENT(start_unshard),
    EVENT(finish_unshard),
    EVENT(reshard),
    EVENT(begin_half),
    EVENT(end_half),
    EVENT(start_sync),
    EVENT(begin_backward),
    EVENT(resume),
    EVENT(await_forward),
    {0},
};

static PyMemberDef unit_members[] = {
    {"model", T_OBJECT_EX, offsetof(py_unit, model), READONLY, NULL},
    {"calls", T_OBJECT_EX, offsetof(py_unit, calls), READONLY, NULL},
    {"steps", T_UINT, offsetof(py_unit, unit.steps), 0, NULL},
    {"undone", T_UINT, offsetof(py_unit, unit.undone), 0, NULL},
    FSDPC_PY_FLAG(encloses, py_unit, unit.encloses),
    FSDPC_PY_FLAG(is_root, py_unit, unit.root),
    FSDPC_PY_FLAG(reshard_after_backward, py_unit, unit.reshard_after_backward),
    FSDPC_PY_FLAG(gathers_in_backward, py_unit, unit.gathers_in_backward),
    FSDPC_PY_FLAG(is_guessed, py_unit, unit.guessed),
    FSDPC_PY_FLAG(is_hooked, py_unit, unit.hooked),
    FSDPC_PY_FLAG(is_visited, py_unit, unit.visited),
    FSDPC_PY_FLAG(is_suspended, py_unit, unit.suspended),
    {0},
};

static PyGetSetDef unit_properties[] = {
    {"buckets", get_tuple, set_members, NULL, (void *)offsetof(py_unit, members)},
    {"forward_prefetch", get_tuple, set_ahead, NULL, (void *)offsetof(py_unit, ahead[0])},
    {"backward_prefetch", get_tuple, set_ahead, NULL, (void *)offsetof(py_unit, ahead[1])},
    {.name = "has_copy", .get = has_copy},
    {.name = "in_backward", .get = in_backward},
    {.name = "stays_gathered", .get = stays_gathered},
    {0},
};

PyTypeObject fsdpc_py_unit_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Unit",
    .tp_basicsize = sizeof(py_unit),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = create_unit,
    .tp_init = init_unit,
    .tp_dealloc = fsdpc_py_clear_and_free,
    .tp_traverse = traverse_unit,
    .tp_clear = clear_unit,
    .tp_methods = unit_methods,
    .tp_members = unit_members,
    .tp_getset = unit_properties,
};

// ---- A model

static void trim_visits(PyObject *self) {
    if (MODEL(self)->visits.count == 0)
        PyList_SetSlice(((py_model *)self)->reached, 0, PY_SSIZE_T_MAX, NULL);
}

FSDPC_PY_EVENT(forget_calls, 0) {
    fsdpc_model *model = MODEL(self);
    fsdpc_status status = fsdpc_forget_calls(model, event);
    for (int i = 0; i < model->units.count; i++)
        trim_calls(model->units.at[i]);
    return status;
}

FSDPC_PY_EVENT(start_last_reductions, 2) {
    fsdpc_units units;
    bool ok = read_units(args[0], &units) && are_set_up(args[0]);
    fsdpc_status status =
        ok ? fsdpc_end_backward(MODEL(self), units, args[1] == Py_True, event) : FSDPC_HOST;
    PyMem_Free(units.at);
    trim_visits(self);
    return status;
}

fsdpc_status fsdpc_py_search(fsdpc_model *model, fsdpc_search *search) {
    PyObject *everyone = PyObject_CallMethod((PyObject *)owner_of(model), "all_units", NULL);
    fsdpc_units units = {0};
    bool ok = everyone && read_units(everyone, &units) && are_set_up(everyone);
    if (ok)
        fsdpc_search_in(units, search);
    ok = ok && (!search->unit || keep_while_running((PyObject *)owner_of(search->unit->model)));
    PyMem_Free(units.at);
    Py_XDECREF(everyone);
    return fsdpc_py_status(ok);
}

static fsdpc_status with_units(PyObject *tuple, fsdpc_status (*run)(fsdpc_units, fsdpc_event *),
                               fsdpc_event *event) {
    fsdpc_units units;
    fsdpc_status status =
        read_units(tuple, &units) && are_set_up(tuple) ? run(units, event) : FSDPC_HOST;
    PyMem_Free(units.at);
    return status;
}

FSDPC_PY_EVENT(await_shards, 1) { return with_units(args[0], fsdpc_await_shards, event); }
FSDPC_PY_EVENT(await_replicas, 1) { return with_units(args[0], fsdpc_await_replicas, event); }
FSDPC_PY_EVENT(await_join, 1) { return with_units(args[0], fsdpc_await_join, event); }

FSDPC_PY_EVENT(fall_behind, 0) {
    fsdpc_fall_behind(MODEL(self));
    return FSDPC_OK;
}

FSDPC_PY_EVENT(finish_reductions, 0) { return fsdpc_finish_reductions(MODEL(self), event); }

FSDPC_PY_EVENT(abandon, 3) {
    fsdpc_units units;
    fsdpc_status status =
        read_units(args[0], &units)
            ? fsdpc_abandon(MODEL(self), units, args[1] == Py_True, args[2] == Py_True, event)
            : FSDPC_HOST;
    PyMem_Free(units.at);
    trim_visits(self);
    return status;
}

static PyObject *enlist(PyObject *self, PyObject *unused) {
    fsdpc_model *model = MODEL(self);
    for (int i = 0; i < model->units.count; i++) {
        py_unit *unit = (py_unit *)object_of(model->units.at[i]);
        if (unit->model == self)
            continue;
        if (running && unit->model && !keep_while_running(unit->model))
            return NULL;
        fsdpc_unit_join(&unit->unit, model, i);
        Py_XSETREF(unit->model, Py_NewRef(self));
    }
    Py_RETURN_NONE;
}

static PyObject *lead(PyObject *self, void *unused) {
    return Py_NewRef(MODEL(self)->lead ? object_of(MODEL(self)->lead) : Py_None);
}

static PyObject *visits(PyObject *self, void *unused) {
    const fsdpc_model *model = MODEL(self);
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < model->visits.count; i++)
        if (PyList_Append(list, model->visits.at[i].token) != 0)
            Py_CLEAR(list);
    return list;
}

static PyObject *create_model(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *units;
    py_model *self = fsdpc_py_has_torch() && PyArg_ParseTuple(args, "O", &units)
                         ? (py_model *)type->tp_alloc(type, 0)
                         : NULL;
    if (self) {
        self->units = Py_NewRef(units);
        if (!read_units(units, &self->model.units) || !(self->reached = PyList_New(0)))
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static int traverse_model(PyObject *object, visitproc visit, void *arg) {
    py_model *self = (py_model *)object;
    Py_VISIT(self->units);
    Py_VISIT(self->reached);
    Py_VISIT(self->backward);
    return 0;
}

static int clear_model(PyObject *object) {
    py_model *self = (py_model *)object;
    PyMem_Free(self->model.units.at);
    fsdpc_model_clear(&self->model);
    Py_CLEAR(self->units);
    Py_CLEAR(self->reached);
    Py_CLEAR(self->backward);
    return 0;
}

static PyMethodDef model_methods[] = {
    EVENT(forget_calls),
    EVENT(start_last_reductions),
    EVENT(finish_reductions),
    EVENT(await_shards),
    EVENT(await_replicas),
    EVENT(await_join),
    EVENT(fall_behind),
    EVENT(abandon),
    FSDPC_PY_METHOD(enlist, METH_NOARGS),
    {0},
};

static PyMemberDef model_members[] = {
    {"units", T_OBJECT_EX, offsetof(py_model, units), READONLY, NULL},
    {"backward", T_OBJECT, offsetof(py_model, backward), 0, NULL},
    {"open_reductions", T_INT, offsetof(py_model, model.limit), 0, NULL},
    FSDPC_PY_FLAG(is_selective, py_model, model.is_selective),
    FSDPC_PY_FLAG(has_unsynced, py_model, model.unsynced),
    {0},
};

PyTypeObject fsdpc_py_model_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Model",
    .tp_basicsize = sizeof(py_model),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = create_model,
    .tp_dealloc = fsdpc_py_clear_and_free,
    .tp_traverse = traverse_model,
    .tp_clear = clear_model,
    .tp_methods = model_methods,
    .tp_members = model_members,
    .tp_getset =
        (PyGetSetDef[]){{.name = "lead", .get = lead}, {.name = "visits", .get = visits}, {0}},
};

// ---- A latch: the hook of a unit's gathered parameters, for gradients that pass no mark. Autograd
// calls it for every parameter at every step, and the unit nearly always expects that.

typedef struct latch {
    PyObject ob_base;
    vectorcallfunc call;
    PyObject *unit; // a weak reference, since a graph may outlive its model
} latch;

static PyObject *call_latch(PyObject *self, PyObject *const *args, size_t count,
                            PyObject *keywords) {
    PyObject *unit = PyObject_CallNoArgs(((latch *)self)->unit);
    if (unit && unit != Py_None)
        Py_SETREF(unit,
                  UNIT(unit)->expecting ? Py_NewRef(Py_None) : reach_parameter(unit, NULL, 0));
    return unit;
}

static PyObject *create_latch(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *unit;
    latch *self = PyArg_ParseTuple(args, "O!", &fsdpc_py_unit_type, &unit)
                      ? (latch *)type->tp_alloc(type, 0)
                      : NULL;
    if (self) {
        self->call = call_latch;
        if (!(self->unit = PyWeakref_NewRef(unit, NULL)))
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void destroy_latch(PyObject *self) {
    Py_XDECREF(((latch *)self)->unit);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject fsdpc_py_latch_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Latch",
    .tp_basicsize = sizeof(latch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = create_latch,
    .tp_dealloc = destroy_latch,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(latch, call),
};
