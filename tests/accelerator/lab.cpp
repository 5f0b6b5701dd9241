// A strict PrivateUse1 device for tests. Streams are threads, and device memory cannot be read from the host.
// With LAB_HANDLES=1 a data pointer is an opaque handle; otherwise it is a flat address above 2**63.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/cat.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <thread>

namespace {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::Stream;
using Event = std::shared_future<void>;
constexpr auto KIND = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 2, POOL = 32;  // new streams come round from a pool, as on CUDA and XPU
constexpr uintptr_t TAG = 0xff00000000000000;
const bool handles = std::getenv("LAB_HANDLES");
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream[DEVICES] = {};

struct Queue {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<std::packaged_task<void()>> tasks;
  std::once_flag started;
  std::atomic<int> unfinished = 0;

  Event push(std::function<void()> work = [] {}) {
    std::call_once(started, [this] { std::thread([this] { for (;;) pop()(); }).detach(); });
    std::lock_guard lock(mutex);
    filled.notify_one();
    ++unfinished;
    return tasks.emplace_back([this, work = std::move(work)] {
      auto counted = c10::make_scope_exit([this] { --unfinished; });
      work();
    }).get_future();
  }
  std::packaged_task<void()> pop() {
    std::unique_lock lock(mutex);
    filled.wait(lock, [this] { return !tasks.empty(); });
    auto task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }
};

Queue& queue_of(Stream stream) {
  static auto* queues = new Queue[DEVICES][POOL + 1];  // never freed, as their threads never end
  return queues[stream.device_index()][stream.id()];
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Device resolved(Device device) { return device.has_index() ? device : Device(KIND, current_device); }
  c10::DeviceType type() const override { return KIND; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {KIND, current_device}; }
  void setDevice(Device device) const override { current_device = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device to) const override { return {KIND, std::exchange(current_device, resolved(to).index())}; }
  Stream getStream(Device on) const override { return Stream(Stream::UNSAFE, resolved(on), current_stream[resolved(on).index()]); }
  Stream getNewStream(Device on, int) const override {
    static std::atomic<unsigned> made[DEVICES];
    return Stream(Stream::UNSAFE, resolved(on), 1 + made[resolved(on).index()]++ % POOL);
  }
  Stream exchangeStream(Stream to) const override {
    return Stream(Stream::UNSAFE, to.device(), std::exchange(current_stream[to.device_index()], to.id()));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event(queue_of(stream).push())));
  }
  void block(void* event, const Stream& stream) const override {
    queue_of(stream).push([earlier = *static_cast<Event*>(event)] { earlier.wait(); });
  }
  bool queryEvent(void* event) const override {
    return static_cast<Event*>(event)->wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void synchronizeEvent(void* event) const override { static_cast<Event*>(event)->wait(); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryStream(const Stream& stream) const override { return !queue_of(stream).unfinished; }
  void synchronizeStream(const Stream& stream) const override { queue_of(stream).push().wait(); }
};

Stream stream_on(Device device) { return Guard().getStream(device); }

struct Block {
  void* bytes;
  Stream stream;
  std::vector<Stream> users;  // from record_stream
};

std::atomic<bool> is_full = false;

// Memory is overwritten when it is handed out, and freed, in the order of its stream, as in a caching allocator.
struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* bytes = is_full && nbytes ? nullptr : std::malloc(nbytes);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes, "lab is out of memory");
    auto* block = new Block{bytes, stream_on(Device(KIND))};
    if (nbytes) queue_of(block->stream).push([bytes, nbytes] { std::memset(bytes, 0xAB, nbytes); });
    auto release = [](void* context) {
      std::unique_ptr<Block> block(static_cast<Block*>(context));
      for (Stream user : block->users) queue_of(block->stream).push([used = queue_of(user).push()] { used.wait(); });
      queue_of(block->stream).push([bytes = block->bytes] { std::free(bytes); });
    };
    return {reinterpret_cast<void*>(TAG | uintptr_t(handles ? block : block->bytes)), block, release, block->stream.device()};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not offered"); }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<const void*, size_t, std::greater<>>;
  c10::DataPtr allocate(size_t nbytes) override {
    void* bytes = std::aligned_alloc(4096, (nbytes | 4095) + 1);
    std::lock_guard lock(mutex);
    sizes[bytes] = nbytes;
    return {bytes, bytes, [](void* bytes) { std::lock_guard lock(mutex); sizes.erase(bytes); std::free(bytes); }, at::kCPU};
  }
  void copy_data(void* dst, const void* src, size_t nbytes) const override { std::memcpy(dst, src, nbytes); }
  static bool holds(const void* address) {
    std::lock_guard lock(mutex);
    auto found = sizes.lower_bound(address);
    return found != sizes.end() && address < static_cast<const char*>(found->first) + found->second;
  }
} pinned_memory;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return PinnedMemory::holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard on(*device);
  c10::DispatchKeySet key(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &device_memory, key, c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard on(*device);
  c10::DispatchKeySet key(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &device_memory, key, c10::dtype_or_default(dtype), format);
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset) <= storage.nbytes(), "out of bounds");
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return self;
}

