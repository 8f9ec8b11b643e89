// _C.Roster: a bucket's shards and their places in the modules, with the loops that run over all of
// them at every gather and reduction. The model's compute has left the caches cold by then, so an
// interpreted loop would cost more than the work in it.
//
// Any call into Python may change a list, so their items are fetched afresh and owned.
#include "python/bucket.h"
#include "python/torch.h"

// Where a module holds a shard. `put` is None, or what must be called to change that.
typedef struct place {
    PyObject *table, *key, *put;
    Py_ssize_t index;
} place;

// Version counters: of a shard and its local tensor at the last gather, and of its gathered
// parameter when the modules got that.
typedef struct versions {
    long long shard, local, leaf;
} versions;

typedef struct roster {
    PyVarObject ob_base;
    PyObject *shards, *given; // tuples; the second keeps the places' objects alive
    PyObject *grad_dtypes;    // of the shards, when the roster was made
    versions *noted;          // for each shard
    unsigned moves;           // of the shards' own versions, in the last look for writes
    place places[];
} roster;

static Py_ssize_t count_of(const roster *self) { return PyTuple_GET_SIZE(self->shards); }

static PyObject *shard_of(const roster *self, Py_ssize_t index) {
    return PyTuple_GET_ITEM(self->shards, index);
}

static PyObject *item_of(PyObject *list, Py_ssize_t index) {
    return Py_XNewRef(PyList_GetItem(list, index));
}

// A tuple of one attribute of every shard.
static PyObject *read_each(const roster *self, PyObject *name) {
    PyObject *found = PyTuple_New(count_of(self)), *quiet = found ? fsdpc_py_begin_quiet() : NULL;
    bool ok = quiet != NULL;
    for (Py_ssize_t i = 0; ok && i < count_of(self); i++) {
        PyObject *value = PyObject_GetAttr(shard_of(self, i), name);
        PyTuple_SET_ITEM(found, i, value);
        ok = value != NULL;
    }
    if (!fsdpc_py_end_quiet(quiet))
        Py_CLEAR(found);
    return found;
}

// An inference tensor has no counter.
static long long version_of(PyObject *tensor) {
    PyObject *number = PyObject_GenericGetAttr(tensor, NAME(_version));
    long long version = number ? PyLong_AsLongLong(number) : 0;
    if (!fsdpc_py_done(number))
        PyErr_Clear();
    return version;
}

static py_bucket *as_bucket(PyObject *object) {
    bool is_bucket = Py_IS_TYPE(object, &fsdpc_py_bucket_type);
    return (py_bucket *)(is_bucket ? object : PyErr_Format(PyExc_TypeError, "expected a Bucket"));
}

// ---- What the user may have changed. The functions that give an int give -1 with an exception.

static int holds(const place *at, PyObject *value) {
    PyObject *found = PyObject_GetItem(at->table, at->key);
    if (!found && PyErr_ExceptionMatches(PyExc_KeyError)) {
        PyErr_Clear();
        return 0;
    }
    bool same = found == value;
    return fsdpc_py_done(found) ? same : -1;
}

static bool put(const place *at, PyObject *value) {
    return at->put == Py_None ? PyObject_SetItem(at->table, at->key, value) == 0
                              : fsdpc_py_done(PyObject_CallOneArg(at->put, value));
}

static PyObject *is_in_place(roster *self, PyObject *unused) {
    fsdpc_py_warm_all(self->shards);
    int all = 1;
    for (Py_ssize_t i = 0; all == 1 && i < Py_SIZE(self); i++)
        all = holds(&self->places[i], shard_of(self, self->places[i].index));
    return all < 0 ? NULL : PyBool_FromLong(all);
}

static int is_trainable(PyObject *tensor) {
    PyObject *flag = PyObject_GenericGetAttr(tensor, NAME(requires_grad));
    bool set = flag == Py_True;
    return fsdpc_py_done(flag) ? set : -1;
}

static bool set_trainable(PyObject *tensor, bool flag) {
    return PyObject_GenericSetAttr(tensor, NAME(requires_grad), flag ? Py_True : Py_False) == 0;
}

static bool keeps_grad_dtype(const roster *self, Py_ssize_t index) {
    PyObject *dtype = PyObject_GetAttr(shard_of(self, index), NAME(grad_dtype));
    bool same = dtype == PyTuple_GET_ITEM(self->grad_dtypes, index);
    return fsdpc_py_done(dtype) && same;
}

