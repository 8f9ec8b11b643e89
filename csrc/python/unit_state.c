// What Python may ask of a _C.Unit.
#include "python/unit.h"

#include <stddef.h>

static bool is_gathered(fsdpc_unit *unit) { return unit->gathered; }

static bool is_gathering(fsdpc_unit *unit) { return fsdpc_unit_is_gathering(unit); }

static bool is_busy(fsdpc_unit *unit) {
    const py_unit *self = (py_unit *)((char *)unit - offsetof(py_unit, unit));
    bool busy = false;
    for (int g = 0; g < GROUPS; g++)
        busy |= self->groups[g] && self->groups[g]->busy;
    return busy;
}

static bool is_wanted(fsdpc_unit *unit) { return unit->kept || unit->awaited; }

static bool is_unsynced(fsdpc_unit *unit) { return fsdpc_unit_holds_unsynced(unit); }

static bool is_reducing(fsdpc_unit *unit) {
    return unit->reduction.plan || fsdpc_unit_last_stage(unit)->reduction.plan;
}

static bool is_in_flight(fsdpc_unit *unit) {
    const fsdpc_reduction *job =
        unit->reduction.plan ? &unit->reduction : &fsdpc_unit_last_stage(unit)->reduction;
    return job->plan && job->flight;
}

static bool is_before_replicas(fsdpc_unit *unit) { return unit->replicas && unit->reduction.plan; }

static const fsdpc_transport *transport_of(const fsdpc_unit *unit) {
    static const fsdpc_transport none = {0};
    return unit && fsdpc_unit_transport(unit) ? fsdpc_unit_transport(unit) : &none;
}

static bool is_overlapping(fsdpc_unit *unit) {
    return transport_of(unit)->start_gather || transport_of(unit->neighbours)->start_gather;
}

static bool is_gathered_in_place(fsdpc_unit *unit) {
    const fsdpc_unit *neighbours = unit->neighbours;
    return fsdpc_gathers_in_place(transport_of(unit), unit->plan) ||
           (neighbours && neighbours->shards &&
            fsdpc_gathers_in_place(transport_of(neighbours), neighbours->plan));
}

typedef struct question {
    bool (*ask)(fsdpc_unit *);
} question;

static PyObject *answer(PyObject *self, void *asked) {
    return PyBool_FromLong(((question *)asked)->ask(&((py_unit *)self)->unit));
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
    const fsdpc_unit *unit = &((py_unit *)self)->unit;
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < unit->plan->count; i++) {
        const fsdpc_param *param = &unit->plan->params[i];
        append(&list, Py_BuildValue("(sLN)", fsdpc_dtype_name(param->reduce),
                                    (long long)fsdpc_shard_numel(param, 0),
                                    dtypes_in(unit->gradients->tallies[i].arrivals)));
    }
    return list;
}

static PyObject *counters(PyObject *self, void *unused) {
    const fsdpc_unit *unit = &((py_unit *)self)->unit;
    const fsdpc_unit *stages[] = {unit, unit->replicas, unit->neighbours};
    PyObject *list = PyList_New(0);
    for (int g = 0; list && g < GROUPS; g++) {
        const fsdpc_counters *c = stages[g] ? &stages[g]->counters : &(fsdpc_counters){0};
        append(&list, Py_BuildValue("(LLLLdd)", (long long)c->gathers, (long long)c->reductions,
                                    (long long)c->gathered_bytes, (long long)c->reduced_bytes,
                                    c->seconds - c->waited, c->waited));
    }
    return list;
}

static PyObject *waits(PyObject *self, void *unused) {
    const fsdpc_unit *unit = &((py_unit *)self)->unit;
    PyObject *list = PyList_New(0);
    for (int r = 0; list && unit->gradients->knows_waits && r < unit->plan->world; r++)
        append(&list, PyFloat_FromDouble(unit->gradients->waits[r]));
    return list;
}

#define PROPERTY(key)                                                                              \
    {                                                                                              \
        .name = #key, .get = answer, .closure = &(question) { is_##key }                           \
    }

PyGetSetDef fsdpc_py_unit_properties[] = {
    {.name = "params", .get = params},
    {.name = "counters", .get = counters},
    {.name = "waits", .get = waits},
    PROPERTY(gathered),
    PROPERTY(gathering),
    PROPERTY(busy),
    PROPERTY(wanted),
    PROPERTY(unsynced),
    PROPERTY(reducing),
    PROPERTY(in_flight),
    PROPERTY(before_replicas),
    PROPERTY(overlapping),
    PROPERTY(gathered_in_place),
    {0},
};
