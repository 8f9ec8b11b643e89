// Runs a kernel, one thread after another, and holds it to the memory that its table names.
#include "machine.h"

#include "cuda/table.h"

#include <algorithm>
#include <csetjmp>
#include <cstring>

#define DECLARE_PACK(From, To) void fsdpc_pack_##From##_##To(fsdpc_cuda_table);
#define DECLARE_SUM(From, Reduce, To) void fsdpc_sum_##From##_##Reduce##_##To(fsdpc_cuda_table);
#define DECLARE_ADAMW(Param, Grad, Moment)                                                         \
    void fsdpc_adamw_##Param##_##Grad##_##Moment(fsdpc_cuda_adamw);

extern "C" {
FSDPC_PACK_KERNELS(DECLARE_PACK)
FSDPC_SUM_KERNELS(DECLARE_SUM)
FSDPC_ADAMW_KERNELS(DECLARE_ADAMW)
void fsdpc_advance(fsdpc_cuda_adamw);
void double_select_thread(unsigned block, unsigned thread);
}

namespace machine {

namespace {

const int64_t SIZES[] = {1, 8, 4, 2, 2}; // by FSDPC_CUDA_BYTE and so on

union Table {
    fsdpc_cuda_table runs;
    fsdpc_cuda_adamw adamw;
};

struct Span {
    const char *begin, *end;
    bool read, write;
};

// Consecutive blocks, and all that they may touch. Their main result comes first.
struct Row {
    unsigned blocks;
    std::vector<Span> spans;

    void add(const void *data, int64_t bytes, bool read, bool write) {
        if (data)
            spans.push_back({(const char *)data, (const char *)data + bytes, read, write});
    }
};

} // namespace

struct Kernel {
    const char *name, *role;
    size_t table_bytes;
    void (*call)(const Table &);
    bool (*read_rows)(const Table &, std::vector<Row> &); // false if the table makes no sense
};

namespace {

// What the thread that is running may touch, and where to go if it strays.
const Row *row;
const char *stack_top;
jmp_buf escape;
enum { OUT_OF_BOUNDS = 1, MISALIGNED };

inline void check(const char *data, size_t bytes, bool write) {
    for (const Span &span : row->spans)
        if (span.begin <= data && data + bytes <= span.end && (write ? span.write : span.read))
            return;
    if (data < __builtin_frame_address(0) || data > stack_top)
        longjmp(escape, OUT_OF_BOUNDS);
}

struct Launch : Task {
    const Kernel *kernel;
    Table table;
    std::vector<Row> rows;
    std::vector<BlockRef> memory;

    bool wanted() override { return false; }

    State run() override {
        if (!std::all_of(memory.begin(), memory.end(), is_live))
            return DONE; // reported when it was freed
        stack_top = (const char *)__builtin_frame_address(0);
        if (int failure = setjmp(escape))
            fault("%s access in the %s kernel", failure == MISALIGNED ? "misaligned" : "stray",
                  kernel->role);
        else
            run_threads();
        if (setting("wrong") == kernel->role)
            for (const Row &spoiled : rows)
                const_cast<char *>(spoiled.spans[0].end)[-1] ^= 1;
        return DONE;
    }