static PyObject *is_as_planned(roster *self, PyObject *object) {
    py_bucket *core = as_bucket(object);
    if (!core)
        return NULL;
    PyObject *locals = PyTuple_New(count_of(self)), *quiet = locals ? fsdpc_py_begin_quiet() : NULL;
    bool same = quiet != NULL;
    for (Py_ssize_t i = 0; same && i < count_of(self); i++) {
        PyObject *local = PyObject_GetAttr(shard_of(self, i), NAME(_local_tensor));
        PyTuple_SET_ITEM(locals, i, local);
        int trainable = local ? is_trainable(shard_of(self, i)) : -1;
        const fsdpc_plan *plan = core->bucket.plan;
        same = plan->count == count_of(self) && trainable == plan->params[i].spec.trainable &&
               keeps_grad_dtype(self, i);
    }
    bool ok = fsdpc_py_end_quiet(quiet);
    if (ok && same)
        fsdpc_py_warm_all(locals);
    same = ok && same && (core->bucket.settings.transient || fsdpc_py_holds(core, locals));
    Py_XDECREF(locals);
    return ok ? PyBool_FromLong(same) : NULL;
}

// ---- Changing places with the gathered parameters

static bool are_lists(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted) {
    bool ok = count == wanted;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = PyList_Check(args[i]);
    if (!ok)
        PyErr_Format(PyExc_TypeError, "expected %s", wanted == 1 ? "a list" : "two lists");
    return ok;
}

// Appends to a list that is made when it is first needed. None stands for it until then.
static bool append_lazily(PyObject **list, PyObject *item) {
    if (*list == Py_None)
        Py_SETREF(*list, PyList_New(0));
    return *list && (!item || PyList_Append(*list, item) == 0);
}

static PyObject *note_writes(roster *self, PyObject *leaves) {
    PyObject *quiet = are_lists(&leaves, 1, 1) ? fsdpc_py_begin_quiet() : NULL;
    PyObject *overtaken = Py_NewRef(Py_None);
    bool ok = quiet != NULL;
    fsdpc_py_warm_all(self->shards);
    self->moves = 0;
    for (Py_ssize_t i = 0; ok && i < count_of(self); i++) {
        PyObject *local = PyObject_GetAttr(shard_of(self, i), NAME(_local_tensor));
        versions *noted = &self->noted[i], now = {0, 0, noted->leaf};
        if ((ok = local != NULL)) {
            now.shard = version_of(shard_of(self, i));
            now.local = version_of(local);
        }
        bool openly = now.shard != noted->shard && i < PyList_GET_SIZE(leaves);
        if (ok && (now.shard != noted->shard || now.local != noted->local))
            ok = append_lazily(&overtaken, openly ? PyList_GET_ITEM(leaves, i) : NULL);
        if (ok) {
            self->moves += (unsigned)(now.shard - noted->shard);
            *noted = now;
        }
        Py_XDECREF(local);
    }
    if (!fsdpc_py_end_quiet(quiet))
        Py_CLEAR(overtaken);
    return overtaken;
}

static Py_ssize_t index_of(const roster *self, PyObject *number) {
    Py_ssize_t index = PyLong_AsSsize_t(number);
    if (index >= 0 && index < count_of(self))
        return index;
    PyErr_SetString(PyExc_IndexError, "expected a shard's index");
    return -1;
}

static PyObject *noted(roster *self, PyObject *number) {
    Py_ssize_t i = index_of(self, number);
    return i < 0 ? NULL : Py_BuildValue("(LL)", self->noted[i].shard, self->noted[i].local);
}

// Where a leaf's requires_grad is not its flag, either its shard follows it or it gets the flag.
static bool reconcile(roster *self, Py_ssize_t i, PyObject *leaf, PyObject *flags, bool follow) {
    int found = is_trainable(leaf);
    PyObject *flag = found < 0 ? NULL : PyList_GetItem(flags, i);
    if (!flag || found == (flag == Py_True))
        return flag != NULL;
    return follow ? set_trainable(shard_of(self, i), found) : set_trainable(leaf, !found);
}

// Swaps a shard for its leaf, or back. A place that holds something else is left alone.
static bool exchange(roster *self, PyObject *leaves, bool to_leaves) {
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(self); i++) {
        const place *at = &self->places[i];
        PyObject *leaf = item_of(leaves, at->index), *shard = shard_of(self, at->index);
        int found = leaf ? holds(at, to_leaves ? shard : leaf) : -1;
        ok = found == 0 || (found == 1 && put(at, to_leaves ? leaf : shard));
        Py_XDECREF(leaf);
    }
    return ok;
}

