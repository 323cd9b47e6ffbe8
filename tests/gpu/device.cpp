// A simulated device for torch: two of them, each with four asynchronous streams and a clock of its
// own. Tensors live in host memory and are computed at once by the CPU's kernels; only time is
// simulated.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <atomic>

#include "streams.h"

namespace sim {

Runtime runtime;

Stream& stream_of(int device, int stream) {
  static auto* const streams = new Stream[kDevices * kStreams];
  return streams[device * kStreams + stream];
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int64_t kOperatorNs = 20'000;

thread_local int current_device = 0;
thread_local int current_stream[kDevices] = {};
thread_local bool is_computing = false;

// What the tests set and read, through ctypes.
extern "C" {
int sim_clock_error_ppm = 0, sim_is_capturing = 0, sim_events_fail = 0;
std::atomic<int> sim_events_made, sim_events_recorded, sim_events_in_capture, sim_waits;
}

struct Event {
  int64_t host_ns, device_ns;
  std::atomic<int> unfinished{0};
};

Stream& stream_of(c10::Stream stream) { return sim::stream_of(stream.device_index(), stream.id()); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return c10::Device(kType, current_device); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    if (!device.has_index()) device = getDevice();
    return c10::Stream(c10::Stream::UNSAFE, device, current_stream[device.index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, getStream(device).device());
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static int made = 0;
    return c10::Stream(c10::Stream::UNSAFE, getStream(device).device(),
                       1 + made++ % (kStreams - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_stream[stream.device_index()] = stream.id();
    return previous;
  }
  // No `override`: older versions of torch lack it.
  bool isStreamCapturing(const c10::Stream&) const { return sim_is_capturing; }

  void record(void** handle, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    TORCH_CHECK(!sim_events_fail, "the device fell off the bus");
    ++sim_events_recorded;
    sim_events_in_capture += sim_is_capturing;
    if (!*handle) {
      *handle = new Event;
      ++sim_events_made;
    }
    auto* event = static_cast<Event*>(*handle);
    ++event->unfinished;
    stream_of(on).queue(0, [event, device = on.device_index()](int64_t at_ns, int64_t) {
      static const int64_t born_ns = at_ns;
      event->device_ns = (at_ns - born_ns) * (1 + sim_clock_error_ppm / 1e6) + device * 7e12;
      --event->unfinished;
    });
    event->host_ns = stream_of(on).busy_until_ns();
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event) stream_of(on).queue(0, nullptr, static_cast<Event*>(event)->host_ns);
  }
  bool queryEvent(void* event) const override {
    sim_events_in_capture += sim_is_capturing;
    return !static_cast<Event*>(event)->unfinished;
  }
  double elapsedTime(void* from, void* to, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(from) && queryEvent(to), "an event is not ready");
    const int64_t ns = static_cast<Event*>(to)->device_ns - static_cast<Event*>(from)->device_ns;
    return static_cast<float>(ns / 1e6);  // as CUDA does
  }

  void synchronizeEvent(void* event) const override {
    ++sim_waits;
    while (!queryEvent(event)) std::this_thread::yield();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    ++sim_waits;
    runtime.synchronize(stream_of(stream));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    ++sim_waits;
    for (int id = 0; id < kStreams; ++id) runtime.synchronize(sim::stream_of(device, id));
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < size_t{1} << 36 || refuse(bytes), "out of memory");
    void* address = bytes ? std::aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    if (address) runtime.allocated(address, bytes, current_device);
    return {address, address, release, c10::Device(kType, current_device)};
  }
  static bool refuse(size_t bytes) {
    runtime.allocated(nullptr, bytes, current_device);
    return false;
  }
  static void release(void* address) {
    runtime.freed(address);
    std::free(address);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
Allocator* const allocator = new Allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

const bool is_registered = [] {
  c10::SetAllocator(kType, allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  const c10::DeviceGuard guard(self.device());
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (const c10::Storage& storage = self.storage(); bytes > storage.nbytes()) {
    c10::DataPtr block = allocator->allocate(bytes);
    if (storage.nbytes()) std::memcpy(block.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(block));
    storage.set_nbytes(bytes);
  }
  return self;
}

// The same memory, as the CPU sees it.
at::Tensor on_cpu(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const c10::Storage storage({}, tensor.storage().nbytes(),
                             c10::DataPtr(tensor.storage().mutable_data(), at::kCPU));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return view;
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  {
    const at::DisableRecordFunctionGuard unseen;
    on_cpu(to).copy_(on_cpu(from));
  }
  if (is_computing) return to;
  const int device = (to.is_cpu() ? from : to).get_device(), stream = current_stream[device];
  Stream& on = sim::stream_of(device, stream);
  runtime.copy(on, device, stream, from.is_cpu(), to.is_cpu(), to.nbytes());
  if (!non_blocking && from.is_cpu() != to.is_cpu()) runtime.synchronize(on);
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (!to.is_cpu()) resize(to, from.sizes(), {});
  return copy(from, to, true);
}

at::Scalar item(const at::Tensor& self) {
  const at::DisableRecordFunctionGuard unseen;
  return self.cpu().item();
}

void launch(int device, const char* kernel, int64_t duration_ns) {
  const int stream = current_stream[device];
  runtime.launch(sim::stream_of(device, stream), device, stream, kernel, duration_ns);
}

// Every other operator is one short kernel.
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  int device = current_device;
  for (const c10::IValue& value : *stack) {
    if (value.isTensor() && value.toTensor().is_privateuseone()) {
      device = value.toTensor().get_device();
    }
  }
  const bool was_computing = std::exchange(is_computing, true);
  struct Restore {
    bool was;
    ~Restore() { is_computing = was; }
  } restore{was_computing};
  {
    const at::DisableRecordFunctionGuard unseen;
    at::native::cpu_fallback(op, stack);
  }
  if (!was_computing) launch(device, ("sim_" + op.schema().name().substr(6)).c_str(), kOperatorNs);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>());
}

}  // namespace

extern "C" void sim_launch(int device, const char* kernel, int64_t duration_ns) {
  launch(device, kernel, duration_ns);
}

}  // namespace sim
