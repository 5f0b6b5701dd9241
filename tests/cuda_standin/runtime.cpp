// A stand-in for CUDA's runtime and driver, on host memory and threads. README.md lists the rules that it enforces.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "launch.h"

namespace {

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;
using std::shared_ptr;

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

constexpr size_t STAGED_BYTES = 64 << 10;  // an upload of pageable memory up to this size does not block
constexpr size_t GUARD_BYTES = 2 << 20;    // between allocations, so that no overrun lands in another

struct Graph {
  std::vector<Work> nodes;
};
struct Capture {
  cudaStreamCaptureMode mode;
  int device;
  unsigned long long id;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  Graph* graph = new Graph;
};
struct Stream;
struct Point {  // reached once the stream has finished `count` operations
  shared_ptr<Stream> stream;
  uint64_t count = 0;
};
struct Operation {
  Work work;
  std::vector<Point> after;
  Clock::time_point not_before;
};
struct Stream {
  int device;
  unsigned flags;
  int priority;
  std::deque<Operation> queue;
  uint64_t submitted = 0, finished = 0;
  shared_ptr<Capture> capture;
};
struct Event {
  int device;
  unsigned flags;
  Point point;
  std::weak_ptr<Capture> capture;
  shared_ptr<Clock::time_point> time;
};
struct Allocation {
  enum Kind { DEVICE, HOST_ALLOCATED, HOST_REGISTERED, ALIAS } kind;
  int device;
  Window window;
  uint64_t alias = 0;  // of registered memory whose host pointer kernels may not use: where they find it instead
};
struct Device {
  bool started = false;
  size_t used = 0;
  std::set<int> peers;
  shared_ptr<Stream> legacy;
};
struct Function {
  int device;
  void (*run)(const Launch&);
  const unsigned* sizes;
};
struct Module {
  int device;
  void* library;
};

struct State {
  const size_t memory = setting("CUDA_STANDIN_MEMORY_MIB", 16384) << 20;
  const long delay = setting("CUDA_STANDIN_DELAY_US", 1000);
  const bool peer_access = setting("CUDA_STANDIN_PEER_ACCESS", 1), trace = setting("CUDA_STANDIN_TRACE", 0);
  const bool host_pointers = setting("CUDA_STANDIN_HOST_POINTERS", 1);
  const pid_t process = getpid();
  std::vector<Device> devices{size_t(setting("CUDA_STANDIN_DEVICES", 2))};
  std::mutex mutex;
  std::condition_variable progress;
  std::minstd_rand random;
  std::map<uint64_t, Allocation> allocations;
  std::map<void*, shared_ptr<Stream>> streams;
  std::set<shared_ptr<Stream>> busy;
  std::map<void*, Event> events;
  std::set<shared_ptr<Capture>> captures;
  uintptr_t handles = 0x1000;  // never reused, so a destroyed handle stays invalid; aligned, as PyTorch expects
  cudaError_t sticky = cudaSuccess;
};

State& state() {
  static State* only = new State;  // made by the first call, and never destroyed: streams may outlive main()
  return *only;
}

thread_local int current = 0;
thread_local bool bound = false;  // whether the driver sees a context on this thread
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

void require(bool condition, cudaError_t otherwise = cudaErrorInvalidValue) {
  if (!condition) throw otherwise;
}

// Every entry point runs its body through this, under the one lock. A body fails by throwing its error.
template <class Body> cudaError_t enter(const char* name, Body body) {
  cudaError_t error = cudaErrorInitializationError;  // CUDA does not survive a fork
  if (state().process == getpid()) try {
      std::lock_guard lock(state().mutex);
      body();
      error = cudaSuccess;
    } catch (cudaError_t thrown) {
      error = thrown;
    }
  if (state().trace) fprintf(stderr, "cuda stand-in: thread %d, device %d: %s = %d\n", gettid(), current, name, error);
  if (error && error != cudaErrorNotReady && name[2] == 'd') last_error = error;  // "cuda...", not "cu..."
  return error;
}
#define RUNTIME(...) { return enter(__func__, [&] { __VA_ARGS__; }); }
#define DRIVER(...) { return CUresult(enter(__func__, [&] { __VA_ARGS__; })); }  // the codes are the same

Device& device_at(int index) {
  require(index >= 0 && size_t(index) < state().devices.size(), cudaErrorInvalidDevice);
  return state().devices[index];
}

Device& start(int index) {
  Device& device = device_at(index);
  if (!device.started) device.legacy.reset(new Stream{index, cudaStreamDefault, 0});
  if (!device.started && state().trace) fprintf(stderr, "cuda stand-in: the next call starts device %d\n", index);
  device.started = true;
  return device;
}

Device& context() {  // most calls start the calling thread's device, whichever device their arguments belong to
  require(!state().sticky, state().sticky);
  bound = true;
  return start(current);
}

// Streams

shared_ptr<Stream> stream_of(cudaStream_t handle) {
  Device& device = context();
  if (!handle || handle == cudaStreamLegacy) return device.legacy;
  if (handle == cudaStreamPerThread) {
    thread_local std::map<int, shared_ptr<Stream>> own;
    if (!own[current]) own[current].reset(new Stream{current, cudaStreamDefault, 0});
    return own[current];
  }
  require(state().streams.count(handle), cudaErrorInvalidResourceHandle);
  return state().streams[handle];
}

Event& event_of(cudaEvent_t handle) {
  context();
  require(state().events.count(handle), cudaErrorInvalidResourceHandle);
  return state().events[handle];
}

Point end_of(const shared_ptr<Stream>& stream) { return {stream, stream->submitted}; }
bool reached(const Point& point) { return !point.stream || point.stream->finished >= point.count; }
bool is_legacy(const shared_ptr<Stream>& stream) { return stream == state().devices[stream->device].legacy; }

void block_until(const std::vector<Point>& points) {  // the caller holds the lock
  std::unique_lock lock(state().mutex, std::adopt_lock);
  state().progress.wait(lock, [&] { return std::all_of(points.begin(), points.end(), reached); });
  lock.release();
}

void wait_for(const std::vector<Point>& points) {
  block_until(points);
  require(!state().sticky, state().sticky);
}

void wait_for_device(int device) {  // or for all of them, given -1
  std::vector<Point> ends;
  for (auto& stream : state().busy)
    if (device < 0 || stream->device == device) ends.push_back(end_of(stream));
  wait_for(ends);
}

// What new work on a stream waits for: the legacy stream and a device's blocking streams wait for each other.
std::vector<Point> predecessors(const shared_ptr<Stream>& stream) {
  std::vector<Point> points{end_of(stream)};
  for (auto& other : state().busy)
    if (other->device == stream->device && !((other->flags | stream->flags) & cudaStreamNonBlocking) &&
        is_legacy(other) != is_legacy(stream))
      points.push_back(end_of(other));
  return points;
}

void drain(shared_ptr<Stream> stream) {
  std::unique_lock lock(state().mutex);
  while (!stream->queue.empty()) {
    Operation operation = std::move(stream->queue.front());
    stream->queue.pop_front();
    block_until(operation.after);
    bool runs = operation.work && !state().sticky;
    lock.unlock();
    std::this_thread::sleep_until(operation.not_before);
    int code = 0;
    try {
      if (runs) operation.work();
    } catch (const Fault& fault) {
      fprintf(stderr, "cuda stand-in: %s (address %#lx, device %d)\n", fault.what, fault.address, stream->device);
      code = fault.code;
    }
    operation.work = nullptr;
    lock.lock();
    if (code) state().sticky = cudaError_t(code);
    stream->finished++;
    state().progress.notify_all();
  }
  state().busy.erase(stream);
}

[[noreturn]] void invalidate(Capture& capture, cudaError_t error) {
  capture.invalidated = true;
  throw error;
}

Capture* capture_behind(const shared_ptr<Stream>& stream) {  // one that the legacy stream would have to wait for
  if (is_legacy(stream) && !state().captures.empty())
    for (auto& [handle, other] : state().streams)
      if (other->capture && other->device == stream->device && !other->flags) return other->capture.get();
  return nullptr;
}

Point submit(const shared_ptr<Stream>& stream, Work work, Point also_after = {}) {
  if (Capture* capture = capture_behind(stream)) invalidate(*capture, cudaErrorStreamCaptureImplicit);
  if (stream->capture) {
    require(!stream->capture->invalidated, cudaErrorStreamCaptureInvalidated);
    if (work) stream->capture->graph->nodes.push_back(work);
    return {};
  }
  std::vector<Point> after = predecessors(stream);
  after.push_back(also_after);
  auto delay = std::chrono::microseconds(state().random() % (state().delay + 1));
  stream->queue.push_back({std::move(work), after, Clock::now() + delay});
  stream->submitted++;
  if (state().busy.insert(stream).second) std::thread(drain, stream).detach();
  return end_of(stream);
}

// For the calls that cudaThreadExchangeStreamCaptureMode's documentation names "potentially unsafe".
void unsafe_during_capture() {
  for (auto& capture : state().captures) {
    bool own = capture->thread == std::this_thread::get_id();
    if (own ? capture_mode != cudaStreamCaptureModeRelaxed && capture->mode != cudaStreamCaptureModeRelaxed
            : capture_mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal)
      invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
}

std::vector<Point> pending(cudaStream_t handle) {
  auto stream = stream_of(handle);
  if (stream->capture) invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported);
  unsafe_during_capture();
  return predecessors(stream);
}

std::vector<Point> pending(cudaEvent_t handle) {
  Event& event = event_of(handle);
  if (auto capture = event.capture.lock()) invalidate(*capture, cudaErrorCapturedEvent);
  unsafe_during_capture();
  return {event.point};
}

void require_done(const std::vector<Point>& points) {
  require(std::all_of(points.begin(), points.end(), reached), cudaErrorNotReady);
}

// Memory

Allocation* allocation_at(uint64_t address) {
  auto next = state().allocations.upper_bound(address);
  if (next == state().allocations.begin()) return nullptr;
  Allocation& found = std::prev(next)->second;
  return address - found.window.start < found.window.size ? &found : nullptr;
}

void* map_pages(size_t size, int protection) {
  void* pages = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, cudaErrorMemoryAllocation);
  return pages;
}

