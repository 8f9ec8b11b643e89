#include "transport/rounds.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// A wait spins, then yields in case ranks outnumber cores, then sleeps. Waking a sleeper costs tens
// of microseconds, so it sleeps only once the wait has become long beside that.
#define SPINS 256
#define YIELD_SECONDS 2e-3
#define SLEEP_NANOSECONDS 50000000

enum { PRESENT, LEFT, ABANDONED };

// A rank's state, at the start of the window. Each has its own pair of cache lines.
typedef struct seat {
    _Alignas(128) atomic_uint round;
    atomic_uint sleepers; // peers asleep on `round`
    atomic_int presence;
    atomic_int holder; // the process that holds this rank's lock, or 0
    int64_t topics[2]; // one for each slot, and written with it
} seat;

static int64_t seats_bytes(int world) {
    return fsdpc_round_up(world * (int64_t)sizeof(seat), 4096);
}

static seat *seat_of(const fsdpc_rounds *rounds, int rank) {
    return (seat *)(void *)rounds->window.base + rank;
}

static char *slot_of(const fsdpc_rounds *rounds, int rank, uint32_t round) {
    return rounds->window.base + seats_bytes(rounds->host->world) +
           (2 * (int64_t)rank + round % 2) * rounds->slot_bytes;
}

int64_t fsdpc_rounds_window_bytes(int world, int64_t slot_bytes) {
    return seats_bytes(world) + 2 * world * slot_bytes;
}

void fsdpc_rounds_join(fsdpc_rounds *rounds, const fsdpc_host *host, fsdpc_window window,
                       int64_t slot_bytes) {
    *rounds = (fsdpc_rounds){host, window, slot_bytes, .pid = getpid()};
    if (fsdpc_window_hold(&window, host->rank))
        atomic_store(&seat_of(rounds, host->rank)->holder, rounds->pid);
}

static void wake_sleepers(seat *mine) {
    if (atomic_load(&mine->sleepers) > 0)
        syscall(SYS_futex, &mine->round, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void announce(fsdpc_rounds *rounds, int presence) {
    if (rounds->broken || getpid() != rounds->pid)
        return;
    seat *mine = seat_of(rounds, rounds->host->rank);
    atomic_store(&mine->presence, presence);
    wake_sleepers(mine);
    rounds->broken = true;
}

void fsdpc_rounds_leave(fsdpc_rounds *rounds) {
    announce(rounds, LEFT);
    fsdpc_window_close(&rounds->window);
}

void fsdpc_rounds_abandon(fsdpc_rounds *rounds) { announce(rounds, ABANDONED); }

fsdpc_status fsdpc_rounds_check(const fsdpc_rounds *rounds, fsdpc_error *error) {
    if (getpid() != rounds->pid)
        return fsdpc_fail(error, FSDPC_BAD_USAGE,
                          "a forked child cannot use its parent's sharded model");
    if (rounds->broken)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, FSDPC_OUT_OF_STEP);
    return FSDPC_OK;
}

char *fsdpc_rounds_outbox(const fsdpc_rounds *rounds) {
    return slot_of(rounds, rounds->host->rank, rounds->round + 1);
}

const char *fsdpc_rounds_inbox(const fsdpc_rounds *rounds, int rank) {
    return slot_of(rounds, rank, rounds->round);
}

// A peer is one round behind this rank, level with it, or one ahead.
static bool has_arrived(const fsdpc_rounds *rounds, int rank) {
    return atomic_load(&seat_of(rounds, rank)->round) != rounds->round - 1;
}

// Why a rank will never arrive, or NULL. A process cannot see its own locks, so ranks that are
// threads of this one are taken to be alive.
static const char *absence(const fsdpc_rounds *rounds, int rank) {
    seat *peer = seat_of(rounds, rank);
    int holder = atomic_load(&peer->holder);
    bool dead = holder && holder != rounds->pid && !fsdpc_window_is_held(&rounds->window, rank);
    int presence = atomic_load(&peer->presence);
    if (has_arrived(rounds, rank)) // read last: it may have arrived and then left
        return NULL;
    if (presence == ABANDONED)
        return "gave up after an error or an interrupt; see its output for the cause";
    if (presence == LEFT)
        return "has exited or dropped its process group; every rank must run the same steps";
    return dead ? "has died or exited; see its output for the cause" : NULL;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static fsdpc_status keep_waiting(const fsdpc_rounds *rounds, int rank, double waited,
                                 fsdpc_error *error) {
    const fsdpc_host *host = rounds->host;
    double timeout;
    FSDPC_TRY(host->poll(host->context, &timeout, error));
    for (int r = rank; r < host->world; r++) {
        const char *reason = absence(rounds, r);
        if (reason)
            return fsdpc_fail(error, FSDPC_PEER, "rank %d %s", host->job_ranks[r], reason);
    }
    if (waited > timeout && !has_arrived(rounds, rank))
        return fsdpc_fail(error, FSDPC_TIMEOUT,
                          "timed out after %g s waiting for rank %d; if it is only slow, raise the "
                          "process group's timeout",
                          timeout, host->job_ranks[rank]);
    return FSDPC_OK;
}

// `began` is when this meeting's wait became long, or 0 before that.
static fsdpc_status wait_for(const fsdpc_rounds *rounds, int rank, double *began,
                             fsdpc_error *error) {
    seat *peer = seat_of(rounds, rank);
    for (int spin = 0; spin < SPINS && !has_arrived(rounds, rank); spin++)
        relax();
    while (!has_arrived(rounds, rank)) {
        if (*began == 0)
            *began = fsdpc_now();
        if (fsdpc_now() - *began < YIELD_SECONDS) {
            sched_yield();
            continue;
        }
        struct timespec nap = {0, SLEEP_NANOSECONDS};
        atomic_fetch_add(&peer->sleepers, 1);
        if (atomic_load(&peer->presence) == PRESENT)
            syscall(SYS_futex, &peer->round, FUTEX_WAIT, rounds->round - 1, &nap, NULL, 0);
        atomic_fetch_sub(&peer->sleepers, 1);
        if (!has_arrived(rounds, rank))
            FSDPC_TRY(keep_waiting(rounds, rank, fsdpc_now() - *began, error));
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_rounds_meet(fsdpc_rounds *rounds, int64_t topic, fsdpc_error *error) {
    seat *mine = seat_of(rounds, rounds->host->rank);
    mine->topics[(rounds->round + 1) % 2] = topic;
    atomic_store(&mine->round, ++rounds->round);
    wake_sleepers(mine);
    double began = 0;
    for (int r = 0; r < rounds->host->world; r++)
        FSDPC_TRY(wait_for(rounds, r, &began, error));
    rounds->waited += began ? fsdpc_now() - began : 0;
    for (int r = 0; r < rounds->host->world; r++)
        if (seat_of(rounds, r)->topics[rounds->round % 2] != topic)
            return fsdpc_fail(error, FSDPC_PEER,
                              "out of step with rank %d: one of the two has dropped a collective "
                              "after an error; see its output for the cause",
                              rounds->host->job_ranks[r]);
    return FSDPC_OK;
}
