// Makes torch's CPU memory the machine's: its allocator, and its DLPack exchange table.
#include "machine.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/dlpack.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <cstring>
#include <deque>

namespace machine {
namespace {

constexpr size_t ALIGNMENT = 512; // as from torch's CUDA allocator

thread_local const char *kind = "torch";
DLPackExchangeAPI original, table;

// Freed memory rests for a while, so that a stale pointer finds no newer block.
void release(void *data) {
    static auto &resting = *new std::deque<void *>;
    if (!data || forked())
        return;
    Lock lock(__func__);
    free_block(data);
    resting.push_back(data);
    if (resting.size() > 16) {
        free(resting.front());
        resting.pop_front();
    }
}

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void *data = nullptr;
        if (bytes > 0 && forked()) {
            TORCH_CHECK(posix_memalign(&data, ALIGNMENT, bytes) == 0);
        } else if (bytes > 0) {
            Lock lock(__func__);
            bool fits =
                setting("out_of_memory") != kind && posix_memalign(&data, ALIGNMENT, bytes) == 0;
            TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ",
                             bytes, " bytes.");
            memset(data, 0xff, bytes); // NaN in every real dtype
            add_block(data, (int64_t)bytes, kind);
        }
        return {data, data, release, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *to, const void *from, size_t bytes) const override {
        default_copy_data(to, from, bytes);
    }
};

int allocate_for_engine(DLTensor *prototype, DLManagedTensorVersioned **tensor, void *context,
                        void (*set_error)(void *, const char *, const char *)) {
    kind = "engine";
    int result = original.managed_tensor_allocator(prototype, tensor, context, set_error);
    kind = "torch";
    return result;
}

int current_work_stream(DLDeviceType, int32_t, void **stream) {
    Lock lock(__func__);
    *stream = handle_of(current_stream());
    note("stream query", {});
    return 0;
}

} // namespace

// Gives the exchange table to hand to the engine in place of torch's.
extern "C" void *double_adopt_torch(const DLPackExchangeAPI *torch) {
    // UntypedStorage ignores a registered allocator, so the default one itself is replaced.
    static_assert(sizeof(Allocator) == sizeof(c10::Allocator));
    new (c10::GetDefaultCPUAllocator()) Allocator;
    table = original = *torch;
    table.managed_tensor_allocator = allocate_for_engine;
    table.current_work_stream = current_work_stream;
    return &table;
}

// As torch's, it ignores a storage whose memory another deleter frees.
extern "C" void double_record_stream(const c10::StorageImpl *storage, void *stream) {
    Lock lock(__func__);
    if (storage->data_ptr().get_deleter() == release)
        record_stream(storage->data_ptr().get(), find_stream(stream, __func__));
}

// ---- What autograd carries from the caller's thread to its own: modes, hooks and the like

extern "C" at::ThreadLocalState *double_save_thread() { return new at::ThreadLocalState; }

extern "C" at::ThreadLocalStateGuard *double_enter_thread(at::ThreadLocalState *saved) {
    return new at::ThreadLocalStateGuard(*std::unique_ptr<at::ThreadLocalState>(saved));
}

extern "C" void double_leave_thread(at::ThreadLocalStateGuard *entered) { delete entered; }

} // namespace machine
