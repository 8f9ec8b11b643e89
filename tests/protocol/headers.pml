/* The headers of csrc/core/comm.c, with the prediction of history.c.
 *
 * Ranks follow any one script of launches. Up to FAULTS times, a rank departs from it or runs out
 * of memory, and goes on if it may. A rank may also die before any message or launch. Neither a
 * message nor a launch waits for the peers. The checks:
 *   - the ranks' nth launches are the same;
 *   - their nth messages are of the same kind, and so of the same size;
 *   - without a fault there is no mismatch, and without a dead or failed rank no timeout, except
 *     across hosts after a fault.
 *
 * Define RANKS, STEPS and FAULTS, and NEARBY for ranks that share memory. A BUG_ name seeds that
 * fault.
 */

#define MESSAGES (2 * STEPS)
#define NONE 0   /* launches are 1 and 2 */
#define REPORT 3 /* any other message is a header: launch + 4 * sequence */
#define context (3 * before_last + last)

typedef Trace {
    byte sent, messages[MESSAGES];
    byte launched, launches[STEPS];
};
Trace traces[RANKS];
byte script[STEPS];
byte faults;
bool stopped; /* some rank has ended early */

#define theirs(r) traces[r].messages[traces[me].sent - 1]
#define answered(r) (traces[r].sent >= traces[me].sent)
#define all_answered (answered(0) && answered(1) && answered(RANKS - 1))

inline may_die() {
    if
    :: goto stop
    :: true
    fi
}

inline exchange(message) {
    may_die();
    d_step {
        traces[me].messages[traces[me].sent] = message;
        traces[me].sent++;
        for (r : 0 .. RANKS - 1) {
            assert(!answered(r) || (theirs(r) == REPORT) == (message == REPORT))
        }
        r = 0
    }
    if
    :: all_answered
    :: timeout ->
#ifdef NEARBY
        assert(stopped);
#else
        assert(stopped || faults > 0);
#endif
        goto stop
    fi
}

/* Goes to `next` after a mismatch that leaves the group usable. */
inline compare() {
    exchange(wish + 4 * sequence);
    d_step {
        for (r : 0 .. RANKS - 1) {
#ifndef BUG_SEQUENCE_UNCHECKED
            out_of_step = out_of_step || theirs(r) / 4 != sequence;
#endif
            differs = differs || theirs(r) % 4 != wish
        }
        r = 0
    }
    if
    :: differs || out_of_step ->
        assert(faults > 0);
        differs = false;
        if
        :: faults < FAULTS -> /* no memory for the explanation */
            faults++;
#ifndef BUG_HALF_EXPLAINED
            out_of_step = true
#endif
        :: true -> exchange(REPORT)
        fi;
        if
        :: out_of_step -> goto stop
        :: else -> goto next
        fi
    :: else
    fi
}

inline launch() {
    d_step {
        for (r : 0 .. RANKS - 1) {
            assert(traces[r].launched <= traces[me].launched ||
                   traces[r].launches[traces[me].launched] == wish)
        }
        r = 0;
        traces[me].launches[traces[me].launched] = wish;
        traces[me].launched++
    }
}

inline settle_without_memory() {
    d_step {
#ifndef BUG_FAILURE_COUNTED
        sequence--;
#endif
#ifndef BUG_HISTORY_KEPT
        for (r : 0 .. 8) { lessons[r] = NONE }
        before_last = NONE;
        last = NONE;
#endif
        r = 0
    }
}

/* A rank acts on the others only by appending to its trace, so it may run until it has to wait. */
proctype rank(byte me) {
    byte step, wish, sequence, r;
    byte lessons[9], before_last, last;
    bool differs, out_of_step;
    atomic {
        for (step : 0 .. STEPS - 1) {
            if
            :: wish = script[step]
            :: faults < FAULTS -> faults++; wish = 3 - script[step]
            fi;
#ifdef NEARBY
            compare();
#else
            if
            :: lessons[context] != wish -> compare()
            :: else
            fi;
            lessons[context] = wish;
            before_last = last;
            last = wish;
#endif
            sequence++;
            may_die();
            if
            :: true -> launch()
            :: faults < FAULTS -> faults++; settle_without_memory()
            fi;
next:
            wish = NONE
        }
        goto done;
stop:
        stopped = true;
done:
        skip
    }
}

init {
    byte i;
    atomic {
        script[0] = 1;
        for (i : 1 .. STEPS - 1) {
            if
            :: script[i] = 1
            :: script[i] = 2
            fi
        }
        for (i : 0 .. RANKS - 1) { run rank(i) }
    }
}
