// The doubles of libcuda and libnvrtc, written from cuda.h and nvrtc.h, for one sm_90 card.
//
// There is no function by which the host could wait for the device, so code that does cannot load.
#include "machine.h"

#include <cstring>
#include <map>
#include <set>
#include <unistd.h>

namespace machine {
namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
};

const char CUBIN[] = "\177ELF from the double of NVRTC";

bool initialised, retained;
char primary, module;
thread_local int pushed;
thread_local unsigned capture_mode;
auto &events = *new std::map<void *, Moment>;
auto &kernels = *new std::set<const void *>;

Result misuse(Result result, const char *call, const char *what) {
    fault("%s %s", call, what);
    return result;
}

Moment *find_event(void *handle, const char *call) {
    auto found = events.find(handle);
    if (found != events.end())
        return &found->second;
    fault("%s was given an event that does not exist", call);
    return nullptr;
}

} // namespace

bool has_context(const char *call) {
    if (!pushed)
        fault("%s was called without a current context", call);
    return pushed;
}

// Opens every call. The setting "failing" names one that reports a fault of the device.
#define ENTER()                                                                                    \
    Lock lock(__func__);                                                                           \
    if (!initialised)                                                                              \
        return misuse(NOT_INITIALIZED, __func__, "was called before cuInit");                      \
    if (setting("failing") == __func__)                                                            \
    return ILLEGAL_ADDRESS

#define ENTER_CONTEXT()                                                                            \
    ENTER();                                                                                       \
    if (!has_context(__func__))                                                                    \
    return INVALID_CONTEXT

extern "C" {

// ---- Devices and contexts

Result cuInit(unsigned flags) {
    Lock lock(__func__);
    if (flags)
        return misuse(INVALID_VALUE, __func__, "takes no flags");
    initialised = setting("failing") != __func__;
    return initialised ? SUCCESS : NO_DEVICE;
}

Result cuDriverGetVersion(int *version) {
    Lock lock(__func__);
    *version = (int)number("driver_version", 13000);
    return SUCCESS;
}

Result cuGetErrorString(Result result, const char **text) {
    *text = result == NO_DEVICE ? "no CUDA-capable device is detected"
            : result == NO_BINARY_FOR_GPU
                ? "no kernel image is available for execution on the device"
            : result == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
            : result == INVALID_DEVICE  ? "invalid device ordinal"
                                        : "invalid argument";
    return SUCCESS;
}

Result cuDeviceGet(int *device, int ordinal) {
    ENTER();
    *device = 0;
    return ordinal == 0 ? SUCCESS : INVALID_DEVICE;
}

Result cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    ENTER();
    if (device != 0 || (attribute != 75 && attribute != 76))
        return misuse(INVALID_VALUE, __func__, "knows only device 0's compute capability");
    *value = attribute == 75 ? 9 : 0;
    return SUCCESS;
}

Result cuDevicePrimaryCtxRetain(void **context, int device) {
    ENTER();
    if (device != 0)
        return INVALID_DEVICE;
    retained = true;
    *context = &primary;
    return SUCCESS;
}

Result cuCtxPushCurrent_v2(void *context) {
    ENTER();
    if (context != &primary || !retained)
        return misuse(INVALID_CONTEXT, __func__, "was given a context that does not exist");
    pushed++;
    return SUCCESS;
}

Result cuCtxPopCurrent_v2(void **context) {
    ENTER_CONTEXT();
    pushed--;
    if (context)
        *context = &primary;
    return SUCCESS;
}

Result cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER_CONTEXT();
    if (least)
        *least = 0;
    if (greatest)
        *greatest = -5;
    return SUCCESS;
}

Result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    ENTER();
    if (*mode > 2)
        return misuse(INVALID_VALUE, __func__, "was given an unknown mode");
    std::swap(*mode, capture_mode);
    return SUCCESS;
}

int double_contexts_pushed() { return pushed; }

// ---- Kernels

Result cuModuleLoadData(void **loaded, const void *image) {
    ENTER_CONTEXT();
    bool fatbin = memcmp(image, "\x50\xed\x55\xba", 4) == 0;
    if (!fatbin && strcmp((const char *)image, CUBIN) != 0)
        return misuse(INVALID_IMAGE, __func__, "was given neither a fatbin nor NVRTC's cubin");
    if (fatbin && number("driver_version", 13000) < 12000)
        return NO_BINARY_FOR_GPU;
    note("module", {0, {}, fatbin ? "fatbin" : "cubin"});
    *loaded = &module;
    return SUCCESS;
}

Result cuModuleGetFunction(const void **function, void *loaded, const char *name) {
    ENTER_CONTEXT();
    if (loaded != &module)
        return misuse(INVALID_HANDLE, __func__, "was given a module that does not exist");
    if (!(*function = find_kernel(name)))
        return NOT_FOUND;
    kernels.insert(*function);
    return SUCCESS;
}

