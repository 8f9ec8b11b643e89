// _C.Member: the step's host for one bucket. What every step needs of torch is done here, and for
// the rest it calls the methods that _C.pyi leaves to a subclass.
//
// Any call into Python may replace the member's objects, so they are fetched afresh each time.
#include "python/step.h"

#include <structmember.h>

static py_member *owner_of(fsdpc_member *member) {
    return (py_member *)((char *)member - offsetof(py_member, member));
}

static PyObject *get(const py_member *self, int which) {
    return self->objects[which] ? self->objects[which] : Py_None;
}

#define ASK(object, method, ...)                                                                   \
    fsdpc_py_done(PyObject_CallMethod((PyObject *)(object), method, __VA_ARGS__))

// Whether an attribute of one of its objects is true, or -1.
static int has(const py_member *self, int which, PyObject *name) {
    return fsdpc_py_truth(PyObject_GetAttr(get(self, which), name));
}

// Calls a method of the shards' roster, with up to two arguments.
static PyObject *on_roster(const py_member *self, PyObject *method, PyObject *a, PyObject *b) {
    PyObject *roster = PyObject_GetAttr(get(self, SHARDS), NAME(roster));
    PyObject *result = roster ? fsdpc_py_call(method, roster, a, b, NULL) : NULL;
    Py_XDECREF(roster);
    return result;
}

// The same for those that take the leaves, and say which of them train.
static PyObject *on_leaves(const py_member *self, PyObject *method) {
    PyObject *trainable = PyObject_GetAttr(get(self, SHARDS), NAME(trainable));
    PyObject *result = trainable ? on_roster(self, method, get(self, LEAVES), trainable) : NULL;
    Py_XDECREF(trainable);
    return result;
}

// Calls a method of one of its _C.Buckets, under a label in torch's profile if one is being taken.
static PyObject *profiled(const py_member *self, const char *label, int which, PyObject *method,
                          PyObject *a, PyObject *b, PyObject *c) {
    int is_on =
        fsdpc_py_truth(PyObject_GetAttr(fsdpc_py_torch.profiler, NAME(_is_profiler_enabled)));
    if (is_on <= 0)
        return is_on ? NULL : fsdpc_py_call(method, get(self, which), a, b, c, NULL);
    PyObject *text = PyUnicode_FromString(label);
    PyObject *work = text ? PyObject_GetAttr(get(self, which), method) : NULL;
    PyObject *result = work
                           ? PyObject_CallFunctionObjArgs(fsdpc_py_torch.profiled, text,
                                                          get(self, UNIT_NAME), work, a, b, c, NULL)
                           : NULL;
    Py_XDECREF(work);
    Py_XDECREF(text);
    return result;
}

// ---- Gathering

// Autograd then refuses what it has saved of a leaf whose shard was written.
static int note_writes(const py_member *self) {
    PyObject *roster = PyObject_GetAttr(get(self, SHARDS), NAME(roster));
    PyObject *overtaken = roster ? CALL(roster, note_writes, get(self, LEAVES)) : NULL;
    int written = !overtaken ? -1 : overtaken != Py_None;
    if (written > 0)
        self->member.gatherer->subject.writes += fsdpc_py_moves_of(roster);
    Py_XDECREF(roster);
    if (written > 0 && PyObject_IsTrue(overtaken) > 0 &&
        !fsdpc_py_done(PyObject_CallOneArg(fsdpc_py_torch.increment_version, overtaken)))
        written = -1;
    Py_XDECREF(overtaken);
    return written;
}

static int is_unchanged(const py_member *self) {
    int same = self->member.connected ? has(self, SHARDS, NAME(is_settled)) : 0;
    if (same > 0)
        same = fsdpc_py_truth(on_roster(self, NAME(is_in_place), NULL, NULL));
    return same > 0 ? fsdpc_py_truth(on_roster(self, NAME(is_as_planned), get(self, CORE), NULL))
                    : same;
}

static bool set_outdated(const py_member *self, PyObject *flag) {
    return PyObject_SetAttr(get(self, SHARDS), NAME(is_outdated), flag) == 0;
}

