// How the core reports failure: a status that tells the kinds apart, and a message for the user.
#pragma once

typedef enum fsdpc_status {
    FSDPC_OK = 0,
    FSDPC_BAD_ARGUMENT, // a value that can never be right
    FSDPC_BAD_USAGE,    // a call that is wrong in the present state
    FSDPC_UNSUPPORTED,  // a sound request that fsdpc cannot serve
    FSDPC_UNAVAILABLE,  // a device or transport that cannot be used here
    FSDPC_NO_MEMORY,
    FSDPC_NO_DEVICE_MEMORY,
    FSDPC_SYSTEM,   // the operating system or a driver refused
    FSDPC_MISMATCH, // the ranks disagree, and all of them get this status
    FSDPC_PEER,     // another rank died or gave up
    FSDPC_TIMEOUT,
    FSDPC_HOST,     // a callback of the host failed, and the host keeps the cause
    FSDPC_DECLINED, // the host would not launch a collective, and may keep the cause
} fsdpc_status;

typedef struct fsdpc_error {
    char message[1024];
} fsdpc_error;

#define FSDPC_PRINTF(position) __attribute__((format(printf, position, position + 1)))

// Sets the message and returns `status`.
fsdpc_status fsdpc_fail(fsdpc_error *error, fsdpc_status status, const char *format, ...)
    FSDPC_PRINTF(3);

// Puts "<where>: " before the message of a failure. Returns `status`, which may be FSDPC_OK.
fsdpc_status fsdpc_at(fsdpc_error *error, fsdpc_status status, const char *where, ...)
    FSDPC_PRINTF(3);

fsdpc_status fsdpc_no_memory(fsdpc_error *error);

#define FSDPC_OUT_OF_STEP                                                                          \
    "an earlier collective on this process group failed or was interrupted; the shards are "       \
    "intact, but training needs a new process group"

// For functions that have nothing to clean up.
#define FSDPC_TRY(call)                                                                            \
    do {                                                                                           \
        fsdpc_status tried_ = (call);                                                              \
        if (tried_ != FSDPC_OK)                                                                    \
            return tried_;                                                                         \
    } while (0)