Result cuLaunchKernel(const void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      void *handle, void **parameters, void **extra) {
    ENTER_CONTEXT();
    Stream *stream = find_stream(handle, __func__);
    if (!stream || !kernels.count(function))
        return misuse(INVALID_HANDLE, __func__, "was given a bad handle");
    if (grid_x < 1 || grid_x > INT32_MAX || grid_y != 1 || grid_z != 1 || block_y != 1 ||
        block_z != 1 || shared_bytes || !parameters || extra)
        return misuse(INVALID_VALUE, __func__, "was given a bad configuration");
    if (stream != current_stream() && !is_side(stream))
        fault("a kernel was launched on another of torch's streams than its current one");
    return launch(lock, (const Kernel *)function, grid_x, block_x, parameters[0], stream)
               ? SUCCESS
               : ILLEGAL_ADDRESS;
}

// ---- Streams and events

Result cuStreamCreateWithPriority(void **handle, unsigned flags, int priority) {
    ENTER_CONTEXT();
    if (flags != 1)
        fault("a stream without CU_STREAM_NON_BLOCKING takes turns with torch's default stream");
    if (priority >= 0)
        fault("a stream of ordinary priority lets compute hold up its collectives");
    *handle = handle_of(create_stream(true));
    return SUCCESS;
}

Result cuStreamIsCapturing(void *handle, unsigned *status) {
    ENTER_CONTEXT();
    *status = (unsigned)number("capturing");
    return find_stream(handle, __func__) ? SUCCESS : INVALID_HANDLE;
}

Result cuEventCreate(void **handle, unsigned flags) {
    ENTER_CONTEXT();
    if (flags != 2)
        fault("an event without CU_EVENT_DISABLE_TIMING is slow to wait for");
    static uintptr_t count;
    events[ *handle = (void *)(++count << 4)] = {};
    note("event", {0, {}, "created"}, (int64_t)events.size());
    return SUCCESS;
}

Result cuEventRecord(void *event, void *handle) {
    ENTER_CONTEXT();
    Moment *moment = find_event(event, __func__);
    Stream *stream = find_stream(handle, __func__);
    if (!moment || !stream)
        return INVALID_HANDLE;
    *moment = latest(stream);
    return SUCCESS;
}

Result cuStreamWaitEvent(void *handle, void *event, unsigned flags) {
    ENTER_CONTEXT();
    Moment *moment = find_event(event, __func__);
    Stream *stream = find_stream(handle, __func__);
    if (!moment || !stream)
        return INVALID_HANDLE;
    if (flags || moment->clock.empty())
        return misuse(INVALID_VALUE, __func__, "was given flags, or an event never recorded");
    wait_for(lock, stream, Moment(*moment));
    return SUCCESS;
}

Result cuEventQuery(void *event) {
    ENTER_CONTEXT();
    Moment *moment = find_event(event, __func__);
    if (!moment)
        return INVALID_HANDLE;
    if (gettid() == getpid())
        note("host query", *moment);
    else if (capture_mode == 0)
        fault("an event query from another thread, in global capture mode, breaks graph capture");
    return finished(*moment) ? SUCCESS : NOT_READY;
}

// ---- NVRTC, for a build without nvcc. The kernels that run are always the host's.

int nvrtcVersion(int *major, int *minor) {
    *major = 12;
    *minor = 0;
    return 0;
}

const char *nvrtcGetErrorString(int) { return "NVRTC_ERROR_INVALID_OPTION"; }

int nvrtcCreateProgram(void **program, const char *, const char *, int, const char *const *,
                       const char *const *) {
    *program = new char;
    return 0;
}

int nvrtcDestroyProgram(void **program) {
    delete (char *)*program;
    *program = nullptr;
    return 0;
}

// Only a real architecture gives a cubin, and only this one's would load.
int nvrtcCompileProgram(void *, int count, const char *const *options) {
    std::set<std::string> given(options, options + count);
    return given.count("--gpu-architecture=sm_90") || given.count("-arch=sm_90") ? 0 : 5;
}

int nvrtcGetProgramLogSize(void *, size_t *bytes) {
    *bytes = 1;
    return 0;
}

int nvrtcGetProgramLog(void *, char *log) {
    *log = '\0';
    return 0;
}

int nvrtcGetCUBINSize(void *, size_t *bytes) {
    *bytes = sizeof CUBIN;
    return 0;
}

int nvrtcGetCUBIN(void *, char *cubin) {
    memcpy(cubin, CUBIN, sizeof CUBIN);
    return 0;
}

} // extern "C"
} // namespace machine