static fsdpc_status refresh(fsdpc_member *member, bool *written) {
    py_member *self = owner_of(member);
    int noted = note_writes(self);
    if (noted < 0 || (noted && !set_outdated(self, Py_True)))
        return FSDPC_HOST;
    int same = is_unchanged(self);
    if (same < 0 || (!same && !ASK(self, "_follow_changes", NULL)))
        return FSDPC_HOST;
    int outdated = has(self, SHARDS, NAME(is_outdated));
    *written = outdated > 0;
    return fsdpc_py_status(outdated == 0 || (outdated > 0 && set_outdated(self, Py_False)));
}

static fsdpc_status answer(PyObject *object, const char *question, bool *found) {
    int truth = fsdpc_py_truth(PyObject_CallMethod(object, question, NULL));
    *found = truth > 0;
    return fsdpc_py_status(truth >= 0);
}

static fsdpc_status peek(fsdpc_member *member, bool *written) {
    return answer(get(owner_of(member), FRONT), "has_new_shards", written);
}

static fsdpc_status offer(fsdpc_member *member, bool starting) {
    py_member *self = owner_of(member);
    int settled = has(self, SHARDS, NAME(is_settled));
    return fsdpc_py_status(settled > 0 ||
                           (!settled && ASK(self, "_offer", "N", PyBool_FromLong(starting))));
}

static fsdpc_status connect(fsdpc_member *member) {
    return fsdpc_py_status(ASK(owner_of(member), "connect", NULL));
}

static fsdpc_status allocate(fsdpc_member *member) {
    PyObject *memory = Py_NewRef(get(owner_of(member), MEMORY));
    bool ok = fsdpc_py_done(fsdpc_py_allocate(memory, get(owner_of(member), SPARES)));
    Py_DECREF(memory);
    return fsdpc_py_status(ok);
}

static fsdpc_status launch(const py_member *self, const char *label, PyObject *method,
                           fsdpc_operation purpose, PyObject *ahead) {
    PyObject *flat = PyObject_GetAttr(get(self, MEMORY), NAME(flat));
    PyObject *number = flat ? PyLong_FromLong(purpose) : NULL;
    bool ok = number && fsdpc_py_done(profiled(self, label, CORE, method, number, flat, ahead));
    Py_XDECREF(number);
    Py_XDECREF(flat);
    return fsdpc_py_status(ok);
}

static fsdpc_status prefetch(fsdpc_member *member, fsdpc_operation purpose, bool ahead) {
    return launch(owner_of(member), "prefetch", NAME(prefetch), purpose,
                  ahead ? Py_True : Py_False);
}

static fsdpc_status gather(fsdpc_member *member, fsdpc_operation purpose) {
    return launch(owner_of(member), "gather", NAME(gather), purpose, NULL);
}

static fsdpc_status serve_gather(fsdpc_member *member, fsdpc_operation purpose) {
    PyObject *number = PyLong_FromLong(purpose);
    bool ok = number && fsdpc_py_done(profiled(owner_of(member), "serve", CORE, NAME(serve_gather),
                                               number, NULL, NULL));
    Py_XDECREF(number);
    return fsdpc_py_status(ok);
}

static fsdpc_status vote(fsdpc_member *member, fsdpc_bucket *bucket, fsdpc_turn *turn) {
    PyObject *owner = Py_NewRef(get(owner_of(member), bucket == member->gatherer ? CORE : REDUCER));
    bool ok = fsdpc_py_vote((py_bucket *)owner, bucket, turn);
    Py_DECREF(owner);
    return fsdpc_py_status(ok);
}

static fsdpc_status compare(fsdpc_member *member, bool *differ) {
    py_member *self = owner_of(member);
    int found = has(self, FRONT, NAME(exposed));
    if (found > 0)
        found = fsdpc_py_truth(PyObject_CallMethod(get(self, FRONT), "has_missed_writes", NULL));
    *differ = found > 0;
    return fsdpc_py_status(found >= 0);
}

// ---- What the modules hold. `face` changes before they get the copy, and after they give it back.

// Calls a method of the front if one of its attributes is true.
static bool tell_front_if(const py_member *self, PyObject *attribute, const char *method) {
    int found = has(self, FRONT, attribute);
    return found == 0 || (found > 0 && ASK(get(self, FRONT), method, NULL));
}

