/* The votes of csrc/core/vote.c, with the schedules of schedule.c and the fences of turns.c.
 *
 * Each rank runs any passes, of any length, over two units. After a backward with sync or a join it
 * blocks in a collective of the script's own. Up to FAULTS times, a rank dies, runs out of memory,
 * has other settings, cannot serve, or leaves a unit out of its optimizer step. After an error it
 * goes on if it may. The checks:
 *   - the ranks' nth launches are the same;
 *   - their nth messages are of the same kind, and so of the same size;
 *   - no rank waits in vain unless another has stopped, and each vote grants some request or fails,
 *     so on routes that end every request is granted;
 *   - without a fault no vote fails, unless one rank syncs while another has joined;
 *   - a rank has a part in reductions only during its own backward with sync;
 *   - a gather that mixes optimizer steps fails on every rank: before it is launched if they share
 *     memory, and otherwise before its pass ends.
 *
 * Records of passes are left out: at any vote, a rank may offer any launches of its phase. A launch
 * does not wait, but without a fault all ranks have launched the same whenever they all wait.
 *
 * Define RANKS (2 or 3), FAULTS, and SCHEDULED: the most launches that follow a vote, which is 0
 * for ranks that share memory. A BUG_ name seeds that fault.
 */

#define FORWARD 0
#define BACKWARD 1
#define SYNC 2
#define JOINED 3

/* Jobs: 1 and 2 gather that unit, and 3 and 4 reduce it. A schedule has one in each digit. */
#define FENCE 5
#define BASE 5
#define unit_of(job) ((job - 1) % 2)
#define is_gather(job) (job <= 2)
#define is_reduction(job) (job == 3 || job == 4)

#define LOG ((FAULTS + 1) * (SCHEDULED + 2))
#define each(r) for (r : 0 .. RANKS - 1)
#define of_all(is) (is(0) && is(1) && is(RANKS - 1))
#define of_any(is) (is(0) || is(1) || is(RANKS - 1))

mtype = { BALLOT, CONFIRMATION, REPORT, SCRIPT, STOPPED }; /* where a rank waits */
mtype = { AGREED, DISSENT, REFUSED, UNEXPLAINED, BROKEN }; /* what a round comes to */

typedef Rank {
    mtype at; /* or 0, while it runs */
    byte want, phase, steps[2];
    byte sequence, launched;
    byte unchecked, scheduled_phase;
    short schedule;
    bool rigid, out_of_step
};
Rank ranks[RANKS];
#define my ranks[me]

mtype outcome;
byte errand, errand_phase;
bool timed_out;

/* What only the checks know. The log holds the launches that some rank has yet to make. */
byte launches[LOG], launch_steps[LOG];
byte faults;
bool mixed, progress = true;

hidden byte r, i, winner, same_kind, no_deadlock;

#define may_fail (faults < FAULTS)
#define is_sound (outcome == AGREED || outcome == DISSENT)
#define same_job(r, job, its_phase) \
    (ranks[r].want == job && (job != FENCE || ranks[r].phase == its_phase))

/* ---- A rank. It learns of the others only where it waits, so one order of running is enough. */

#define waits(r) (ranks[r].at != 0)
#define is_my_turn (!waits(me) && (me < 1 || waits(0)) && (me < 2 || waits(1)))

inline wait_in(place) {
    if
    :: may_fail -> faults++; goto stop
    :: my.at = place
    fi;
    is_my_turn;
    if
    :: timed_out -> goto stop
    :: else
    fi
}

inline launch(job) {
    d_step {
        assert(!is_reduction(job) || my.phase == SYNC);
        if
        :: launches[my.launched] == 0 ->
            launches[my.launched] = job;
            launch_steps[my.launched] = my.steps[unit_of(job)]
        :: else ->
            assert(launches[my.launched] == job);
            mixed = mixed || is_gather(job) && launch_steps[my.launched] != my.steps[unit_of(job)];
            assert(SCHEDULED > 0 || !mixed)
        fi;
        my.launched++
    }
}

inline settle_without_memory() {
#ifndef BUG_FAILURE_COUNTED
    my.sequence--;
#endif
#ifndef BUG_SCHEDULE_KEPT
    my.schedule = 0;
#endif
    faults++
}

