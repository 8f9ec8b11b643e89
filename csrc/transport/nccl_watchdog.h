// A thread that watches one communicator's work, and ends the process if that fails or takes too
// long. Nothing gentler is safe: NCCL leaves its kernels stuck, and the host may be blocked behind
// them in a call that no exception can interrupt.
#pragma once

#include "transport/nccl_api.h"

typedef struct fsdpc_watchdog fsdpc_watchdog;

// One launch, from just before its NCCL calls, which may block, until the card has finished it.
typedef struct fsdpc_watch fsdpc_watch;

// `rank` is how its messages name this process.
fsdpc_status fsdpc_watchdog_start(const fsdpc_card *, const fsdpc_nccl_api *, int rank,
                                  fsdpc_watchdog **, fsdpc_error *);

// Once either returns, the thread calls NCCL no more. The second also frees the watchdog, when the
// watched work has finished.
void fsdpc_watchdog_stop_asking(fsdpc_watchdog *);
void fsdpc_watchdog_stop(fsdpc_watchdog *);

// Whether any work is still watched. If so, `label` becomes that of the oldest.
enum { FSDPC_WATCH_LABEL = 160 };
bool fsdpc_watchdog_is_busy(fsdpc_watchdog *, char label[FSDPC_WATCH_LABEL]);

// Allows the work `seconds` from now. `comm` is NULL while that is being created or destroyed.
// Launches are watched one after another, in the order in which they finish.
fsdpc_status fsdpc_watch_begin(fsdpc_watchdog *, fsdpc_nccl_comm comm, const char *label,
                               double seconds, fsdpc_watch **, fsdpc_error *);

// Hands over the watch, with the card's event that follows the launch, or NULL if nothing is left
// to happen.
void fsdpc_watch_until(fsdpc_watchdog *, fsdpc_watch *, fsdpc_cu_event);