// A `.to()` in forward moves a leaf away from the storage.
static bool rebind(const py_member *self) {
    if (self->is_rebuilt)
        return true;
    PyObject *views = PyObject_GetAttr(get(self, MEMORY), NAME(views));
    bool ok = views && (fsdpc_py_same_memory(get(self, LEAVES), views) ||
                        ASK(get(self, MEMORY), "rebind", NULL));
    Py_XDECREF(views);
    return ok;
}

static PyObject *show_leaves(py_member *self, PyObject *unused) {
    if (!tell_front_if(self, NAME(was_lent), "unwatch") ||
        !fsdpc_py_done(on_leaves(self, NAME(ready))))
        return NULL;
    self->member.face = FSDPC_SHOWN;
    return on_roster(self, NAME(give_way), get(self, LEAVES), NULL);
}

static fsdpc_status show(fsdpc_member *member, fsdpc_operation purpose, bool fresh) {
    py_member *self = owner_of(member);
    if (self->is_rebuilt && fresh && !ASK(self, "_complete", NULL))
        return FSDPC_HOST;
    // Backward must find the leaves as forward left them.
    return fsdpc_py_status((purpose == FSDPC_GATHER_FOR_BACKWARD || rebind(self)) &&
                           fsdpc_py_done(show_leaves(self, NULL)));
}

static fsdpc_status lend(fsdpc_member *member, bool openly) {
    return fsdpc_py_status(ASK(get(owner_of(member), FRONT), "lend", "N", PyBool_FromLong(openly)));
}

static PyObject *show_shards(py_member *self, PyObject *unused) {
    fsdpc_face face = self->member.face;
    if (face == FSDPC_SHARDS)
        Py_RETURN_NONE;
    if (face != FSDPC_SHOWN && !ASK(get(self, FRONT), "end_loan", NULL))
        return NULL;
    PyObject *written = on_leaves(self, NAME(come_back));
    int found = -1;
    if (written && (face != FSDPC_SHOWN || tell_front_if(self, NAME(was_lent), "watch"))) {
        self->member.face = FSDPC_SHARDS;
        found = written != Py_None ? 1 : has(self, FRONT, NAME(touches));
    }
    bool ok = found == 0 || (found > 0 && ASK(get(self, FRONT), "keep_writes", "(O)", written));
    Py_XDECREF(written);
    return fsdpc_py_none_if(ok);
}

static fsdpc_status recall(fsdpc_member *member) {
    return fsdpc_py_status(fsdpc_py_done(show_shards(owner_of(member), NULL)));
}

// ---- Letting go

static bool release_bucket(const py_member *self, fsdpc_parting parting) {
    bool is_filled = get(self, MEMORY) != Py_None && self->member.gatherer->gathered;
    if (is_filled && parting == FSDPC_TO_NEIGHBOURS)
        return ASK(get(self, CORE), "release_to_neighbours", "(N)",
                   PyObject_GetAttr(get(self, MEMORY), NAME(flat)));
    // Pointing the leaves back frees any private copies.
    return (!is_filled || parting != FSDPC_FOR_GOOD || rebind(self)) &&
           fsdpc_py_done(CALL(get(self, CORE), release));
}

static bool free_copy(const py_member *self) {
    if (get(self, MEMORY) == Py_None || self->keeps_storage)
        return true;
    if (self->is_rebuilt)
        return ASK(self, "free_storage", NULL);
    PyObject *memory = Py_NewRef(get(self, MEMORY)), *name = Py_NewRef(get(self, UNIT_NAME));
    bool ok = fsdpc_py_done(fsdpc_py_free(memory, get(self, SPARES), name));
    Py_DECREF(name);
    Py_DECREF(memory);
    return ok;
}

static fsdpc_status release(fsdpc_member *member, fsdpc_parting parting) {
    py_member *self = owner_of(member);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return FSDPC_HOST; // after Ctrl-C, it must not wait for a peer
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    bool ok = tell_front_if(self, NAME(exposed), "forget_copy") && release_bucket(self, parting) &&
              free_copy(self);
    if (type)
        PyErr_Restore(type, value, traceback);
    return fsdpc_py_status(ok && !type);
}

// ---- Reducing

static int reduces_plainly(const py_member *self) {
    return self->is_plain && self->member.connected ? has(self, SHARDS, NAME(is_settled)) : 0;
}

static fsdpc_status has_gradients(fsdpc_member *member, bool *found) {
    return answer((PyObject *)owner_of(member), "_has_gradients", found);
}

