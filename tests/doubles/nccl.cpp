// The double of libnccl, written from nccl.h and NCCL's user guide.
//
// The ranks of a communicator share a file: a board of counters, then one mailbox each. A
// collective runs in two halves. A rank posts its call and its input; once all have, it reads
// theirs.
#include "machine.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <fcntl.h>
#include <set>
#include <sys/mman.h>
#include <unistd.h>

namespace machine {
namespace {

enum Result {
    SUCCESS,
    CUDA_ERROR,
    SYSTEM_ERROR,
    INVALID_ARGUMENT = 4,
    INVALID_USAGE,
    REMOTE_ERROR,
    IN_PROGRESS
};
enum Type { FLOAT16 = 6, FLOAT32, FLOAT64, BFLOAT16 };
enum Kind { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE };

const char *const KINDS[] = {"all-gather", "reduce-scatter", "all-reduce"};
const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2}; // by ncclDataType_t
constexpr int MOST_RANKS = 8;
constexpr size_t MAILBOX = 1 << 28;

struct Id {
    char path[128];
};

// What every rank must pass alike.
struct Call {
    size_t kind, type, count, place_in_group, group_size;
};

struct Board {
    std::atomic<int> arrived;
    std::atomic<uint64_t> wanted; // the latest collective that some rank has tried to run
    struct {
        std::atomic<uint64_t> posted, done;
        Call call;
        pid_t process;
    } ranks[MOST_RANKS];
};

struct Communicator {
    int rank, world;
    Board *board;
    uint64_t launched = 0;
    Moment latest = {};
    Result failure = SUCCESS;
    bool blocking = true, finalized = false;
    // A non-blocking one's latest call, which happens when it has been asked about often enough.
    std::function<Result(Lock &)> pending = {};
    int questions = 0;

    Result defer(std::function<Result(Lock &)> call) {
        pending = call;
        questions = 0;
        return IN_PROGRESS;
    }

    std::set<pid_t> processes() const {
        std::set<pid_t> all;
        for (int r = 0; r < world; r++)
            all.insert(board->ranks[r].process);
        return all;
    }

    bool has_lost_a_rank() const {
        return std::any_of(board->ranks, board->ranks + world,
                           [](auto &other) { return kill(other.process, 0) != 0; });
    }

    char *mailbox(int r) const { return (char *)board + 4096 + r * MAILBOX; }
};

auto &communicators = *new std::vector<Communicator *>;

// Adds along a ring that ends at `last`, and rounds at every hop.
template <class T> void add(const Communicator &comm, T *to, size_t first, size_t count, int last) {
    for (int hop = 1; hop <= comm.world; hop++) {
        const T *from = (const T *)comm.mailbox((last + hop) % comm.world) + first;
        for (size_t i = 0; i < count; i++)
            to[i] = hop == 1 ? from[i] : T(to[i] + from[i]);
    }
}

struct Collective {
    Call call;
    const char *send;
    char *receive;
    Communicator *comm;
    Stream *stream;
    uint64_t number = 0;
    BlockRef source = {}, target = {};

    size_t part() const { return call.count * SIZES[call.type]; }
    size_t sent() const { return part() * (call.kind == REDUCE_SCATTER ? comm->world : 1); }
    size_t received() const { return part() * (call.kind == ALL_GATHER ? comm->world : 1); }

    bool overlaps_badly() const {
        size_t offset = comm->rank * part();
        bool in_place = call.kind == ALL_GATHER       ? send == receive + offset
                        : call.kind == REDUCE_SCATTER ? receive == send + offset
                                                      : send == receive;
        return !in_place && send < receive + received() && receive < send + sent();
    }

    void deliver() const {
        size_t first = call.kind == REDUCE_SCATTER ? comm->rank * call.count : 0;
        int last = call.kind == REDUCE_SCATTER ? comm->rank : 0;
        if (call.kind == ALL_GATHER)
            for (int r = 0; r < comm->world; r++)
                memcpy(receive + r * part(), comm->mailbox(r), part());
        else if (call.type == FLOAT16)
            add(*comm, (c10::Half *)receive, first, call.count, last);
        else if (call.type == BFLOAT16)
            add(*comm, (c10::BFloat16 *)receive, first, call.count, last);
        else if (call.type == FLOAT32)
            add(*comm, (float *)receive, first, call.count, last);
        else
            add(*comm, (double *)receive, first, call.count, last);
        if (setting("wrong") == KINDS[call.kind])
            for (size_t i = 0; i < received(); i++)
                receive[i] ^= 1;
    }

    bool ranks_agree() const {
        for (int r = 0; r < comm->world; r++)
            if (const Call &other = comm->board->ranks[r].call;
                memcmp(&other, &call, sizeof call)) {
                fault("ranks disagree: launch %lu is %s of %zu x type %zu here, but %s of %zu x "
                      "type %zu on rank %d, or grouped differently",
                      number, KINDS[call.kind], call.count, call.type, KINDS[other.kind],
                      other.count, other.type, r);
                return false;
            }
        return true;
    }

