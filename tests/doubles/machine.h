// The pretended GPU that the doubles share: its streams, its memory and a record of what it saw.
// Unless a function says otherwise, its caller holds a Lock.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace machine {

// For each stream, how many of its operations are known to come earlier.
using Clock = std::vector<uint64_t>;

// A place in the order of one stream.
struct Moment {
    int stream = 0;
    Clock clock;
    std::string what;

    bool precedes(const Clock &later) const {
        return clock.empty() || ((size_t)stream < later.size() && clock[stream] <= later[stream]);
    }
};

// ---- record.cpp

// Guards the whole machine. In a forked child, taking it ends the process.
class Lock {
  public:
    explicit Lock(const char *call);
    // Lets the other threads and ranks run for a moment.
    void pause();

  private:
    std::unique_lock<std::mutex> held_;
    int pauses_ = 0;
};

bool forked(); // needs no lock

__attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

// Adds to the journal, if a test keeps one.
// `size` is in bytes for memory and traffic, and counts collectives for a launch of them.
void note(const char *kind, const Moment &, int64_t size = 0);

// What a test has set, or else "" or `fallback`.
std::string setting(const char *name);
int64_t number(const char *name, int64_t fallback = 0);

// ---- streams.cpp

// Work on a side stream. No function blocks.
struct Task {
    enum State { WAITING, DONE, STUCK };
    virtual ~Task() = default;
    virtual State run() = 0;
    // Whether another rank cannot go on until this has run.
    virtual bool wanted() = 0;
    virtual bool is_collective() { return false; }
};

struct Stream;

// NULL, after a fault, unless the handle is of a live stream. The null handle is torch's default.
Stream *find_stream(void *handle, const char *call);
Stream *current_stream();
void *handle_of(Stream *);
Stream *create_stream(bool side);
bool is_side(Stream *);

// Places an operation after the stream's earlier ones.
Moment advance(Stream *, const std::string &what);
// Where the stream stands.
Moment latest(Stream *);
Moment latest(int stream);
// Orders the stream's later operations after a moment.
void wait_for(Lock &, Stream *, const Moment &);
bool finished(const Moment &);

// Queues the work of the stream's latest operation.
void enqueue(Lock &, Stream *, std::unique_ptr<Task>);

// ---- memory.cpp

struct Block;
using BlockRef = std::shared_ptr<Block>;

// Memory that the current stream may have been using until now. It replaces what it overlaps.
void add_block(void *data, int64_t bytes, const std::string &kind);
void free_block(const void *data);
// The block's next user will wait for all that the stream has been given when it is freed.
void record_stream(const void *data, Stream *);
bool is_live(const BlockRef &);
// Records an access, and reports any other that it races with.
// Gives the live block that holds the range; or NULL, after a fault, if there is none.
BlockRef access(const void *data, int64_t bytes, bool write, const Moment &);

// ---- launch.cpp

struct Kernel;

const Kernel *find_kernel(const std::string &name);
// False, after a fault, if the launch is not one that the kernel can take.
bool launch(Lock &, const Kernel *, unsigned blocks, unsigned threads, const void *table, Stream *);

// ---- driver.cpp

// False, after a fault, unless the primary context is current on this thread.
bool has_context(const char *call);

} // namespace machine
