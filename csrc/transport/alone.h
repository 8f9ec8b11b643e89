// The transport of a comm of one, on any device: one kernel launch per job, and no staging.
#pragma once

#include "core/transport.h"

fsdpc_status fsdpc_alone_open(const fsdpc_device *, fsdpc_transport **, fsdpc_error *);