active [RANKS] proctype rank() {
    byte me = _pid, job;
    atomic {
        is_my_turn;
begin_pass: /* One that asks for nothing has no fence, unless it syncs or joins. */
        my.want = 0;
        if
        :: my.phase = FORWARD
        :: my.phase = BACKWARD
        :: my.phase = SYNC
        :: my.phase = JOINED
        fi;
request:
        if
        :: my.phase != JOINED -> my.want = 1
        :: my.phase != JOINED -> my.want = 2
        :: my.phase == SYNC -> my.want = 3
        :: my.phase == SYNC -> my.want = 4
        :: my.want != 0 || my.phase >= SYNC ->
#ifdef BUG_NO_FENCE
            if
            :: my.phase == SYNC -> goto end_pass
            :: else
            fi;
#endif
            my.want = FENCE
        fi;
        if
        :: may_fail && my.want != FENCE -> faults++; my.rigid = true
        :: may_fail -> faults++; goto raise
        :: my.rigid = false
        fi;

vote:
        job = my.schedule % BASE;
        if
        :: job != 0 && (job == my.want || !my.rigid) ->
            my.schedule = my.schedule / BASE;
#ifndef BUG_SCHEDULED_STEPS_UNCHECKED
            my.unchecked = (FAULTS + 2) * my.unchecked + my.steps[unit_of(job)];
#endif
            goto granted
        :: else -> job = 0; my.schedule = 0; my.scheduled_phase = 0
        fi;
        wait_in(BALLOT);
        if
        :: !is_sound -> goto refused
        :: is_sound && errand == FENCE ->
            if
#ifdef BUG_UNANIMOUS_FENCE
            :: outcome == AGREED -> goto end_pass
#else
            :: same_job(me, FENCE, errand_phase) -> goto end_pass
#endif
            :: else -> goto vote
            fi
        :: outcome == DISSENT && errand != FENCE ->
            if
            :: may_fail && errand != my.want -> faults++; goto raise /* in getting ready to serve */
            :: true
            fi;
            job = errand;
            wait_in(CONFIRMATION);
            if
            :: outcome != AGREED -> goto refused
            :: else
            fi
        :: outcome == AGREED && errand != FENCE -> job = errand
        fi;

granted:
        my.sequence++;
        if
        :: may_fail -> settle_without_memory(); goto raise
        :: may_fail -> faults++; goto stop
        :: launch(job)
        fi;
        if
        :: job == my.want -> progress = true; goto request
        :: else -> goto vote
        fi;

end_pass:
        progress = true;
        assert(!mixed);
        if
        :: my.phase == SYNC ->
            if
            :: my.steps[0]++; my.steps[1]++
            :: may_fail -> faults++; my.steps[0]++
            :: may_fail -> faults++; my.steps[1]++
            fi
        :: else
        fi;
        if
        :: my.phase >= SYNC -> my.want = 0; my.phase = FORWARD; wait_in(SCRIPT)
        :: else
        fi;
        goto begin_pass;

refused:
        job = 0;
        if
        :: outcome == BROKEN -> goto stop
        :: outcome == UNEXPLAINED ->
            if
            :: may_fail -> /* no memory for the explanation */
                faults++;
#ifndef BUG_HALF_EXPLAINED
                goto stop
#endif
            :: wait_in(REPORT)
            fi
        :: else
        fi;
        if
        :: my.out_of_step -> goto stop
        :: else
        fi;
raise:
        progress = true;
#ifndef BUG_NO_DROP_OUT
        my.schedule = (my.scheduled_phase == SYNC -> 0 : my.schedule);
#endif
        goto begin_pass;

stop:
        job = 0;
        my.want = 0;
        my.phase = 0;
        my.schedule = 0;
        my.at = STOPPED
    }
}

/* ---- A round. Every rank sees the same ballots, so they are counted once. */

#define place_in_pass(r) \
    (ranks[r].want == FENCE -> 4 : (ranks[r].phase == FORWARD -> unit_of(ranks[r].want) : \
     2 * (1 - unit_of(ranks[r].want)) + is_reduction(ranks[r].want)))
#ifdef BUG_REDUCTIONS_FIRST
#define order(r) (is_reduction(ranks[r].want) -> 0 : 1 + 5 * ranks[r].phase + place_in_pass(r))
#else
#define order(r) (5 * ranks[r].phase + place_in_pass(r))
#endif

#define has_stopped(r) (ranks[r].at == STOPPED)
#define in_script(r) (ranks[r].at == SCRIPT)
#define reports(r) (ranks[r].at == REPORT)
#define votes(r) (ranks[r].at == BALLOT)
#define confirms(r) (ranks[r].at == CONFIRMATION)
#define is_rigid(r) ranks[r].rigid
#define has_joined(r) (ranks[r].phase == JOINED)
#define dissents(r) (!same_job(r, ranks[0].want, ranks[0].phase))
#define other_phase(r) (ranks[r].phase != ranks[0].phase)
#define other_sequence(r) (ranks[r].sequence != ranks[0].sequence)
#define other_past(r) (ranks[r].unchecked != ranks[0].unchecked)
#define other_steps(r) (ranks[r].steps[unit_of(errand)] != ranks[0].steps[unit_of(errand)])
#define other_schedule(r) (ranks[r].schedule != ranks[0].schedule)
#define has_launched(r) (ranks[r].launched > 0)
#define has_stepped(r) (ranks[r].steps[i] > 0)

