// A reference-counted block of device memory. Each tensor exported from it holds one reference.
#pragma once

#include <stdatomic.h>

#include "core/device.h"

typedef struct fsdpc_buffer {
    fsdpc_memory memory;
    atomic_long references;
} fsdpc_buffer;

// The caller owns the new buffer's one reference.
fsdpc_status fsdpc_buffer_create(const fsdpc_device *, int64_t bytes, fsdpc_buffer **,
                                 fsdpc_error *);
fsdpc_status fsdpc_buffer_create_for_results(const fsdpc_device *, int64_t bytes, fsdpc_buffer **,
                                             fsdpc_error *);

// Both are safe on any thread. Releasing NULL does nothing.
fsdpc_buffer *fsdpc_buffer_retain(fsdpc_buffer *);
void fsdpc_buffer_release(fsdpc_buffer *);

static inline void *fsdpc_buffer_at(const fsdpc_buffer *buffer, int64_t offset) {
    return (char *)buffer->memory.data + offset;
}
