#include "cuda/driver.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

// Events that are free to be recorded again. There is room for all that were ever made.
typedef struct fsdpc_event_pool {
    pthread_mutex_t lock;
    fsdpc_cu_event *events;
    size_t count, made;
} pool;

fsdpc_status fsdpc_driver_load(const char *library, fsdpc_driver *driver, int *version,
                               fsdpc_error *error) {
    static const char *const names[] = {FSDPC_DRIVER_FUNCTIONS(FSDPC_LIBRARY_NAME) NULL};
    FSDPC_TRY(fsdpc_library_load(library, names, driver, error));
    return FSDPC_CU(driver, error, cuDriverGetVersion, version) ? FSDPC_UNAVAILABLE : FSDPC_OK;
}

fsdpc_status fsdpc_driver_check(const fsdpc_driver *driver, fsdpc_cu_result result,
                                const char *call, fsdpc_error *error) {
    if (result == FSDPC_CUDA_SUCCESS)
        return FSDPC_OK;
    const char *text = NULL;
    driver->cuGetErrorString(result, &text);
    return fsdpc_fail(
        error, result == FSDPC_CUDA_ERROR_OUT_OF_MEMORY ? FSDPC_NO_DEVICE_MEMORY : FSDPC_SYSTEM,
        "%s failed: %s (CUDA error %u)", call, text ? text : "unknown error", result);
}

fsdpc_status fsdpc_card_open(fsdpc_card *card, int ordinal, int *architecture, fsdpc_error *error) {
    const fsdpc_driver *driver = &card->driver;
    int handle, major, minor;
    FSDPC_TRY(FSDPC_CU(driver, error, cuInit, 0));
    FSDPC_TRY(FSDPC_CU(driver, error, cuDeviceGet, &handle, ordinal));
    FSDPC_TRY(FSDPC_CU(driver, error, cuDeviceGetAttribute, &major,
                       FSDPC_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle));
    FSDPC_TRY(FSDPC_CU(driver, error, cuDeviceGetAttribute, &minor,
                       FSDPC_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle));
    FSDPC_TRY(FSDPC_CU(driver, error, cuDevicePrimaryCtxRetain, &card->context, handle));
    *architecture = 10 * major + minor;
    card->process = getpid();
    if (!(card->spare_events = calloc(1, sizeof(pool))))
        return fsdpc_no_memory(error);
    pthread_mutex_init(&card->spare_events->lock, NULL);
    return FSDPC_OK;
}

bool fsdpc_card_is_inherited(const fsdpc_card *card) { return card->process != getpid(); }

fsdpc_status fsdpc_card_check_process(const fsdpc_card *card, fsdpc_error *error) {
    if (!fsdpc_card_is_inherited(card))
        return FSDPC_OK;
    return fsdpc_fail(error, FSDPC_BAD_USAGE,
                      "a forked process cannot use its parent's GPU; start it with the 'spawn' "
                      "method, or use the model only in the parent");
}

fsdpc_status fsdpc_card_enter(const fsdpc_card *card, fsdpc_error *error) {
    FSDPC_TRY(fsdpc_card_check_process(card, error));
    return FSDPC_CU(&card->driver, error, cuCtxPushCurrent_v2, card->context);
}

fsdpc_status fsdpc_card_leave(const fsdpc_card *card, fsdpc_status status, fsdpc_error *error) {
    fsdpc_cu_context popped;
    fsdpc_cu_result result = card->driver.cuCtxPopCurrent_v2(&popped);
    return status ? status : fsdpc_driver_check(&card->driver, result, "cuCtxPopCurrent_v2", error);
}

fsdpc_status fsdpc_card_new_side_stream(const fsdpc_card *card, fsdpc_cu_stream *stream,
                                        fsdpc_error *error) {
    const fsdpc_driver *driver = &card->driver;
    int least, greatest;
    FSDPC_TRY(FSDPC_CU(driver, error, cuCtxGetStreamPriorityRange, &least, &greatest));
    return FSDPC_CU(driver, error, cuStreamCreateWithPriority, stream, FSDPC_CU_STREAM_NON_BLOCKING,
                    greatest);
}

static fsdpc_status take_event(const fsdpc_card *card, fsdpc_cu_event *event, fsdpc_error *error) {
    pool *spare = card->spare_events;
    pthread_mutex_lock(&spare->lock);
    *event = spare->count ? spare->events[--spare->count] : NULL;
    fsdpc_cu_event *room = *event ? NULL : realloc(spare->events, (spare->made + 1) * sizeof *room);
    if (room) {
        spare->events = room;
        spare->made++;
    }
    pthread_mutex_unlock(&spare->lock);
    if (*event)
        return FSDPC_OK;
    return room
               ? FSDPC_CU(&card->driver, error, cuEventCreate, event, FSDPC_CU_EVENT_DISABLE_TIMING)
               : fsdpc_no_memory(error);
}

void fsdpc_card_recycle(const fsdpc_card *card, fsdpc_cu_event event) {
    pool *spare = card->spare_events;
    pthread_mutex_lock(&spare->lock);
    spare->events[spare->count++] = event;
    pthread_mutex_unlock(&spare->lock);
}

fsdpc_status fsdpc_card_mark(const fsdpc_card *card, fsdpc_cu_stream stream, fsdpc_cu_event *marked,
                             fsdpc_error *error) {
    fsdpc_cu_event event;
    FSDPC_TRY(take_event(card, &event, error));
    fsdpc_status status = FSDPC_CU(&card->driver, error, cuEventRecord, event, stream);
    if (status == FSDPC_OK)
        *marked = event;
    else
        fsdpc_card_recycle(card, event);
    return status;
}

fsdpc_status fsdpc_card_order(const fsdpc_card *card, fsdpc_cu_stream first, fsdpc_cu_stream then,
                              fsdpc_error *error) {
    fsdpc_cu_event event;
    FSDPC_TRY(fsdpc_card_mark(card, first, &event, error));
    fsdpc_status status = FSDPC_CU(&card->driver, error, cuStreamWaitEvent, then, event, 0);
    fsdpc_card_recycle(card, event);
    return status;
}
