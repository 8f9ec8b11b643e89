// Streams: their order, as vector clocks, and when their work really runs.
//
// Torch's CPU operators finish at once, so torch's streams run their work at once too. A side
// stream, which is one made through the driver, queues its work. Races are found from the clocks,
// so finding one never depends on when that work runs.
#include "machine.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <deque>
#include <random>
#include <thread>
#include <unistd.h>

namespace machine {

using Time = std::chrono::steady_clock;

struct Stream {
    struct Queued {
        uint64_t tick;
        Clock after;
        Time::time_point since;
        std::unique_ptr<Task> task;
    };

    int id = 0;
    bool side = false;
    uint64_t stuck_from = UINT64_MAX; // the first operation that will never finish
    Clock clock;
    std::string last; // what the latest operation was
    std::deque<Queued> queue;
    std::vector<Moment> waits; // a side stream's wait is named by the operation that follows it
};

namespace {

auto &streams = *new std::deque<Stream>(1);
thread_local Stream *current;

void join(Clock &clock, const Clock &other) {
    clock.resize(std::max(clock.size(), other.size()));
    for (size_t i = 0; i < other.size(); i++)
        clock[i] = std::max(clock[i], other[i]);
}

uint64_t tick_of(const Clock &clock, const Stream &stream) {
    return (size_t)stream.id < clock.size() ? clock[stream.id] : 0;
}

// Runs as much as can run now of what comes before `clock`, on every stream but `except`.
Task::State run_before(const Clock &clock, const Stream *except = nullptr);

Task::State run_until(Stream &stream, uint64_t tick) {
    while (tick < stream.stuck_from && !stream.queue.empty() && stream.queue[0].tick <= tick) {
        Task::State state = run_before(stream.queue[0].after, &stream);
        if (state == Task::DONE)
            state = stream.queue[0].task->run();
        if (state == Task::WAITING)
            return state;
        if (state == Task::STUCK)
            stream.stuck_from = stream.queue[0].tick;
        else
            stream.queue.pop_front();
    }
    return tick < stream.stuck_from ? Task::DONE : Task::STUCK;
}

Task::State run_before(const Clock &clock, const Stream *except) {
    Task::State result = Task::DONE;
    for (Stream &stream : streams)
        if (Task::State state =
                &stream == except ? Task::DONE : run_until(stream, tick_of(clock, stream));
            state != Task::DONE && result != Task::STUCK)
            result = state;
    return result;
}

// Runs all that the stream has waited for, unless that is stuck: then the host goes on, as on a
// card.
void catch_up(Lock &lock, Stream *stream) {
    for (Clock clock = stream->clock; run_before(clock) == Task::WAITING;)
        lock.pause();
}

// "early" runs all it can at every chance, "shuffled" some of it, and "late" nothing.
void take_chance() {
    static std::minstd_rand random(number("seed") + 1);
    std::string timing = setting("timing");
    for (Stream &stream : streams)
        if (stream.queue.empty() || timing == "late")
            continue;
        else if (timing == "early")
            run_until(stream, stream.queue.back().tick);
        else if (random() % 3 == 0)
            run_until(stream, stream.queue[random() % stream.queue.size()].tick);
}

// A card works whether or not its host waits. So even late work runs once another rank needs it,
// or before a watchdog would call it hung.
void work_in_background() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (;; usleep(2000)) {
        Lock lock(__func__);
        for (Stream &stream : streams) {
            uint64_t due = 0;
            for (Stream::Queued &queued : stream.queue)
                if (queued.task->wanted() ||
                    Time::now() - queued.since > std::chrono::seconds(number("patience", 1)))
                    due = queued.tick;
            run_until(stream, due);
        }
    }
}

// Applies a wait, unless it is of the class that the test has removed.
void apply_wait(Stream &stream, const std::string &waiter, const Moment &moment) {
    std::string name = waiter + " after " + (streams[moment.stream].side ? moment.what : "compute");
    note("wait", {stream.id, stream.clock, name});
    if (name != setting("ignored_wait"))
        join(stream.clock, moment.clock);
}

void settle_waits(Stream &stream, const std::string &waiter) {
    for (const Moment &moment : stream.waits)
        apply_wait(stream, waiter, moment);
    stream.waits.clear();
}

} // namespace

Stream *find_stream(void *handle, const char *call) {
    for (Stream &stream : streams)
        if (handle_of(&stream) == handle)
            return &stream;
    fault("%s was given a stream that does not exist", call);
    return nullptr;
}

Stream *current_stream() { return current ? current : &streams[0]; }

void *handle_of(Stream *stream) { return stream->id ? stream : nullptr; }

Stream *create_stream(bool side) {
    static std::once_flag started;
    if (side)
        std::call_once(started, [] { std::thread(work_in_background).detach(); });
    Stream &stream = streams.emplace_back();
    stream.id = (int)streams.size() - 1;
    stream.side = side;
    return &stream;
}

bool is_side(Stream *stream) { return stream->side; }

Moment advance(Stream *stream, const std::string &what) {
    take_chance();
    settle_waits(*stream, what);
    stream->clock.resize(streams.size());
    stream->clock[stream->id]++;
    stream->last = what;
    return latest(stream);
}

Moment latest(Stream *stream) {
    settle_waits(*stream, "nothing");
    stream->clock.resize(streams.size());
    return {stream->id, stream->clock, stream->last};
}

Moment latest(int stream) { return latest(&streams[stream]); }

void wait_for(Lock &lock, Stream *stream, const Moment &moment) {
    if (stream->side)
        return stream->waits.push_back(moment);
    apply_wait(*stream, "compute", moment);
    catch_up(lock, stream);
}

bool finished(const Moment &moment) {
    return std::all_of(streams.begin(), streams.end(), [&](const Stream &stream) {
        return stream.queue.empty() || stream.queue[0].tick > tick_of(moment.clock, stream);
    });
}

void enqueue(Lock &lock, Stream *stream, std::unique_ptr<Task> task) {
    uint64_t tick = stream->clock[stream->id];
    stream->queue.push_back({tick, stream->clock, Time::now(), std::move(task)});
    if (stream->side)
        take_chance();
    else
        catch_up(lock, stream);
}

// ---- Torch's streams

extern "C" void *double_new_stream() {
    Lock lock(__func__);
    return create_stream(false);
}

extern "C" void *double_swap_stream(void *handle) {
    Lock lock(__func__);
    void *before = handle_of(current_stream());
    current = find_stream(handle, __func__);
    return before;
}

// The user's own wait, which no test removes.
extern "C" void double_wait_stream(void *waiter, void *other) {
    Lock lock(__func__);
    Stream *stream = find_stream(waiter, __func__);
    join(stream->clock, latest(find_stream(other, __func__)).clock);
    catch_up(lock, stream);
}

// How many operations the side streams have been given, and how many the current stream follows.
extern "C" void double_count_side_work(uint64_t *launched, uint64_t *followed) {
    *launched = *followed = 0;
    if (forked())
        return;
    Lock lock(__func__);
    for (Stream &stream : streams)
        if (stream.side) {
            *launched += tick_of(stream.clock, stream);
            *followed += tick_of(current_stream()->clock, stream);
        }
}

extern "C" size_t double_count_queued() {
    Lock lock(__func__);
    size_t count = 0;
    for (Stream &stream : streams)
        for (Stream::Queued &queued : stream.queue)
            count += queued.task->is_collective();
    return count;
}

extern "C" void double_mark(const char *what) {
    Lock lock(__func__);
    note("mark", advance(current_stream(), what));
}

} // namespace machine
