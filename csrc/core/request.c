#include "core/request.h"

#include "core/description.h"

fsdpc_request fsdpc_request_for(const fsdpc_subject *subject, fsdpc_operation operation,
                                fsdpc_phase phase) {
    const fsdpc_family *family = &subject->family;
    bool is_fence = operation == FSDPC_FENCE;
    return (fsdpc_request){.unit = fsdpc_hash(subject->name),
                           .signature = is_fence                     ? 0
                                        : fsdpc_is_gather(operation) ? subject->gather_signature
                                                                     : subject->signature,
                           .age = subject->age,
                           .family = family->signature,
                           .family_size = family->size ? *family->size : 0,
                           .model = subject->model,
                           .place = is_fence ? 0 : subject->place,
                           .part = subject->part,
                           .operation = (uint16_t)operation,
                           .phase = (uint16_t)phase};
}

// A rank that has built more of a family than another, as by a trial, counts them differently.
// Only their ages then say which of its models may be which of the other's.
static bool same_model(const fsdpc_request *a, const fsdpc_request *b) {
    bool is_unclear = a->family_size && b->family_size && a->family_size != b->family_size;
    return a->family == b->family && (is_unclear ? a->age == b->age : a->model == b->model);
}

bool fsdpc_same_bucket(const fsdpc_request *a, const fsdpc_request *b) {
    return a->unit == b->unit && a->part == b->part && same_model(a, b);
}

bool fsdpc_same_job(const fsdpc_request *a, const fsdpc_request *b) {
    bool gather = fsdpc_is_gather(a->operation) && fsdpc_is_gather(b->operation);
    if (!gather && a->operation != b->operation)
        return false;
    return a->operation == FSDPC_FENCE ? a->phase == b->phase : fsdpc_same_bucket(a, b);
}

bool fsdpc_precedes(const fsdpc_request *a, const fsdpc_request *b) {
    if (a->phase != b->phase)
        return a->phase < b->phase;
    if (a->place == b->place || a->operation == FSDPC_FENCE || b->operation == FSDPC_FENCE)
        return a->operation < b->operation;
    return a->phase == FSDPC_IN_FORWARD ? a->place < b->place : a->place > b->place;
}

const char *fsdpc_operation_name(fsdpc_operation operation) {
    static const char *const names[] = {
        [FSDPC_GATHER_FOR_FORWARD] = "gather for forward",
        [FSDPC_GATHER_FOR_BACKWARD] = "gather for backward",
        [FSDPC_GATHER_FOR_USER] = "gather for unshard()",
        [FSDPC_REDUCE] = "gradient reduction",
        [FSDPC_ALL_REDUCE] = "all-reduce",
        [FSDPC_FENCE] = "end of the backward",
    };
    return names[operation];
}

const char *fsdpc_request_name(const fsdpc_request *request) {
    if (request->operation == FSDPC_FENCE && request->phase == FSDPC_IN_FORWARD)
        return "end of the forward";
    return request->phase == FSDPC_JOINED ? "end of fsdpc.join"
                                          : fsdpc_operation_name(request->operation);
}