Window resolve(int device, uint64_t address, uint64_t size) {
  std::lock_guard lock(state().mutex);
  Allocation* found = allocation_at(address);
  if (!found || address + size > found->window.start + found->window.size)
    throw Fault{700, "a kernel used memory that is neither on a device nor pinned", address};
  if (found->alias) throw Fault{700, "a kernel used the host pointer of registered memory", address};
  if (found->kind == Allocation::DEVICE && found->device != device && !device_at(device).peers.count(found->device))
    throw Fault{700, "a kernel used another device's memory without peer access", address};
  return found->window;
}

// Gives registered memory a second address, which only kernels and copies can use, at the same offset in its page.
void add_alias(Allocation& registered) {
  Window window = registered.window;
  uint64_t skew = window.start % getpagesize();
  window.start = registered.alias = uint64_t(map_pages(skew + window.size + GUARD_BYTES, PROT_NONE)) + skew;
  state().allocations[window.start] = {Allocation::ALIAS, registered.device, window};
}

void remove_alias(const Allocation& registered) {
  uint64_t skew = registered.alias % getpagesize();
  state().allocations.erase(registered.alias);
  munmap((void*)(registered.alias - skew), skew + registered.window.size + GUARD_BYTES);
}

void* device_pointer(const Allocation& owner, const void* pointer) {
  return (void*)(uint64_t(pointer) + (owner.alias ? owner.alias - owner.window.start : 0));
}