static PyObject *no_gradients(const py_member *self) {
    PyObject *none = PyTuple_New(self->member.reducer->plan->count);
    for (Py_ssize_t i = 0; none && i < PyTuple_GET_SIZE(none); i++)
        PyTuple_SET_ITEM(none, i, Py_NewRef(Py_None));
    return none;
}

static fsdpc_status start_reduction(fsdpc_member *member, fsdpc_share share) {
    py_member *self = owner_of(member);
    bool create_graph = share == FSDPC_WITH_GRAPH;
    int plainly = create_graph ? 0 : reduces_plainly(self);
    member->reducer->settings.listens = !self->is_hookless || !self->is_plain;
    PyObject *gradients = plainly < 0              ? NULL
                          : share == FSDPC_NOTHING ? no_gradients(self)
                          : plainly ? on_roster(self, NAME(take_gradients), get(self, LEAVES), NULL)
                                    : Py_NewRef(Py_None);
    if (gradients && plainly)
        plainly = fsdpc_py_lie_plainly(gradients, fsdpc_py_torch.plain_types);
    bool ok =
        gradients && plainly >= 0 &&
        (plainly ? fsdpc_py_done(profiled(self, "start_reduction", REDUCER, NAME(start_reduction),
                                          gradients, NULL, NULL))
                 : ASK(self, "_start_reduction", "ON", gradients, PyBool_FromLong(create_graph)));
    Py_XDECREF(gradients);
    return fsdpc_py_status(ok);
}

// For shards that have no gradient yet. Gives those that have hooks.
static PyObject *deliver_first(const py_member *self) {
    PyObject *none = no_gradients(self);
    PyObject *reduced =
        none ? profiled(self, "reduce", REDUCER, NAME(finish_reduction), none, NULL, NULL) : NULL;
    PyObject *hooked = reduced ? on_roster(self, NAME(deliver), reduced, NULL) : NULL;
    Py_XDECREF(reduced);
    Py_XDECREF(none);
    return hooked;
}

static fsdpc_status start_replicas(fsdpc_member *member, bool serves) {
    py_member *self = owner_of(member);
    PyObject *method = serves ? NAME(serve_replicas) : NAME(pass_to_replicas);
    return fsdpc_py_status(
        self->is_plain ? fsdpc_py_done(profiled(self, "reduce", REDUCER, method, NULL, NULL, NULL))
                       : ASK(self, "_start_replicas", "N", PyBool_FromLong(serves)));
}

static fsdpc_status deliver(fsdpc_member *member) {
    py_member *self = owner_of(member);
    int plainly = reduces_plainly(self);
    int adds = plainly > 0 ? fsdpc_py_truth(on_roster(self, NAME(gradients), NULL, NULL)) : 0;
    PyObject *hooked = plainly < 0 || adds < 0 ? NULL
                       : plainly && !adds
                           ? deliver_first(self)
                           : PyObject_CallMethod((PyObject *)self, "_finish_reduction", NULL);
    bool ok = hooked &&
              PyList_SetSlice(get(self, DUE_HOOKS), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, hooked) == 0;
    self->is_hookless = ok && PyObject_Length(hooked) == 0;
    Py_XDECREF(hooked);
    return fsdpc_py_status(ok);
}

static fsdpc_status run_hooks(fsdpc_member *member) {
    py_member *self = owner_of(member);
    int due = self->is_plain ? PyObject_IsTrue(get(self, DUE_HOOKS)) : 1;
    return fsdpc_py_status(due == 0 || (due > 0 && ASK(self, "_run_hooks", NULL)));
}

static fsdpc_status discard(fsdpc_member *member, bool also_unsynced) {
    return fsdpc_py_status(ASK(owner_of(member), "_discard", "N", PyBool_FromLong(also_unsynced)));
}

static bool forgive(void) {
    bool can = PyErr_ExceptionMatches(PyExc_Exception);
    if (can)
        PyErr_Clear();
    return can;
}