    __attribute__((noinline)) void run_threads() {
        unsigned block = 0;
        for (const Row &next : rows) {
            row = &next;
            for (unsigned end = block + next.blocks; block < end; block++)
                for (unsigned thread = 0; thread < FSDPC_CUDA_THREADS; thread++) {
                    double_select_thread(block, thread);
                    kernel->call(table);
                }
        }
    }
};

bool rows_of_runs(const Table &any, std::vector<Row> &rows) {
    const fsdpc_cuda_table &table = any.runs;
    if (table.count < 1 || table.count > FSDPC_CUDA_RUNS)
        return false;
    unsigned first = 0;
    for (int i = 0; i < table.count; first = table.runs[i++].end) {
        const fsdpc_cuda_run &run = table.runs[i];
        if (run.count < 1 || run.end <= first || std::max(run.to_type, run.from_type) > 4)
            return false;
        int64_t tile = run.to_type == FSDPC_CUDA_BYTE ? FSDPC_CUDA_BYTE_TILE : FSDPC_CUDA_TILE;
        unsigned per_row = (unsigned)((run.count + tile - 1) / tile);
        if ((run.end - first) % per_row)
            return false;
        for (int64_t r = 0; r < (run.end - first) / per_row; r++) {
            Row &next = rows.emplace_back(per_row);
            bool in_place = run.from == run.to && run.from_type == run.to_type;
            next.add(run.to + r * run.to_pitch, run.count * SIZES[run.to_type],
                     in_place || run.flags & FSDPC_CUDA_ACCUMULATE, true);
            if (run.from && !in_place)
                next.add(run.from + r * run.from_pitch, run.count * SIZES[run.from_type], true,
                         false);
        }
    }
    return true;
}

bool rows_of_advance(const Table &any, std::vector<Row> &rows) {
    const fsdpc_cuda_adamw &table = any.adamw;
    if (table.count < 1 || table.count > FSDPC_CUDA_ADAMW_RUNS)
        return false;
    Row &only = rows.emplace_back(1);
    for (int i = 0; i < table.count; i++)
        only.add(table.runs[i].step, sizeof(float), true, true);
    only.add(table.skip.at, sizeof(double), true, false);
    return true;
}

template <int PARAM, int GRAD, int MOMENT>
bool rows_of_adamw(const Table &any, std::vector<Row> &rows) {
    const fsdpc_cuda_adamw &table = any.adamw;
    if (table.count < 1 || table.count > FSDPC_CUDA_ADAMW_RUNS)
        return false;
    unsigned first = 0;
    for (int i = 0; i < table.count; first = table.runs[i++].end) {
        const fsdpc_cuda_adamw_run &run = table.runs[i];
        int64_t tiles = (run.count + FSDPC_CUDA_ADAMW_TILE - 1) / FSDPC_CUDA_ADAMW_TILE;
        if (run.count < 0 || run.end - first != tiles)
            return false;
        if (run.count == 0)
            continue;
        Row &next = rows.emplace_back(run.end - first);
        next.add(run.param, run.count * SIZES[PARAM], true, true);
        for (char *array : {run.mean, run.square, run.peak})
            next.add(array, run.count * SIZES[MOMENT], true, true);
        next.add(run.grad, run.count * SIZES[GRAD], true, false);
        next.add(run.step, sizeof(float), true, false);
        for (const fsdpc_cuda_number &number : {table.lr, table.beta1, table.beta2, table.skip})
            next.add(number.at, sizeof(double), true, false);
    }
    return true;
}

#define ENTRY(function, role, member, read_rows)                                                   \
    {#function, role, sizeof(Table::member), [](const Table &table) { function(table.member); },   \
     read_rows},
#define PACK(From, To) ENTRY(fsdpc_pack_##From##_##To, "pack", runs, rows_of_runs)
#define SUM(From, Reduce, To) ENTRY(fsdpc_sum_##From##_##Reduce##_##To, "sum", runs, rows_of_runs)
#define ADAMW(Param, Grad, Moment)                                                                 \
    ENTRY(fsdpc_adamw_##Param##_##Grad##_##Moment, "adamw", adamw,                                 \
          (rows_of_adamw<FSDPC_CUDA_##Param, FSDPC_CUDA_##Grad, FSDPC_CUDA_##Moment>))

// clang-format off
const Kernel KERNELS[] = {
    FSDPC_PACK_KERNELS(PACK)
    FSDPC_SUM_KERNELS(SUM)
    FSDPC_ADAMW_KERNELS(ADAMW)
    ENTRY(fsdpc_advance, "advance", adamw, rows_of_advance)
};
// clang-format on

// Blocks run in any order on a card, so none may touch what another writes.
bool conflict(std::vector<Span> spans) {
    std::sort(spans.begin(), spans.end(), [](auto &a, auto &b) { return a.begin < b.begin; });
    const char *written = nullptr, *touched = nullptr;
    for (const Span &span : spans) {
        if (span.begin < (span.write ? touched : written))
            return true;
        touched = std::max(touched, span.end);
        written = span.write ? span.end : written;
    }
    return false;
}

} // namespace

const Kernel *find_kernel(const std::string &name) {
    for (const Kernel &kernel : KERNELS)
        if (name == kernel.name)
            return &kernel;
    return nullptr;
}

bool launch(Lock &lock, const Kernel *kernel, unsigned blocks, unsigned threads, const void *table,
            Stream *stream) {
    static_assert(sizeof(Table) <= 4096, "the limit on a kernel's parameters");
    auto task = std::make_unique<Launch>();
    task->kernel = kernel;
    memcpy(&task->table, table, kernel->table_bytes);
    bool fits = threads == FSDPC_CUDA_THREADS && kernel->read_rows(task->table, task->rows);
    std::vector<Span> spans;
    for (const Row &each : task->rows) {
        spans.insert(spans.end(), each.spans.begin(), each.spans.end());
        blocks -= each.blocks;
    }
    if (!fits || blocks != 0) {
        fault("the %s kernel's table does not fit its grid", kernel->role);
        return false;
    }
    if (conflict(spans))
        fault("race: runs of one %s kernel overlap", kernel->role);
    Moment now = advance(stream, kernel->role);
    note("kernel", now,
         kernel->read_rows == rows_of_runs ? task->table.runs.count : task->table.adamw.count);
    int64_t traffic = 0;
    for (const Span &span : spans)
        traffic += (span.end - span.begin) * (span.read + span.write);
    note("traffic", now, traffic);
    note("variant", {now.stream, now.clock, kernel->name});
    for (const Span &span : spans) {
        task->memory.push_back(access(span.begin, span.end - span.begin, span.write, now));
        if (!task->memory.back())
            return false;
    }
    enqueue(lock, stream, std::move(task));
    return true;
}

// ---- What the sanitizers' instrumentation calls, in place of their own run-time libraries

#pragma GCC visibility push(hidden)
extern "C" {
#define ACCESSES(N)                                                                                \
    void __asan_load##N##_noabort(const char *data) { check(data, N, false); }                     \
    void __asan_store##N##_noabort(const char *data) { check(data, N, true); }
ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)
void __asan_loadN_noabort(const char *data, size_t bytes) { check(data, bytes, false); }
void __asan_storeN_noabort(const char *data, size_t bytes) { check(data, bytes, true); }
void __ubsan_handle_type_mismatch_v1(void *, void *) { longjmp(escape, MISALIGNED); }
}
#pragma GCC visibility pop

} // namespace machine