struct Side {  // of a copy
  char* bytes;
  bool pageable;
  int device;  // -1 on the host

  Side(const void* pointer, size_t size) : bytes((char*)pointer), pageable(true), device(-1) {
    require(pointer);
    if (Allocation* found = allocation_at(uint64_t(pointer))) {
      uint64_t offset = uint64_t(pointer) - found->window.start;
      require(offset + size <= found->window.size);
      bytes = found->window.bytes + offset, pageable = false;
      device = found->kind == Allocation::DEVICE ? found->device : -1;
    }
  }
};

void copy(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t handle, bool blocks) {
  auto stream = stream_of(handle);
  if (!size) return;
  Side to(target, size), from(source, size);
  require(kind == cudaMemcpyDefault || kind == 2 * (from.device >= 0) + (to.device >= 0));
  bool on_host = to.device < 0 && from.device < 0;
  if (from.pageable && !on_host && size <= STAGED_BYTES && !stream->capture) {
    std::string staged(from.bytes, size);
    submit(stream, [=] { memcpy(to.bytes, staged.data(), size); });
    return;
  }
  Point done = submit(stream, [=] { memmove(to.bytes, from.bytes, size); });
  if (on_host || to.pageable || from.pageable || (blocks && (to.device < 0 || from.device < 0))) wait_for({done});
}