/* Takes away what all ranks have in common, so that routes of any length have few states. */
inline forget() {
    do
    :: of_all(has_launched) ->
        each(r) { ranks[r].launched--; ranks[r].sequence-- }
        for (i : 1 .. LOG - 1) {
            launches[i - 1] = launches[i];
            launch_steps[i - 1] = launch_steps[i]
        }
        launches[LOG - 1] = 0;
        launch_steps[LOG - 1] = 0
    :: else -> break
    od;
    for (i : 0 .. 1) {
        if
        :: of_all(has_stepped) -> each(r) { ranks[r].steps[i]-- }
        :: else
        fi
    }
    assert(faults > 0 || !of_any(has_launched))
}

inline count() {
    assert(progress);
    progress = false;
    winner = 0;
    each(r) { winner = (order(r) < order(winner) -> r : winner) }
    errand = ranks[winner].want;
    errand_phase = ranks[winner].phase;
    if
#ifndef BUG_SEQUENCE_UNCHECKED
    :: of_any(other_sequence) ->
        each(r) { ranks[r].out_of_step = true }
        outcome = UNEXPLAINED
#endif
    :: else ->
        outcome = (of_any(other_past) -> REFUSED :
                   (of_any(dissents) -> (of_any(is_rigid) -> UNEXPLAINED : DISSENT) : AGREED))
    fi;
    assert(faults > 0 || is_sound);
#ifndef BUG_JOIN_UNCHECKED
    outcome = (is_sound && errand_phase == SYNC && of_any(has_joined) -> REFUSED : outcome);
#endif
    each(r) { ranks[r].unchecked = 0 }
}

inline check_bucket() {
    if
    :: may_fail -> faults++; outcome = UNEXPLAINED /* some rank lacks it, or has other settings */
#ifndef BUG_STEPS_UNCHECKED
    :: of_any(other_steps) -> assert(faults > 0); outcome = REFUSED
    :: !of_any(other_steps) -> outcome = AGREED
#else
    :: outcome = AGREED
#endif
    fi
}

/* Offers count only in an even vote, so they are chosen there. One rank's may be another. */
inline compare_offers() {
    do
    :: length < SCHEDULED ->
        if
        :: job = 1
        :: job = 2
        :: errand_phase == SYNC -> job = 3
        :: errand_phase == SYNC -> job = 4
        fi;
        d_step { each(r) { ranks[r].schedule = BASE * ranks[r].schedule + job }; length++ }
    :: break
    od;
    if
    :: length > 0 -> ranks[0].schedule = ranks[0].schedule - job + job % 2 + 1
    :: true
    fi;
    d_step {
#ifndef BUG_OFFERS_UNCHECKED
        if
        :: of_any(other_schedule) -> each(r) { ranks[r].schedule = 0 }
        :: else
        fi;
#endif
        each(r) { ranks[r].scheduled_phase = (ranks[r].schedule -> errand_phase : 0) }
        length = 0;
        job = 0
    }
}

active proctype rounds() {
    byte length, job;
    do
    :: atomic {
        of_all(waits);
        same_kind = !of_any(reports) || !of_any(votes) && !of_any(confirms);
        assert(same_kind);
        if
        :: of_any(has_stopped) ->
            d_step {
                assert(faults > 0);
                timed_out = true;
                each(r) { ranks[r].at = (has_stopped(r) -> STOPPED : 0) }
                skip
            }
            break
        :: else
        fi;
        d_step {
            no_deadlock = of_all(in_script) || !of_any(in_script);
            assert(no_deadlock);
            forget()
        }
        if
        :: of_all(votes) ->
            d_step { count() }
            if
            :: outcome == AGREED && errand != FENCE ->
                check_bucket();
                if
                :: outcome == AGREED && !of_any(other_phase) -> compare_offers()
                :: else
                fi
            :: else
            fi
        :: of_all(confirms) -> check_bucket()
        :: of_all(reports) || of_all(in_script) -> errand = 0; errand_phase = 0
        :: else -> assert(faults > 0); outcome = BROKEN /* a ballot meets a confirmation */
        fi;
        d_step {
            mixed = mixed && is_sound;
            each(r) { ranks[r].at = 0 }
            skip
        }
    }
    od
}
