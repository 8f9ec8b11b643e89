// The transport over a library's collectives. A start packs the bucket into a staging buffer and
// launches; a finish waits, and unpacks or sums out of it. Compute can run between the two.
//
// If the fabric queues on streams, the start also queues what follows the collectives, and all but
// the gradients' copy-in runs on a side stream. The finish then only makes the current stream wait.
#pragma once

#include "core/transport.h"
#include "transport/fabric.h"

// Takes over `fabric`, also if it fails. With `in_place`, the parameters that a plan calls direct
// are gathered straight into the gathered copy, by a collective each.
fsdpc_status fsdpc_staged_open(const fsdpc_device *, int world, fsdpc_fabric *, bool in_place,
                               fsdpc_transport **, fsdpc_error *);

// The fabric that a transport was made of. NULL for one of another kind, and for NULL.
const fsdpc_fabric *fsdpc_staged_fabric(const fsdpc_transport *);