    // False while it must wait for other ranks.
    bool run() const {
        Board &board = *comm->board;
        auto &mine = board.ranks[comm->rank];
        auto all = [&](auto test) {
            return std::all_of(board.ranks, board.ranks + comm->world, test);
        };
        for (uint64_t seen = board.wanted; seen < number;)
            board.wanted.compare_exchange_weak(seen, number);
        bool usable = source && target && is_live(source) && is_live(target);
        if (mine.posted < number) {
            if (!all([&](auto &rank) { return rank.done >= number - 1; }))
                return false;
            mine.call = call;
            if (usable)
                memcpy(comm->mailbox(comm->rank), send, sent());
            mine.posted = number;
        }
        if (!all([&](auto &rank) { return rank.posted >= number; }))
            return false;
        if (ranks_agree() && usable)
            deliver();
        mine.done = number;
        return true;
    }
};

// The collectives of one group, or one that is in none.
struct Launch : Task {
    std::vector<Collective> collectives;
    size_t next = 0;
    bool stuck = false, broken = false;

    State run() override {
        if (broken)
            collectives[0].comm->failure = REMOTE_ERROR;
        bool is_last_try = collectives[0].comm->has_lost_a_rank();
        while (!stuck && next < collectives.size() && collectives[next].run())
            next++;
        stuck |= is_last_try && next < collectives.size();
        return stuck ? STUCK : next < collectives.size() ? WAITING : DONE;
    }

    bool is_collective() override { return true; }

    bool wanted() override { return collectives[0].comm->board->wanted >= collectives[0].number; }
};

thread_local int depth;
thread_local std::vector<Collective> grouped;

Result misuse(Result result, const char *what) {
    fault("NCCL was given %s", what);
    return result;
}

bool exists(Communicator *comm) {
    return std::count(communicators.begin(), communicators.end(), comm);
}

// The settings "refused", "hung" and "broken" name a kind of collective: its launch fails, or it
// never ends, or it never ends and the communicator reports an asynchronous error.
Result launch_group(Lock &lock, const std::vector<Collective> &group) {
    auto task = std::make_unique<Launch>();
    task->collectives = group;
    const Collective &first = task->collectives[0];
    Communicator *comm = first.comm;
    Stream *stream = first.stream;
    std::string kind = KINDS[first.call.kind];
    if (setting("refused") == kind)
        return SYSTEM_ERROR;
    task->broken = setting("broken") == kind;
    task->stuck = task->broken || setting("hung") == kind;

    Moment now = advance(stream, kind);
    note("collective", now, (int64_t)task->collectives.size());
    // NCCL orders one communicator's collectives itself. Of two, it allows what FSDP2 has always
    // done: an all-reduce among some ranks beside a collective among others.
    for (Communicator *other : communicators)
        if (other != comm && !other->latest.precedes(now.clock) &&
            (other->processes() == comm->processes() ||
             (kind != KINDS[ALL_REDUCE] && other->latest.what != KINDS[ALL_REDUCE])))
            fault("collectives of two communicators may run at once, which can deadlock");
    comm->latest = now;
    size_t place = 0;
    for (Collective &each : task->collectives) {
        if (each.comm != comm || each.stream != stream)
            return misuse(INVALID_USAGE, "a group with several communicators or streams");
        each.number = ++comm->launched;
        each.call.place_in_group = place++;
        each.call.group_size = task->collectives.size();
        each.source = access(each.send, (int64_t)each.sent(), false, now);
        each.target = access(each.receive, (int64_t)each.received(), true, now);
    }
    enqueue(lock, stream, std::move(task));
    return SUCCESS;
}

Result flush(Lock &lock) {
    std::vector<Collective> group;
    group.swap(grouped);
    if (group.empty())
        return SUCCESS;
    if (group[0].comm->blocking)
        return launch_group(lock, group);
    return group[0].comm->defer([group](Lock &held) { return launch_group(held, group); });
}

Result submit(Kind kind, const void *send, void *receive, size_t count, unsigned type,
              unsigned operation, Communicator *comm, void *handle) {
    Lock lock(KINDS[kind]);
    Stream *stream = find_stream(handle, KINDS[kind]);
    if (!stream || !exists(comm))
        return misuse(INVALID_ARGUMENT, "a bad handle");
    if (comm->pending || comm->finalized)
        return misuse(INVALID_USAGE,
                      "a communicator that is still at work on a call, or finalized");
    if (type > BFLOAT16 || (kind != ALL_GATHER && (type < FLOAT16 || operation != 0)))
        return misuse(INVALID_ARGUMENT, "a reduction other than a sum of real numbers");
    if (count == 0) // NCCL drops it without telling the other ranks
        return misuse(SUCCESS, "a count of 0");
    Collective collective = {
        {kind, type, count, 0, 0}, (const char *)send, (char *)receive, comm, stream};
    if (collective.overlaps_badly())
        return misuse(INVALID_ARGUMENT, "buffers that overlap, but not as in place");
    if (((uintptr_t)send | (uintptr_t)receive) % 16)
        fault("NCCL was given a buffer that is not 16-byte aligned, which takes its slow path");
    if (collective.sent() > MAILBOX)
        return misuse(INVALID_ARGUMENT, "more than the double can carry");
    grouped.push_back(collective);
    return depth ? SUCCESS : flush(lock);
}

} // namespace

