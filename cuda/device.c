#include "cuda/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "cuda/launch.h"

// Nothing in it changes once it is open, so any thread may use it.
typedef struct cuda {
    fsdpc_device table;
    fsdpc_cuda_lender lender;
    fsdpc_card card;
    fsdpc_kernels kernels;
    char name[32];
    // The device comes first in an array, and its sides follow. They differ from it only in having
    // a stream, which lasts as long as the process.
    fsdpc_cu_stream side;
} cuda;

const fsdpc_card *fsdpc_cuda_card(const fsdpc_device *device) {
    return &((const cuda *)device)->card;
}

static fsdpc_status allocate(const fsdpc_device *device, int64_t bytes, fsdpc_memory *memory,
                             fsdpc_error *error) {
    const cuda *self = (const cuda *)device;
    FSDPC_TRY(fsdpc_card_check_process(&self->card, error));
    return self->lender.allocate(&self->lender, bytes ? bytes : 1, memory, error);
}

static fsdpc_status allocate_results(const fsdpc_device *device, int64_t bytes,
                                     fsdpc_memory *memory, fsdpc_error *error) {
    const cuda *self = (const cuda *)device;
    FSDPC_TRY(fsdpc_card_check_process(&self->card, error));
    return self->lender.allocate_results(&self->lender, bytes ? bytes : 1, memory, error);
}

static fsdpc_status current_stream(const fsdpc_device *device, void **stream, fsdpc_error *error) {
    const cuda *self = (const cuda *)device;
    if ((*stream = self->side))
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_card_check_process(&self->card, error));
    return self->lender.stream(&self->lender, stream, error);
}

// ---- Kernels

static fsdpc_status pack(const fsdpc_device *device, const fsdpc_copy *copies, int count,
                         fsdpc_error *error) {
    const cuda *self = (const cuda *)device;
    void *stream;
    FSDPC_TRY(current_stream(device, &stream, error));
    FSDPC_TRY(fsdpc_card_enter(&self->card, error));
    fsdpc_status status =
        fsdpc_launch_copies(&self->card.driver, &self->kernels, stream, copies, count, error);
    return fsdpc_card_leave(&self->card, status, error);
}

static fsdpc_status sum(const fsdpc_device *device, const fsdpc_sum *sums, int count,
                        fsdpc_error *error) {
    const cuda *self = (const cuda *)device;
    for (int i = 0; i < count; i++)
        if (sums[i].term_count > device->max_terms)
            return fsdpc_fail(error, FSDPC_UNSUPPORTED, "a sum on a GPU takes one term, not %d",
                              sums[i].term_count);
    void *stream;
    FSDPC_TRY(current_stream(device, &stream, error));
    FSDPC_TRY(fsdpc_card_enter(&self->card, error));
    fsdpc_status status =
        fsdpc_launch_sums(&self->card.driver, &self->kernels, stream, sums, count, error);
    return fsdpc_card_leave(&self->card, status, error);
}

static fsdpc_status adamw(const fsdpc_device *device, const fsdpc_adamw *settings,
                          const fsdpc_adamw_run *runs, int count, fsdpc_error *error) {
    const cuda *self = (const cuda *)device;
    void *stream;
    FSDPC_TRY(current_stream(device, &stream, error));
    FSDPC_TRY(fsdpc_card_enter(&self->card, error));
    fsdpc_status status = fsdpc_launch_adamw(&self->card.driver, &self->kernels, stream, settings,
                                             runs, count, error);
    return fsdpc_card_leave(&self->card, status, error);
}

// ---- Streams

static fsdpc_status follow(const fsdpc_device *device, void *stream, fsdpc_error *error) {
    const fsdpc_card *card = fsdpc_cuda_card(device);
    void *current;
    FSDPC_TRY(current_stream(device, &current, error));
    if (current == stream)
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_card_enter(card, error));
    return fsdpc_card_leave(card, fsdpc_card_order(card, current, stream, error), error);
}

// A replay would skip the ranks' agreement before each launch, and the watchdog.
static fsdpc_status refuse_capture(const fsdpc_card *card, fsdpc_cu_stream stream,
                                   fsdpc_error *error) {
    unsigned capture;
    FSDPC_TRY(FSDPC_CU(&card->driver, error, cuStreamIsCapturing, stream, &capture));
    if (capture == FSDPC_CU_STREAM_CAPTURE_STATUS_NONE)
        return FSDPC_OK;
    return fsdpc_fail(error, FSDPC_UNSUPPORTED,
                      "fsdpc's collectives cannot be captured in a CUDA graph; capture only code "
                      "that calls no sharded module");
}