static PyObject *ready(roster *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *quiet = are_lists(args, count, 2) ? fsdpc_py_begin_quiet() : NULL;
    bool ok = quiet != NULL;
    if (ok)
        fsdpc_py_warm_all(args[0]);
    for (Py_ssize_t i = 0; ok && i < count_of(self); i++) {
        PyObject *leaf = item_of(args[0], i);
        if ((ok = leaf && reconcile(self, i, leaf, args[1], false)))
            self->noted[i].leaf = version_of(leaf);
        Py_XDECREF(leaf);
    }
    return fsdpc_py_none_if(fsdpc_py_end_quiet(quiet));
}

static PyObject *give_way(roster *self, PyObject *leaves) {
    return fsdpc_py_none_if(are_lists(&leaves, 1, 1) && exchange(self, leaves, true));
}

static PyObject *come_back(roster *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *written = Py_NewRef(Py_None);
    PyObject *quiet = are_lists(args, count, 2) ? fsdpc_py_begin_quiet() : NULL;
    bool ok = quiet != NULL;
    if (ok)
        fsdpc_py_warm_all(args[0]);
    for (Py_ssize_t i = 0; ok && i < count_of(self); i++) {
        PyObject *leaf = item_of(args[0], i);
        ok = leaf && reconcile(self, i, leaf, args[1], true);
        if (ok && version_of(leaf) != self->noted[i].leaf)
            ok = append_lazily(&written, leaf);
        Py_XDECREF(leaf);
    }
    if (!fsdpc_py_end_quiet(quiet) || !exchange(self, args[0], false))
        Py_CLEAR(written);
    return written;
}

// ---- Gradients

static PyObject *take_gradients(roster *self, PyObject *leaves) {
    PyObject *gradients = are_lists(&leaves, 1, 1) ? PyTuple_New(PyList_GET_SIZE(leaves)) : NULL;
    PyObject *quiet = gradients ? fsdpc_py_begin_quiet() : NULL;
    bool ok = quiet != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(gradients); i++) {
        PyObject *leaf = item_of(leaves, i);
        PyObject *gradient = leaf ? PyObject_GenericGetAttr(leaf, NAME(grad)) : NULL;
        PyTuple_SET_ITEM(gradients, i, gradient);
        ok = gradient && PyObject_GenericSetAttr(leaf, NAME(grad), Py_None) == 0;
        Py_XDECREF(leaf);
    }
    if (!fsdpc_py_end_quiet(quiet))
        Py_CLEAR(gradients);
    return gradients;
}

static PyObject *gradients(roster *self, PyObject *unused) {
    PyObject *found = read_each(self, NAME(grad));
    for (Py_ssize_t i = 0; found && i < count_of(self); i++)
        if (PyTuple_GET_ITEM(found, i) != Py_None)
            return found;
    return fsdpc_py_none_if(fsdpc_py_done(found));
}

// A DTensor takes on its local tensor's offset, and torch cannot save or copy one that has an
// offset. So a view is put in afterwards.
static PyObject *wrap(PyObject *local, bool may_be_view, PyObject *spec) {
    PyObject *base = may_be_view ? PyObject_GetAttr(local, NAME(_base)) : Py_NewRef(Py_None);
    PyObject *args[] = {fsdpc_py_torch.dtensor, base == Py_None ? local : base, spec, Py_False};
    PyObject *wrapped =
        base ? PyObject_Vectorcall(fsdpc_py_torch.wrap, args, 3, fsdpc_py_torch.wrap_keywords)
             : NULL;
    if (wrapped && base != Py_None && PyObject_SetAttr(wrapped, NAME(_local_tensor), local) != 0)
        Py_CLEAR(wrapped);
    Py_XDECREF(base);
    return wrapped;
}

static bool set_gradient(PyObject *shard, PyObject *result) {
    PyObject *local = fsdpc_py_import(result, fsdpc_py_torch.dtensor);
    PyObject *spec = local ? PyObject_GetAttr(shard, NAME(_spec)) : NULL;
    PyObject *wrapped = spec ? wrap(local, local == result, spec) : NULL;
    PyObject *watch = wrapped ? PyObject_GetAttr(shard, NAME(__torch_function__)) : NULL;
    bool ok = watch && PyObject_SetAttr(wrapped, NAME(__torch_function__), watch) == 0 &&
              PyObject_SetAttr(shard, NAME(grad), wrapped) == 0;
    Py_XDECREF(watch);
    Py_XDECREF(wrapped);
    Py_XDECREF(spec);
    Py_XDECREF(local);
    return ok;
}