extern "C" {

Result ncclGetVersion(int *version) {
    Lock lock(__func__);
    *version = (int)number("nccl_version", 22809);
    return SUCCESS;
}

const char *ncclGetErrorString(Result result) {
    return result == REMOTE_ERROR   ? "remote process exited or there was a network error"
           : result == SYSTEM_ERROR ? "unhandled system error"
                                    : "invalid usage";
}

const char *ncclGetLastError(void *) { return "injected by the double"; }

Result ncclGetUniqueId(Id *id) {
    Lock lock(__func__);
    *id = {};
    snprintf(id->path, sizeof id->path, "%s/nccl-XXXXXX", setting("folder").c_str());
    int file = setting("failing") == __func__ ? -1 : mkstemp(id->path);
    bool made = file >= 0 && ftruncate(file, 4096 + MOST_RANKS * MAILBOX) == 0;
    close(file);
    return made ? SUCCESS : SYSTEM_ERROR;
}

Result ncclCommInitRank(Communicator **created, int world, Id id, int rank) {
    Lock lock(__func__);
    if (!has_context(__func__)) // which is how it knows the device
        return CUDA_ERROR;
    if (world < 2 || world > MOST_RANKS || rank < 0 || rank >= world)
        return misuse(INVALID_ARGUMENT, "a bad rank, or a world of one");
    id.path[sizeof id.path - 1] = '\0';
    int file = open(id.path, O_RDWR | O_CLOEXEC);
    void *shared =
        mmap(nullptr, 4096 + world * MAILBOX, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED)
        return misuse(SYSTEM_ERROR, "an id that ncclGetUniqueId did not make");
    Board *board = (Board *)shared;
    board->ranks[rank].process = getpid();
    if (++board->arrived > world)
        return misuse(INVALID_USAGE, "one id for two communicators");
    while (board->arrived < world)
        lock.pause();
    if (setting("failing") == __func__)
        return SYSTEM_ERROR;
    communicators.push_back(*created = new Communicator{rank, world, board});
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (!((*created)->blocking = !blocking || atoi(blocking)))
        (*created)->defer([](Lock &) { return SUCCESS; });
    return SUCCESS; // as NCCL does even then
}

Result ncclCommFinalize(Communicator *comm) {
    Lock lock(__func__);
    if (!exists(comm) || comm->pending || comm->finalized)
        return misuse(INVALID_ARGUMENT, "a communicator that cannot be finalized");
    auto finalize = [comm](Lock &held) {
        while (!finished(comm->latest))
            held.pause();
        comm->finalized = true;
        return SUCCESS;
    };
    return comm->blocking ? finalize(lock) : comm->defer(finalize);
}

// It stands for ncclCommAbort too, which may come at any time.
Result double_free_communicator(Communicator *comm) {
    Lock lock(__func__);
    return std::erase(communicators, comm) ? SUCCESS : misuse(INVALID_ARGUMENT, "a bad handle");
}

Result ncclCommDestroy(Communicator *comm) {
    if (Lock lock(__func__); exists(comm) && !comm->finalized)
        return misuse(INVALID_USAGE, "a communicator to destroy that was not finalized");
    return double_free_communicator(comm);
}

Result ncclCommGetAsyncError(Communicator *comm, Result *failure) {
    Lock lock(__func__);
    if (!exists(comm))
        return misuse(INVALID_ARGUMENT, "a bad handle");
    // Only the caller's questions count, so that it must ask, and not leave that to a watchdog.
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    bool is_watchdog = strcmp(thread, "fsdpc-watchdog") == 0;
    if (comm->pending && !is_watchdog && ++comm->questions == 3) {
        comm->failure = comm->pending(lock);
        comm->pending = {};
    }
    *failure = comm->pending ? IN_PROGRESS : comm->failure;
    return SUCCESS;
}

Result ncclGroupStart() {
    Lock lock(__func__);
    depth++;
    return SUCCESS;
}

Result ncclGroupEnd() {
    Lock lock(__func__);
    if (depth == 0)
        return misuse(INVALID_USAGE, "the end of a group that never started");
    return --depth ? SUCCESS : flush(lock);
}

Result ncclAllGather(const void *send, void *receive, size_t count, unsigned type,
                     Communicator *comm, void *stream) {
    return submit(ALL_GATHER, send, receive, count, type, 0, comm, stream);
}

Result ncclReduceScatter(const void *send, void *receive, size_t count, unsigned type,
                         unsigned operation, Communicator *comm, void *stream) {
    return submit(REDUCE_SCATTER, send, receive, count, type, operation, comm, stream);
}

Result ncclAllReduce(const void *send, void *receive, size_t count, unsigned type,
                     unsigned operation, Communicator *comm, void *stream) {
    return submit(ALL_REDUCE, send, receive, count, type, operation, comm, stream);
}

int double_count_communicators() {
    Lock lock(__func__);
    return (int)communicators.size();
}

int double_groups_open() { return depth; }

} // extern "C"
} // namespace machine