const fsdpc_step_host fsdpc_py_host = {
    .refresh = refresh,
    .peek = peek,
    .connect = connect,
    .offer = offer,
    .allocate = allocate,
    .prefetch = prefetch,
    .gather = gather,
    .compare = compare,
    .show = show,
    .lend = lend,
    .recall = recall,
    .release = release,
    .has_gradients = has_gradients,
    .start_reduction = start_reduction,
    .start_replicas = start_replicas,
    .deliver = deliver,
    .run_hooks = run_hooks,
    .discard = discard,
    .vote = vote,
    .serve_gather = serve_gather,
    .search = fsdpc_py_search,
    .volunteer = fsdpc_py_volunteer,
    .forgive = forgive,
    .prepare = fsdpc_py_prepare,
    .conclude = fsdpc_py_conclude,
    .join = fsdpc_py_join,
};

// ---- The type

FSDPC_PY_EVENT(catch_up, 0) {
    return fsdpc_catch_up(&((py_member *)self)->member, FSDPC_GATHER_FOR_BACKWARD, event);
}

FSDPC_PY_EVENT(reshard, 1) {
    return fsdpc_drop_copy(&((py_member *)self)->member, args[0] == Py_True, event);
}

static PyObject *get_bucket(PyObject *self, void *which) {
    return Py_NewRef(get((py_member *)self, (int)(intptr_t)which));
}

static int set_bucket(PyObject *object, PyObject *value, void *closure) {
    py_member *self = (py_member *)object;
    intptr_t which = (intptr_t)closure;
    if (!value || !Py_IS_TYPE(value, &fsdpc_py_bucket_type))
        return PyErr_SetString(PyExc_TypeError, "expected a Bucket"), -1;
    *(which == CORE ? &self->member.gatherer : &self->member.reducer) =
        &((py_bucket *)value)->bucket;
    Py_XSETREF(self->objects[which], Py_NewRef(value));
    return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    return fsdpc_py_has_torch() ? type->tp_alloc(type, 0) : NULL;
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    for (int i = 0; i < MEMBER_OBJECTS; i++)
        Py_VISIT(((py_member *)self)->objects[i]);
    return 0;
}

static int clear(PyObject *object) {
    py_member *self = (py_member *)object;
    self->member.gatherer = self->member.reducer = NULL;
    for (int i = 0; i < MEMBER_OBJECTS; i++)
        Py_CLEAR(self->objects[i]);
    return 0;
}

#define OBJECT(name, which) {#name, T_OBJECT, offsetof(py_member, objects[which]), 0, NULL}
#define CHOICE(name) {#name, T_INT, offsetof(py_member, member.name), 0, NULL}
_Static_assert(sizeof(fsdpc_face) == sizeof(int) && sizeof(bool) == sizeof(char),
               "the fields must have the sizes that Python's members assume");

static PyMemberDef members[] = {
    OBJECT(shards, SHARDS),
    OBJECT(front, FRONT),
    OBJECT(memory, MEMORY),
    OBJECT(leaves, LEAVES),
    OBJECT(spares, SPARES),
    OBJECT(due_hooks, DUE_HOOKS),
    OBJECT(name, UNIT_NAME),
    CHOICE(reshard_after_forward),
    CHOICE(face),
    CHOICE(uses),
    FSDPC_PY_FLAG(is_connected, py_member, member.connected),
    FSDPC_PY_FLAG(is_guessed, py_member, member.guessed),
    FSDPC_PY_FLAG(was_swapped, py_member, member.swapped),
    FSDPC_PY_FLAG(is_early, py_member, member.early),
    FSDPC_PY_FLAG(is_plain, py_member, is_plain),
    FSDPC_PY_FLAG(is_rebuilt, py_member, is_rebuilt),
    FSDPC_PY_FLAG(keeps_storage, py_member, keeps_storage),
    {0},
};

static PyGetSetDef properties[] = {
    {"core", get_bucket, set_bucket, NULL, (void *)CORE},
    {"reducer", get_bucket, set_bucket, NULL, (void *)REDUCER},
    {0},
};

static PyMethodDef methods[] = {
    FSDPC_PY_METHOD(catch_up, METH_FASTCALL),
    FSDPC_PY_METHOD(reshard, METH_FASTCALL),
    FSDPC_PY_METHOD(show_leaves, METH_NOARGS),
    FSDPC_PY_METHOD(show_shards, METH_NOARGS),
    {0},
};

PyTypeObject fsdpc_py_member_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Member",
    .tp_basicsize = sizeof(py_member),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = fsdpc_py_clear_and_free,
    .tp_traverse = traverse,
    .tp_clear = clear,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = properties,
};