void release(void* pointer, Allocation::Kind kind) {
  context();
  unsafe_during_capture();
  if (!pointer && kind != Allocation::HOST_REGISTERED) return;
  auto if_unknown = kind == Allocation::HOST_REGISTERED ? cudaErrorHostMemoryNotRegistered : cudaErrorInvalidValue;
  Allocation* found = allocation_at(uint64_t(pointer));
  require(found && found->kind == kind && found->window.start == uint64_t(pointer), if_unknown);
  wait_for_device(kind == Allocation::DEVICE ? found->device : -1);
  auto entry = state().allocations.extract(uint64_t(pointer));
  require(!entry.empty(), if_unknown);
  Window window = entry.mapped().window;
  if (entry.mapped().alias) remove_alias(entry.mapped());
  if (kind != Allocation::HOST_REGISTERED) munmap(window.bytes, window.size);
  if (kind != Allocation::DEVICE) return;
  munmap(pointer, window.size + GUARD_BYTES);
  device_at(entry.mapped().device).used -= window.size;
}

// Kernels

// Has ptx.py build a module's library, unless the cache beside this library holds it already.
void* load_ptx(const char* ptx) {
  Dl_info self;
  dladdr((void*)&load_ptx, &self);
  std::string path = self.dli_fname, folder = path.substr(0, path.rfind('/'));
  std::string library = folder + "/kernels/" + std::to_string(std::hash<std::string>()(ptx)) + ".so";
  if (access(library.c_str(), F_OK)) {
    std::string source = folder + "/kernels/" + std::to_string(gettid()) + ".ptx", script = folder + "/ptx.py";
    std::ofstream(source) << ptx;
    const char* command[] = {PYTHON, "-IS", script.c_str(), source.c_str(), library.c_str(), nullptr};
    pid_t child;
    if (!posix_spawn(&child, PYTHON, nullptr, nullptr, (char**)command, environ))
      while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {}
    if (!access(library.c_str(), F_OK)) unlink(source.c_str());
  }
  return dlopen(library.c_str(), RTLD_NOW);
}

struct ErrorText {
  int code;
  const char *name, *text;
};
#define ERROR(name, text) {name, #name, text}
const ErrorText ERRORS[] = {
    ERROR(cudaSuccess, "no error"),
    ERROR(cudaErrorInvalidValue, "invalid argument"),
    ERROR(cudaErrorMemoryAllocation, "out of memory"),
    ERROR(cudaErrorInitializationError, "initialization error"),
    ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR(cudaErrorDeviceUninitialized, "invalid device context"),
    ERROR(cudaErrorPeerAccessUnsupported, "peer access is not supported between these two devices"),
    ERROR(cudaErrorInvalidPtx, "a PTX JIT compilation failed"),
    ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    ERROR(cudaErrorIllegalState, "the operation cannot be performed in the present state"),
    ERROR(cudaErrorSymbolNotFound, "named symbol not found"),
    ERROR(cudaErrorNotReady, "device not ready"),
    ERROR(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
    ERROR(cudaErrorPeerAccessAlreadyEnabled, "peer access is already enabled"),
    ERROR(cudaErrorHostMemoryAlreadyRegistered, "part or all of the requested memory range is already mapped"),
    ERROR(cudaErrorHostMemoryNotRegistered, "pointer does not correspond to a registered memory region"),
    ERROR(cudaErrorIllegalInstruction, "an illegal instruction was encountered"),
    ERROR(cudaErrorMisalignedAddress, "misaligned address"),
    ERROR(cudaErrorLaunchFailure, "unspecified launch failure"),
    ERROR(cudaErrorNotSupported, "operation not supported by the CUDA stand-in"),
    ERROR(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    ERROR(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"),
    ERROR(cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream"),
    ERROR(cudaErrorStreamCaptureImplicit, "operation would make the legacy stream depend on a capturing stream"),
    ERROR(cudaErrorCapturedEvent, "operation not permitted on an event last recorded in a capturing stream"),
    ERROR(cudaErrorUnknown, "unknown error"),
};

const ErrorText& text_of(int code) {
  return *std::find_if(ERRORS, std::end(ERRORS) - 1, [&](auto& each) { return each.code == code; });
}

}  // namespace

extern "C" {

// For torch_kernels.cpp, and for the functions that build.sh stubs out

cudaError_t standinResolve(const void* pointer, void** bytes) RUNTIME(*bytes = Side(pointer, 1).bytes)
cudaError_t standinSubmit(cudaStream_t stream, const Work& work) RUNTIME(submit(stream_of(stream), work))
cudaError_t standinUnsupported(const char* name) {
  fprintf(stderr, "cuda stand-in: %s is not implemented\n", name);
  return last_error = cudaErrorNotSupported;
}

// Libraries built by nvcc announce their kernels as they load. None of those can run here.

void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

// Errors and devices

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).text; }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) RUNTIME(*count = state().devices.size(); require(*count, cudaErrorNoDevice))
cudaError_t cudaGetDevice(int* device) RUNTIME(require(state().devices.size(), cudaErrorNoDevice); *device = current)
cudaError_t cudaSetDevice(int device) RUNTIME(start(device); current = device, bound = true)

cudaError_t cudaDeviceSynchronize() RUNTIME({
  context();
  for (auto& capture : state().captures)
    if (capture->device == current) invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  wait_for_device(current);
})

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) RUNTIME({
  device_at(device);
  *out = {};
  strcpy(out->name, "CUDA stand-in");
  out->major = 9, out->totalGlobalMem = state().memory, out->pciBusID = device;
  out->warpSize = 32, out->multiProcessorCount = 2, out->sharedMemPerBlock = 48 << 10;
  out->maxThreadsPerBlock = out->maxThreadsPerMultiProcessor = 1024;
  out->unifiedAddressing = out->canMapHostMemory = out->hostRegisterSupported = 1;
  out->canUseHostPointerForRegisteredMem = state().host_pointers;
})

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) RUNTIME({
  device_at(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMultiProcessorCount: *value = 2; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrUnifiedAddressing: case cudaDevAttrCanMapHostMemory: *value = 1; break;
    case cudaDevAttrHostRegisterSupported: *value = 1; break;
    case cudaDevAttrCanUseHostPointerForRegisteredMem: *value = state().host_pointers; break;
    default: *value = 0;
  }
})

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) RUNTIME({
  *can = &device_at(device) != &device_at(peer) && state().peer_access;
})

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) RUNTIME({
  require(&device_at(peer) != &context(), cudaErrorInvalidDevice);
  require(state().peer_access, cudaErrorPeerAccessUnsupported);
  start(peer);
  require(context().peers.insert(peer).second, cudaErrorPeerAccessAlreadyEnabled);
})

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) RUNTIME({
  *total = state().memory, *free = *total - context().used;
})