static fsdpc_status branch(const fsdpc_device *device, fsdpc_side which,
                           const fsdpc_device **branched, fsdpc_error *error) {
    const cuda *self = (const cuda *)device, *side = self + 1 + which;
    void *current;
    FSDPC_TRY(current_stream(device, &current, error));
    FSDPC_TRY(fsdpc_card_enter(&self->card, error));
    fsdpc_status status = refuse_capture(&self->card, current, error);
    if (status == FSDPC_OK)
        status = fsdpc_card_order(&self->card, current, side->side, error);
    if (status == FSDPC_OK)
        *branched = &side->table;
    return fsdpc_card_leave(&self->card, status, error);
}

static fsdpc_status mark(const fsdpc_device *device, void **event, fsdpc_error *error) {
    const fsdpc_card *card = fsdpc_cuda_card(device);
    void *current;
    fsdpc_cu_event marked = NULL;
    FSDPC_TRY(current_stream(device, &current, error));
    FSDPC_TRY(fsdpc_card_enter(card, error));
    fsdpc_status status = fsdpc_card_mark(card, current, &marked, error);
    *event = marked;
    return fsdpc_card_leave(card, status, error);
}

static fsdpc_status await(const fsdpc_device *device, void *event, fsdpc_error *error) {
    const fsdpc_card *card = fsdpc_cuda_card(device);
    FSDPC_TRY(fsdpc_card_enter(card, error)); // a forked child must leave the pool alone
    void *current;
    fsdpc_status status = current_stream(device, &current, error);
    if (status == FSDPC_OK)
        status = FSDPC_CU(&card->driver, error, cuStreamWaitEvent, current, event, 0);
    fsdpc_card_recycle(card, event);
    return fsdpc_card_leave(card, status, error);
}

// ---- Opening

static void close_cuda(const fsdpc_device *device) { free((cuda *)device); }

static fsdpc_status start(cuda *self, int ordinal, const char *driver_library,
                          const char *const *nvrtc_libraries, fsdpc_error *error) {
    fsdpc_card *card = &self->card;
    int version, architecture = 0;
    fsdpc_status status = fsdpc_driver_load(driver_library, &card->driver, &version, error);
    FSDPC_TRY(fsdpc_at(error, status, "cannot load NVIDIA's driver"));
    status = fsdpc_card_open(card, ordinal, &architecture, error);
    FSDPC_TRY(fsdpc_at(error, status, "cannot use GPU %d", ordinal));
    FSDPC_TRY(fsdpc_card_enter(card, error));
    status = fsdpc_kernels_load(&card->driver, version, architecture, nvrtc_libraries,
                                &self->kernels, error);
    snprintf(self->name, sizeof self->name, "sm_%d by %s", architecture, self->kernels.compiler);
    for (cuda *side = self + 1; status == FSDPC_OK && side <= self + FSDPC_SIDES; side++) {
        *side = *self;
        status = fsdpc_card_new_side_stream(card, &side->side, error);
    }
    return fsdpc_card_leave(card, status, error);
}

fsdpc_status fsdpc_cuda_open(const fsdpc_cuda_lender *lender, int ordinal,
                             const char *driver_library, const char *const *nvrtc_libraries,
                             const fsdpc_device **opened, fsdpc_error *error) {
    cuda *self = calloc(1 + FSDPC_SIDES, sizeof *self);
    if (!self)
        return fsdpc_no_memory(error);
    self->lender = *lender;
    self->table = (fsdpc_device){.name = self->name,
                                 .type = lender->type,
                                 .index = lender->index,
                                 .max_terms = 1,
                                 .allocate = allocate,
                                 .allocate_results = allocate_results,
                                 .pack = pack,
                                 .sum = sum,
                                 .adamw = adamw,
                                 .stream = current_stream,
                                 .follow = follow,
                                 .branch = branch,
                                 .mark = mark,
                                 .await = await,
                                 .close = close_cuda};
    fsdpc_status status = start(self, ordinal, driver_library, nvrtc_libraries, error);
    if (status != FSDPC_OK) {
        free(self);
        return status == FSDPC_SYSTEM ? FSDPC_UNAVAILABLE : status;
    }
    *opened = &self->table;
    return FSDPC_OK;
}
