// Device memory: which blocks exist, and who last touched which of their bytes.
//
// The rules are those of torch's caching allocator. A block belongs to the stream that was current
// when it was allocated. Its previous user may still be queued there, and its next one may be
// queued there the moment it is freed.
#include "machine.h"

#include <map>
#include <set>
#include <tuple>

namespace machine {

struct Block {
    using Use = std::tuple<const char *, const char *, bool>; // begin, end, write

    char *begin, *end;
    std::string kind;
    int64_t id;
    int stream;
    bool live = true;
    std::set<int> recorded = {};                    // streams
    std::map<int, std::map<Use, Moment>> uses = {}; // by stream; the latest of each
};

namespace {

auto &blocks = *new std::map<const char *, BlockRef>; // freed ones stay until they are replaced

BlockRef block_at(const void *data) {
    auto next = blocks.upper_bound((const char *)data);
    if (next == blocks.begin() || (--next)->second->end <= data)
        return nullptr;
    return next->second;
}

BlockRef find_block(const void *data, int64_t bytes, const std::string &user) {
    BlockRef block = block_at(data);
    if (block && !block->live)
        fault("use after free: %s touches freed %s memory", user.c_str(), block->kind.c_str());
    else if (!block || bytes > block->end - (const char *)data)
        fault("out of bounds: %s touches memory outside every allocation", user.c_str());
    else
        return block;
    return nullptr;
}

const char *verb(bool write) { return write ? "writes" : "reads"; }

void note_block(const char *kind, const Block &block, Moment now) {
    now.what = block.kind + " " + std::to_string(block.id);
    note(kind, now, block.end - block.begin);
}

} // namespace

void add_block(void *data, int64_t bytes, const std::string &kind) {
    static int64_t count;
    char *begin = (char *)data, *end = begin + bytes;
    if (BlockRef before = block_at(begin))
        blocks.erase(before->begin);
    blocks.erase(blocks.lower_bound(begin), blocks.lower_bound(end));
    Moment now = advance(current_stream(), "the memory's previous user");
    auto block = std::make_shared<Block>(Block{begin, end, kind, ++count, now.stream});
    block->uses[now.stream][{begin, end, true}] = now;
    blocks[begin] = block;
    note_block("allocate", *block, now);
}

void free_block(const void *data) {
    Block &block = *blocks.at((const char *)data);
    Moment now = latest(block.stream);
    for (auto &[stream, uses] : block.uses)
        for (auto &[use, moment] : uses)
            if (!moment.precedes(now.clock) && !block.recorded.count(stream))
                fault("early free: %s memory of stream %d is freed while %s on stream %d may still "
                      "use it",
                      block.kind.c_str(), block.stream, moment.what.c_str(), stream);
    block.live = false;
    block.uses.clear();
    note_block("free", block, now);
}

void record_stream(const void *data, Stream *stream) {
    blocks.at((const char *)data)->recorded.insert(latest(stream).stream);
}

bool is_live(const BlockRef &block) { return block->live; }

BlockRef access(const void *data, int64_t bytes, bool write, const Moment &now) {
    BlockRef block = find_block(data, bytes, now.what);
    if (!block)
        return nullptr;
    const char *begin = (const char *)data, *end = begin + bytes;
    for (auto &[stream, uses] : block->uses) {
        if (stream == now.stream)
            continue;
        for (auto &[use, moment] : uses) {
            auto [other_begin, other_end, other_write] = use;
            if ((write || other_write) && begin < other_end && other_begin < end &&
                !moment.precedes(now.clock))
                fault("race: %s on stream %d %s %s memory that %s on stream %d %s",
                      now.what.c_str(), now.stream, verb(write), block->kind.c_str(),
                      moment.what.c_str(), stream, verb(other_write));
        }
    }
    block->uses[now.stream][{begin, end, write}] = now;
    if (now.what == "all-gather" || now.what == "reduce-scatter")
        note_block(now.what == "all-gather" ? "gather into" : "reduce from", *block, now);
    return block;
}

// An access by one of torch's operators. Memory that its allocator never saw is the host's.
extern "C" void double_use(void *data, int64_t bytes, int write, const char *what) {
    Lock lock(__func__);
    if (BlockRef block = block_at(data); block && block->live)
        access(data, bytes, write, advance(current_stream(), what));
}

} // namespace machine