// The address that is handed out is never readable: the bytes lie in a second mapping.
cudaError_t cudaMalloc(void** pointer, size_t size) RUNTIME({
  Device& device = context();
  unsafe_during_capture();
  require(size <= state().memory - device.used, cudaErrorMemoryAllocation);
  *pointer = nullptr;
  if (!size) return;
  char* bytes = (char*)map_pages(size, PROT_READ | PROT_WRITE);
  madvise(bytes, size, MADV_HUGEPAGE), madvise(bytes, size, MADV_DONTFORK);
  memset(bytes, 0xA5, std::min(size, GUARD_BYTES));  // fresh memory is not zero
  *pointer = map_pages(size + GUARD_BYTES, PROT_NONE);
  state().allocations[uint64_t(*pointer)] = {Allocation::DEVICE, current, {uint64_t(*pointer), size, bytes}};
  device.used += size;
})

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) RUNTIME({
  context();
  unsafe_during_capture();
  *pointer = size ? map_pages(size, PROT_READ | PROT_WRITE) : nullptr;
  Window window{uint64_t(*pointer), size, (char*)*pointer};
  if (size) state().allocations[window.start] = {Allocation::HOST_ALLOCATED, current, window};
})

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) RUNTIME({
  context();
  unsafe_during_capture();
  uint64_t start = uint64_t(pointer), skew = start % getpagesize();
  require(pointer && size);
  auto next = state().allocations.lower_bound(start);
  bool overlaps = allocation_at(start) || (next != state().allocations.end() && next->first < start + size);
  require(!overlaps, cudaErrorHostMemoryAlreadyRegistered);
  int access = flags & cudaHostRegisterReadOnly ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
  require(!madvise((char*)pointer - skew, size + skew, access));
  state().allocations[start] = {Allocation::HOST_REGISTERED, current, {start, size, (char*)pointer}};
  if (!state().host_pointers) add_alias(state().allocations[start]);
})

