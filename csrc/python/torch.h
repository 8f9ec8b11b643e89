// The parts of torch that the step's host uses, and short ways to call Python from there.
#pragma once

#include "python/binding.h"

// clang-format off
// _compat/engine.py lends these.
#define FSDPC_PY_TORCH_PARTS(X) \
    X(quiet) X(dtensor) X(wrap) X(wrap_keywords) X(plain_types) X(increment_version) \
    X(move_memory) X(allow_access) X(forbid_access) X(profiler) X(profiled) X(current_backward) \
    X(is_grad_enabled) X(transforms_are_active) X(outside_transforms)

// Attributes that are read, or called, for every unit and step.
#define FSDPC_PY_NAMES(X) \
    X(__enter__) X(__exit__) X(__torch_function__) X(_base) X(_is_profiler_enabled) \
    X(_local_tensor) X(_post_accumulate_grad_hooks) X(_spec) X(_version) X(began) X(come_back) \
    X(deliver) X(exposed) X(finish_reduction) X(flat) X(gather) X(give_way) X(grad) X(grad_dtype) \
    X(gradients) X(inputs) X(is_as_planned) X(is_in_place) X(is_outdated) X(is_settled) \
    X(nbytes) X(note_writes) X(outcome) X(pass_to_replicas) X(prefetch) X(ready) X(release) \
    X(requires_grad) X(resizable) X(resize_) X(roster) X(serve_gather) X(serve_replicas) \
    X(start_reduction) X(take_gradients) X(touches) X(trainable) X(views) X(was_lent)
// clang-format on

#define FSDPC_PY_FIELD(name) PyObject *name;
extern struct fsdpc_py_torch {
    FSDPC_PY_TORCH_PARTS(FSDPC_PY_FIELD)
} fsdpc_py_torch;
extern struct fsdpc_py_names {
    FSDPC_PY_NAMES(FSDPC_PY_FIELD)
} fsdpc_py_names;
#define NAME(name) fsdpc_py_names.name

extern PyMethodDef fsdpc_py_torch_functions[];

// Raises unless the parts have been lent. Each type that needs them asks as it makes an object.
bool fsdpc_py_has_torch(void);

// Calls a method whose name is among those above.
#define CALL(object, method, ...) fsdpc_py_call(NAME(method), object, ##__VA_ARGS__, NULL)
PyObject *fsdpc_py_call(PyObject *name, PyObject *object, ...);

// Both take over `result`, which may be NULL. The second gives -1 for that.
bool fsdpc_py_done(PyObject *result);
int fsdpc_py_truth(PyObject *result);

// How many writes to the shards themselves a roster's last `note_writes` has found.
unsigned fsdpc_py_moves_of(PyObject *roster);

// Between these two, tensors' attributes are read without any __torch_function__. The second takes
// what the first gave, even NULL, and says whether all has gone well since.
PyObject *fsdpc_py_begin_quiet(void);
bool fsdpc_py_end_quiet(PyObject *context);
