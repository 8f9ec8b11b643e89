// The fabric of a rank whose peers do not exist, as under torch's fake process group. It queues on
// streams, so that a step can be timed as it would run with NCCL, but for the collectives.
#pragma once

#include "core/transport.h"
#include "transport/fabric.h"

// The other ranks' shards and gradients are zeros. `host` outlives the fabric.
fsdpc_status fsdpc_fake_open(const fsdpc_host *host, fsdpc_fabric **, fsdpc_error *);
