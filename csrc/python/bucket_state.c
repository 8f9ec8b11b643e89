// What Python may ask of a _C.Bucket.
#include "python/bucket.h"

#include <stddef.h>

static bool is_gathered(fsdpc_bucket *bucket) { return bucket->gathered; }

static bool is_gathering(fsdpc_bucket *bucket) { return fsdpc_bucket_is_gathering(bucket); }

static bool is_busy(fsdpc_bucket *bucket) {
    const py_bucket *self = (py_bucket *)((char *)bucket - offsetof(py_bucket, bucket));
    bool busy = false;
    for (int g = 0; g < COMMS; g++)
        busy |= self->comms[g] && self->comms[g]->busy;
    return busy;
}

static bool is_unsynced(fsdpc_bucket *bucket) { return fsdpc_bucket_holds_unsynced(bucket); }

static bool is_reducing(fsdpc_bucket *bucket) { return fsdpc_bucket_is_reducing(bucket); }

static bool is_in_flight(fsdpc_bucket *bucket) { return fsdpc_bucket_is_in_flight(bucket); }

typedef struct question {
    bool (*ask)(fsdpc_bucket *);
} question;

static PyObject *answer(PyObject *self, void *asked) {
    return PyBool_FromLong(((question *)asked)->ask(&((py_bucket *)self)->bucket));
}

// ---- For the user's eyes

// Takes over `item`, which may be NULL.
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *dtypes_in(uint32_t bits) {
    PyObject *names = PyList_New(0);
    for (int dtype = 1; names && dtype < FSDPC_DTYPE_COUNT; dtype++)
        if (bits >> dtype & 1)
            append(&names, PyUnicode_FromString(fsdpc_dtype_name((fsdpc_dtype)dtype)));
    return names;
}

static PyObject *params(PyObject *self, void *unused) {
    const fsdpc_bucket *bucket = &((py_bucket *)self)->bucket;
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < bucket->plan->count; i++) {
        const fsdpc_param *param = &bucket->plan->params[i];
        append(&list, Py_BuildValue("(sLN)", fsdpc_dtype_name(param->reduce),
                                    (long long)fsdpc_shard_numel(param, 0),
                                    dtypes_in(bucket->gradients->tallies[i].arrivals)));
    }
    return list;
}

static PyObject *counters(PyObject *self, void *unused) {
    const fsdpc_bucket *bucket = &((py_bucket *)self)->bucket;
    const fsdpc_bucket *stages[] = {bucket, bucket->replicas, bucket->neighbours};
    PyObject *list = PyList_New(0);
    for (int g = 0; list && g < COMMS; g++) {
        const fsdpc_counters *c = stages[g] ? &stages[g]->counters : &(fsdpc_counters){0};
        append(&list, Py_BuildValue("(LLLLdd)", (long long)c->gathers, (long long)c->reductions,
                                    (long long)c->gathered_bytes, (long long)c->reduced_bytes,
                                    c->seconds - c->waited, c->waited));
    }
    return list;
}

static PyObject *waits(PyObject *self, void *unused) {
    const fsdpc_bucket *bucket = &((py_bucket *)self)->bucket;
    PyObject *list = PyList_New(0);
    for (int r = 0; list && bucket->gradients->knows_waits && r < bucket->plan->world; r++)
        append(&list, PyFloat_FromDouble(bucket->gradients->waits[r]));
    return list;
}

#define PROPERTY(key)                                                                              \
    {                                                                                              \
        .name = #key, .get = answer, .closure = &(question) { is_##key }                           \
    }

PyGetSetDef fsdpc_py_bucket_properties[] = {
    {.name = "params", .get = params},
    {.name = "counters", .get = counters},
    {.name = "waits", .get = waits},
    PROPERTY(gathered),
    PROPERTY(gathering),
    PROPERTY(busy),
    PROPERTY(unsynced),
    PROPERTY(reducing),
    PROPERTY(in_flight),
    {0},
};