cudaError_t cudaHostGetDevicePointer(void** out, void* pointer, unsigned flags) RUNTIME({
  context();
  Allocation* found = allocation_at(uint64_t(pointer));
  require(!flags && found && (found->kind == Allocation::HOST_ALLOCATED || found->kind == Allocation::HOST_REGISTERED));
  *out = device_pointer(*found, pointer);
})

cudaError_t cudaFree(void* pointer) RUNTIME(release(pointer, Allocation::DEVICE))
cudaError_t cudaFreeHost(void* pointer) RUNTIME(release(pointer, Allocation::HOST_ALLOCATED))
cudaError_t cudaHostUnregister(void* pointer) RUNTIME(release(pointer, Allocation::HOST_REGISTERED))

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) RUNTIME({
  context();
  Allocation* found = allocation_at(uint64_t(pointer));
  void* same = const_cast<void*>(pointer);
  if (!found) *out = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, same};
  else if (found->kind == Allocation::DEVICE) *out = {cudaMemoryTypeDevice, found->device, same, nullptr};
  else *out = {cudaMemoryTypeHost, found->device, device_pointer(*found, pointer), Side(pointer, 1).bytes};
})

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) RUNTIME({
  unsafe_during_capture();
  copy(to, from, size, kind, nullptr, true);
})

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t on) RUNTIME({
  copy(to, from, size, kind, on, false);
})

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                                cudaStream_t stream) RUNTIME({
  start(to_device), start(from_device);
  require(!size || (Side(to, size).device == to_device && Side(from, size).device == from_device));
  copy(to, from, size, cudaMemcpyDeviceToDevice, stream, false);
})

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t handle) RUNTIME({
  auto stream = stream_of(handle);
  if (!size) return;
  Side side(pointer, size);
  require(!side.pageable);
  submit(stream, [=] { memset(side.bytes, value, size); });
})

cudaError_t cudaMemset(void* pointer, int value, size_t size) { return cudaMemsetAsync(pointer, value, size, nullptr); }

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int priority) RUNTIME({
  context();
  *handle = cudaStream_t(state().handles += 16);
  state().streams[*handle].reset(new Stream{current, flags, priority});
})

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return cudaStreamCreateWithPriority(out, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t handle) RUNTIME(stream_of(handle); require(state().streams.erase(handle)))
cudaError_t cudaStreamGetFlags(cudaStream_t handle, unsigned* flags) RUNTIME(*flags = stream_of(handle)->flags)
cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) RUNTIME(*priority = stream_of(handle)->priority)
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) RUNTIME(*least = 0, *greatest = -5)
cudaError_t cudaStreamQuery(cudaStream_t handle) RUNTIME(require_done(pending(handle)))
cudaError_t cudaStreamSynchronize(cudaStream_t handle) RUNTIME(wait_for(pending(handle)))

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) RUNTIME({
  submit(stream_of(handle), [=] { function(argument); });
})

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) RUNTIME({
  context();
  *handle = cudaEvent_t(state().handles += 16);
  state().events[*handle] = {current, flags};
})

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) RUNTIME(event_of(handle); state().events.erase(handle))
cudaError_t cudaEventQuery(cudaEvent_t handle) RUNTIME(require_done(pending(handle)))
cudaError_t cudaEventSynchronize(cudaEvent_t handle) RUNTIME(wait_for(pending(handle)))

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle, unsigned) RUNTIME({
  auto stream = stream_of(stream_handle);
  Event& event = event_of(handle);
  require(event.device == stream->device, cudaErrorInvalidResourceHandle);
  auto time = std::make_shared<Clock::time_point>();
  event.point = submit(stream, [=] { *time = Clock::now(); });
  event.capture = stream->capture, event.time = time;
})

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t on) { return cudaEventRecordWithFlags(event, on, 0); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) RUNTIME({
  Event &start = event_of(first), &end = event_of(second);
  bool timed = start.time && end.time && !((start.flags | end.flags) & cudaEventDisableTiming);
  require(timed, cudaErrorInvalidResourceHandle);
  require_done({start.point, end.point});
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
})

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned) RUNTIME({
  auto stream = stream_of(handle);
  Event& event = event_of(event_handle);
  if (auto capture = event.capture.lock()) {  // the stream joins the capture
    if (is_legacy(stream)) invalidate(*capture, cudaErrorStreamCaptureImplicit);
    stream->capture = capture;
  } else if (stream->capture && !reached(event.point)) {
    invalidate(*stream->capture, cudaErrorStreamCaptureIsolation);
  }
  submit(stream, nullptr, event.point);
})