// Adds the shard to the list if it has hooks.
static bool deliver_one(roster *self, PyObject *pair, PyObject *hooked) {
    bool is_pair = PyTuple_Check(pair) && PyTuple_GET_SIZE(pair) == 2;
    Py_ssize_t index = is_pair ? PyLong_AsSsize_t(PyTuple_GET_ITEM(pair, 0)) : -1;
    if (index < 0 || index >= count_of(self)) {
        PyErr_SetString(PyExc_TypeError, "expected a shard's index, and its result or None");
        return false;
    }
    PyObject *shard = shard_of(self, index), *result = PyTuple_GET_ITEM(pair, 1);
    if (result != Py_None && !set_gradient(shard, result))
        return false;
    PyObject *hooks = PyObject_GetAttr(shard, NAME(_post_accumulate_grad_hooks));
    bool has_none = hooks == Py_None;
    return fsdpc_py_done(hooks) && (has_none || PyList_Append(hooked, shard) == 0);
}

static PyObject *deliver(roster *self, PyObject *reduced) {
    PyObject *hooked = are_lists(&reduced, 1, 1) ? PyList_New(0) : NULL;
    PyObject *quiet = hooked ? fsdpc_py_begin_quiet() : NULL;
    bool ok = quiet != NULL;
    for (Py_ssize_t i = 0; ok && i < PyList_GET_SIZE(reduced); i++) {
        PyObject *pair = item_of(reduced, i);
        ok = deliver_one(self, pair, hooked);
        Py_DECREF(pair);
    }
    if (!fsdpc_py_end_quiet(quiet))
        Py_CLEAR(hooked);
    return hooked;
}

// ---- The type

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *shards, *given;
    if (!fsdpc_py_has_torch() ||
        !PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &shards, &PyTuple_Type, &given))
        return NULL;
    roster *self = (roster *)type->tp_alloc(type, PyTuple_GET_SIZE(given));
    if (!self)
        return NULL;
    self->shards = Py_NewRef(shards);
    self->given = Py_NewRef(given);
    if (!(self->noted = fsdpc_py_array((int)count_of(self), sizeof *self->noted))) {
        Py_DECREF(self);
        return NULL;
    }
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(self); i++) {
        place *at = &self->places[i];
        PyObject *item = PyTuple_GET_ITEM(given, i);
        ok = PyTuple_Check(item) &&
             PyArg_ParseTuple(item, "OOOn", &at->table, &at->key, &at->put, &at->index) &&
             at->index >= 0 && at->index < count_of(self);
    }
    if (!ok)
        PyErr_SetString(PyExc_TypeError, "expected shards and their places");
    if (!ok || !(self->grad_dtypes = read_each(self, NAME(grad_dtype))))
        Py_CLEAR(self);
    return (PyObject *)self;
}

// It needs no tp_clear: like a tuple, it is in a cycle only by way of something that has one.
static int traverse(PyObject *object, visitproc visit, void *arg) {
    roster *self = (roster *)object;
    Py_VISIT(self->shards);
    Py_VISIT(self->given);
    Py_VISIT(self->grad_dtypes);
    return 0;
}

static void destroy(PyObject *object) {
    roster *self = (roster *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->shards);
    Py_XDECREF(self->given);
    Py_XDECREF(self->grad_dtypes);
    PyMem_Free(self->noted);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef methods[] = {
    FSDPC_PY_METHOD(is_in_place, METH_NOARGS),
    FSDPC_PY_METHOD(is_as_planned, METH_O),
    FSDPC_PY_METHOD(note_writes, METH_O),
    FSDPC_PY_METHOD(noted, METH_O),
    FSDPC_PY_METHOD(ready, METH_FASTCALL),
    FSDPC_PY_METHOD(give_way, METH_O),
    FSDPC_PY_METHOD(come_back, METH_FASTCALL),
    FSDPC_PY_METHOD(take_gradients, METH_O),
    FSDPC_PY_METHOD(gradients, METH_NOARGS),
    FSDPC_PY_METHOD(deliver, METH_O),
    {0},
};

unsigned fsdpc_py_moves_of(PyObject *object) {
    return Py_IS_TYPE(object, &fsdpc_py_roster_type) ? ((roster *)object)->moves : 0;
}

PyTypeObject fsdpc_py_roster_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "fsdpc._C.Roster",
    .tp_basicsize = sizeof(roster),
    .tp_itemsize = sizeof(place),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_traverse = traverse,
    .tp_methods = methods,
};
