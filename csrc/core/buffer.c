#include "core/buffer.h"

#include <stdlib.h>

static fsdpc_status create(const fsdpc_device *device, bool for_results, int64_t bytes,
                           fsdpc_buffer **created, fsdpc_error *error) {
    fsdpc_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return fsdpc_no_memory(error);
    fsdpc_status status = (for_results && device->allocate_results
                               ? device->allocate_results
                               : device->allocate)(device, bytes, &buffer->memory, error);
    if (status != FSDPC_OK) {
        free(buffer);
        return status;
    }
    atomic_init(&buffer->references, 1);
    *created = buffer;
    return FSDPC_OK;
}

fsdpc_status fsdpc_buffer_create(const fsdpc_device *device, int64_t bytes, fsdpc_buffer **created,
                                 fsdpc_error *error) {
    return create(device, false, bytes, created, error);
}

fsdpc_status fsdpc_buffer_create_for_results(const fsdpc_device *device, int64_t bytes,
                                             fsdpc_buffer **created, fsdpc_error *error) {
    return create(device, true, bytes, created, error);
}

fsdpc_buffer *fsdpc_buffer_retain(fsdpc_buffer *buffer) {
    atomic_fetch_add(&buffer->references, 1);
    return buffer;
}

void fsdpc_buffer_release(fsdpc_buffer *buffer) {
    if (buffer && atomic_fetch_sub(&buffer->references, 1) == 1) {
        buffer->memory.release(buffer->memory.owner);
        free(buffer);
    }
}