// It owns nothing, so whoever frees memory too early is found out.
Tensor on_host(const Tensor& tensor) {
  const c10::DataPtr& data = tensor.storage().data_ptr();
  void* base = tensor.is_cpu() ? data.get() : static_cast<Block*>(data.get_context())->bytes;
  void* first = static_cast<char*>(base) + tensor.storage_offset() * tensor.itemsize();
  return at::from_blob(first, tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

// As on CUDA, a copy with memory that is not pinned blocks, whatever was asked.
Tensor copy_from(const Tensor& src, const Tensor& dst, bool non_blocking) {
  auto pageable = [](const Tensor& each) { return each.is_cpu() && !PinnedMemory::holds(each.const_data_ptr()); };
  if (!dst.numel()) return dst;
  Event done = queue_of(stream_on(src.is_cpu() ? dst.device() : src.device()))
                   .push([to = on_host(dst), from = on_host(src)] { c10::InferenceMode plain; to.copy_(from); });
  if (!non_blocking || pageable(src) || pageable(dst)) done.get();
  return dst;
}

// The operators that the backend uses are queued, as on a real device. All others block.
void launch(Device device, std::function<void()> kernel) {
  queue_of(stream_on(device)).push([kernel] { c10::InferenceMode plain; kernel(); });
}

Tensor& index_select(const Tensor& table, int64_t dim, const Tensor& rows, Tensor& out) {
  launch(out.device(), [to = on_host(out), from = on_host(table), dim, at = on_host(rows)] { to.copy_(from.index_select(dim, at)); });
  return out;
}

Tensor& index_copy(Tensor& table, int64_t dim, const Tensor& rows, const Tensor& src) {
  launch(table.device(), [to = on_host(table), from = on_host(src), dim, at = on_host(rows)] { to.index_copy_(dim, at, from); });
  return table;
}

Tensor flip(const Tensor& src, at::IntArrayRef dims) {
  Tensor out = src.new_empty(src.sizes());
  launch(src.device(), [to = on_host(out), from = on_host(src), dims = dims.vec()] { to.copy_(from.flip(dims)); });
  return out;
}

Tensor cat(const at::ITensorListRef& parts, int64_t dim) {
  std::vector<Tensor> from;
  for (const Tensor& each : parts) from.push_back(on_host(each));
  auto sizes = from[0].sizes().vec();
  dim = at::maybe_wrap_dim(dim, from[0].dim());
  for (size_t index = 1; index < from.size(); ++index) sizes[dim] += from[index].size(dim);
  Tensor out = parts.front().new_empty(sizes);
  launch(out.device(), [to = on_host(out), from, dim] { to.copy_(at::cat(from, dim)); });
  return out;
}

void record_stream(Tensor& tensor, Stream user) {
  static_cast<Block*>(tensor.storage().data_ptr().get_context())->users.push_back(user);
}

void through_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }

// Keeps the current stream busy until the byte in `gate` is set.
void hold(Device device, const Tensor& gate) {
  queue_of(stream_on(device)).push([open = static_cast<volatile char*>(gate.data_ptr())] {
    while (!*open) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

int64_t pinned_bytes() {
  std::lock_guard lock(PinnedMemory::mutex);
  int64_t total = 0;
  for (auto [_, nbytes] : PinnedMemory::sizes) total += nbytes;
  return total;
}

const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), c10::SetAllocator(KIND, &device_memory), true);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)
}  // namespace

TORCH_LIBRARY(lab, m) {
  m.def("hold", &hold);
  m.def("pinned_bytes", &pinned_bytes);
  m.def("set_full", [](bool full) { is_full = full; });
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&through_cpu>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("set_.source_Storage_storage_offset", &set_storage);
  m.impl("index_select.out", &index_select);
  m.impl("index_copy_", &index_copy);
  m.impl("flip", &flip);
  m.impl("cat", &cat);
  m.impl("record_stream", &record_stream);
  m.impl("_copy_from", &copy_from);
  m.impl("_copy_from_and_resize", +[](const Tensor& src, const Tensor& dst) { return copy_from(src, dst, false); });
}
