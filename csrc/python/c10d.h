// What the owners of a transport over a process group owe the collector.
#pragma once

#include "python/binding.h"

// Visits the functions that fsdpc_py_c10d_transport was given. Any other transport, or NULL, has
// none.
int fsdpc_py_c10d_traverse(const fsdpc_transport *, visitproc, void *arg);