// Capture. A graph is its operations in the order in which they were submitted.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) RUNTIME(std::swap(*mode, capture_mode))

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) RUNTIME({
  auto stream = stream_of(handle);
  require(!is_legacy(stream), cudaErrorStreamCaptureUnsupported);
  require(!stream->capture, cudaErrorIllegalState);
  stream->capture.reset(new Capture{mode, stream->device, state().handles += 16});
  state().captures.insert(stream->capture);
})

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) RUNTIME({
  auto capture = std::move(stream_of(handle)->capture);
  require(bool(capture), cudaErrorIllegalState);
  state().captures.erase(capture);
  for (auto& each : state().streams)
    if (each.second->capture == capture) each.second->capture = nullptr;
  *graph = capture->invalidated ? nullptr : cudaGraph_t(capture->graph);
  require(*graph, cudaErrorStreamCaptureInvalidated);
})

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) RUNTIME({
  auto stream = stream_of(handle);
  require(!capture_behind(stream), cudaErrorStreamCaptureImplicit);
  *status = cudaStreamCaptureStatusNone;
  if (!stream->capture) return;
  *status = stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = stream->capture->id;
  if (graph) *graph = cudaGraph_t(stream->capture->graph);
  if (dependencies) *dependencies = 0;
})

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) RUNTIME({
  *out = cudaGraphExec_t(new Graph(*(Graph*)graph));
})

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(out, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) RUNTIME({
  for (Work& node : ((Graph*)graph)->nodes) submit(stream_of(handle), node);
})

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) RUNTIME({
  require(!nodes, cudaErrorNotSupported);
  *count = ((Graph*)graph)->nodes.size();
})

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete (Graph*)graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete (Graph*)graph, cudaSuccess; }

// The driver. A context's handle is its device's number plus one.

CUresult cuGetErrorName(CUresult error, const char** name) { return *name = text_of(error).name, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = text_of(error).text, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* out) DRIVER(*out = CUcontext(bound ? current + 1l : 0))
CUresult cuCtxSetCurrent(CUcontext handle) DRIVER(bound = handle; current = handle ? intptr_t(handle) - 1 : 0)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) DRIVER({
  *mode = CUstreamCaptureMode(std::exchange(capture_mode, cudaStreamCaptureMode(*mode)));
})
CUresult cuCtxGetDevice(CUdevice* device) DRIVER(require(bound, cudaErrorDeviceUninitialized); *device = current)
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) DRIVER(start(device); *out = CUcontext(device + 1l))
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) DRIVER({
  *flags = 0, *active = device_at(device).started;
})

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  void* library = strstr((const char*)image, ".version") ? load_ptx((const char*)image) : nullptr;
  DRIVER({
    require(bound, cudaErrorDeviceUninitialized);
    require(library, cudaErrorInvalidPtx);
    *module = CUmodule(new Module{current, library});
  })
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }  // its kernels may still be queued

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) DRIVER({
  Module& module = *(Module*)handle;
  void* run = dlsym(module.library, (std::string("run_") + name).c_str());
  void* sizes = dlsym(module.library, (std::string("sizes_") + name).c_str());
  require(run, cudaErrorSymbolNotFound);
  *function = CUfunction(new Function{module.device, (void (*)(const Launch&))run, (const unsigned*)sizes});
})

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) DRIVER({
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
})

CUresult cuLaunchKernel(CUfunction handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream_handle, void** parameters, void**) DRIVER({
  require(bound, cudaErrorDeviceUninitialized);
  Function function = *(Function*)handle;
  auto stream = stream_of(stream_handle);
  require(function.device == current && stream->device == current, cudaErrorInvalidResourceHandle);
  require(gx && gy && gz && gx < 1u << 31 && gy <= 65535 && gz <= 65535);
  require(bx && by && bz && uint64_t(bx) * by * bz <= 1024 && shared <= 48 << 10);
  std::vector<std::string> values;
  for (size_t n = 0; function.sizes[n]; n++) values.emplace_back((const char*)parameters[n], function.sizes[n]);
  submit(stream, [=] {
    std::vector<const char*> pointers;
    for (auto& value : values) pointers.push_back(value.data());
    function.run({{gx, gy, gz}, {bx, by, bz}, shared, function.device, pointers.data(), resolve});
  });
})

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)+[] { return CUDA_ERROR_NOT_SUPPORTED; };
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
