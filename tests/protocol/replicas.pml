/* The two stages of hybrid sharding's reductions, in csrc/core/step.c, on two by two ranks.
 *
 * Ranks 0 and 1 shard together, as do 2 and 3; ranks 0 and 2 are replicas, as are 1 and 3. In a
 * backward with sync, each asks for any gathers and reductions of two units, and passes the shards'
 * fence and the replicas'. A rank that waits in one comm cannot serve in the other. The checks:
 *   - there is no deadlock;
 *   - every reduction has reached its second stage when its rank ends.
 *
 * A vote is one meeting here; votes.pml has its parts. Define LIMIT, the open reductions (1 or 2),
 * and FOLLOWING: how many of the two replicas' comms follow a schedule, which is the same for both.
 * A BUG_ name seeds that fault.
 */

/* Requests, in the order in which they precede each other. */
#define GATHER_B 1
#define REDUCE_B 2
#define GATHER_A 3
#define REDUCE_A 4
#define FENCE 5
#define is_reduction(job) (job == REDUCE_A || job == REDUCE_B)
#define unit_of(job) (job / 2 - 1)

#define SHARDS 0
#define REPLICAS 1
#define peer(comm) (me ^ (1 + comm))

#define CLOSED 0
#define FIRST_STAGE 1
#define SECOND_STAGE 2

typedef Seat {
    byte ballot, winner;
    bool even
};
typedef Rank {
    Seat seats[2];
    byte followed, awaited; /* scheduled launches: its own, and its peer's */
    bool has_ended
};
Rank ranks[4];
#define my ranks[me]

/* What follows a first launch for B, if both have asked for that. */
#define SCHEDULED 2
byte schedule[SCHEDULED];

/* A rank learns of the others only where it waits, so one order of running is enough. */
#define waits(r) \
    (ranks[r].seats[SHARDS].ballot || ranks[r].seats[REPLICAS].ballot || \
     ranks[r ^ 2].followed < ranks[r].awaited || ranks[r].has_ended)
#define is_my_turn \
    (!waits(me) && (me < 1 || waits(0)) && (me < 2 || waits(1)) && (me < 3 || waits(2)))

/* The second to arrive counts the ballots. */
inline vote(comm, request) {
    d_step {
        other = ranks[peer(comm)].seats[comm].ballot;
        if
        :: other == 0 -> my.seats[comm].ballot = request
        :: else ->
            my.seats[comm].winner = (other < request -> other : request);
            my.seats[comm].even = comm == REPLICAS && other == request;
            ranks[peer(comm)].seats[comm].winner = my.seats[comm].winner;
            ranks[peer(comm)].seats[comm].even = my.seats[comm].even;
            ranks[peer(comm)].seats[comm].ballot = 0
        fi;
        other = 0
    }
    is_my_turn
}

inline await_launches(count) {
    my.awaited = count;
    is_my_turn;
    my.awaited = 0
}

/* A rank waits for a launch that it serves. Its own stays in flight. */
inline take_turn_with_replicas(request) {
    do
    :: is_following && my.followed < SCHEDULED ->
        my.followed++;
        if
        :: schedule[my.followed - 1] == request -> flight[unit_of(request)] = my.followed; break
        :: else -> await_launches(my.followed)
        fi
    :: else ->
        vote(REPLICAS, request);
        d_step {
            is_mine = my.seats[REPLICAS].winner == request;
            is_following = me % 2 < FOLLOWING && !has_voted && my.seats[REPLICAS].even &&
                           request == REDUCE_B;
            has_voted = FOLLOWING > 0;
            my.seats[REPLICAS].winner = 0;
            my.seats[REPLICAS].even = false
        }
        if
        :: is_mine -> is_mine = false; break
        :: else
        fi
    od
}

inline pass_to_replicas(job) {
    if
    :: stage[unit_of(job)] == FIRST_STAGE ->
        take_turn_with_replicas(job);
        stage[unit_of(job)] = SECOND_STAGE
    :: else
    fi
}

inline retire_down_to(count) {
    do
    :: open > count ->
        pass_to_replicas(first[0]);
        d_step { first[0] = first[1]; first[1] = 0; open-- }
    :: else -> break
    od
}

inline finish(job) {
    pass_to_replicas(job);
    await_launches(flight[unit_of(job)]);
    d_step { stage[unit_of(job)] = CLOSED; flight[unit_of(job)] = 0 }
}

proctype rank(byte me) {
    byte want, granted, other;
    byte first[2], open, stage[2], flight[2];
    bool is_following, has_voted, is_mine;
    atomic {
        is_my_turn;
request:
        select (want : GATHER_B .. FENCE);
#ifdef BUG_ROOM_BEFORE_THE_VOTE
        if
        :: is_reduction(want) -> retire_down_to(LIMIT - 1)
        :: else
        fi;
#endif
#ifdef BUG_STAGES_END_BEFORE_THE_FENCE
        if
        :: want == FENCE -> retire_down_to(0)
        :: else
        fi;
#endif
        do
        :: vote(SHARDS, want);
            d_step { granted = my.seats[SHARDS].winner; my.seats[SHARDS].winner = 0 }
            if
            :: is_reduction(granted) ->
                retire_down_to(LIMIT - 1);
                finish(granted); /* that of an earlier use */
                vote(SHARDS, granted); /* the launch, which waits for the peer just so */
                d_step {
                    my.seats[SHARDS].winner = 0;
                    stage[unit_of(granted)] = FIRST_STAGE;
                    first[open] = granted;
                    open++
                }
            :: granted == FENCE -> break
            :: else
            fi;
            if
            :: granted == want -> granted = 0; goto request
            :: else -> granted = 0
            fi
        od;
        retire_down_to(0);
#ifndef BUG_NO_REPLICAS_FENCE
        take_turn_with_replicas(want);
#endif
        assert(stage[0] != FIRST_STAGE && stage[1] != FIRST_STAGE);
        await_launches(my.followed);
        my.has_ended = true
    }
}

init {
    byte i;
    atomic {
#if FOLLOWING > 0
        for (i : 0 .. SCHEDULED - 1) {
            if
            :: schedule[i] = REDUCE_A
            :: schedule[i] = REDUCE_B
            fi
        }
#endif
        for (i : 0 .. 3) { run rank(i) }
    }
}
