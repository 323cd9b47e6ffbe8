#include "python/devices.h"

#include <map>
#include <unordered_set>

#include "gpu/cupti.h"
#include "gpu/events.h"
#include "gpu/ranges.h"
#include "gpu/work.h"
#include "python/device_kinds.h"
#include "python/stacks.h"
#include "python/torch_host.h"

namespace tapeline {
namespace {

using gpu::EventTimer;

constexpr int kNotTorchs = -1, kMostTypes = 128;

struct Timed {
  EventTimer* timer;
  gpu::Device* device;
  int type;  // torch's
};

// By name and hooks. Changed and read with the GIL, and never destroyed.
auto& timed = *new std::map<std::pair<std::string, PyObject*>, Timed>;
std::atomic<EventTimer*> timer_of_type[kMostTypes];
thread_local constinit EventTimer* operators_timer = nullptr;
bool times_operators = false;

uint64_t begin_timing(const void* token, const char* name, int type, int device) {
  EventTimer* timer = timer_of_type[type].load(std::memory_order_relaxed);
  const Lane* lane = timer && timer->is_on() ? current_lane() : nullptr;
  if (!lane || !lane->top() || lane->top()->token != token) return 0;
  const Tick start = lane->top()->start;
  timer->begin(name, std::max(device, 0), start);
  operators_timer = timer;
  return start;
}

void end_timing(uint64_t start) { operators_timer->end(start); }

uint64_t begin_nvtx(std::string_view text, bool nests) {
  return gpu::ranges::begin(std::string(text), nests);
}

constexpr DeviceHost kDeviceHost = {begin_timing, end_timing, begin_nvtx, gpu::ranges::end};

const Timed& timed_for(const char* name, PyObject* hooks, int type) {
  static std::once_flag fork_handler;
  std::call_once(fork_handler, os::at_fork, nullptr, nullptr, [] {
    for (const auto& [key, one] : timed) one.timer->abandon_if_used();
  });
  Timed& one = timed[{name, hooks}];
  if (one.timer && one.type == type) return one;
  if (one.timer) {
    // It was registered before torch was imported, and has turned out to be one of torch's.
    const WithoutGil released;
    one.timer->stop();
  }
  if (hooks == Py_None) {
    one.device = new TorchDevice(*loaded_shim()->devices, type);
  } else {
    one.device = new PythonDevice(hooks);
  }
  using enum EventTimer::Nesting;
  one.type = type;
  one.timer = new EventTimer(name, std::unique_ptr<gpu::Device>(one.device),
                             type == kNotTorchs ? kInnermost : kOutermost);
  return one;
}

PyObject* time_device(PyObject*, PyObject* args) {
  const char* name;
  PyObject *hooks, *in_use;
  int synchronize, type = kNotTorchs;
  if (!PyArg_ParseTuple(args, "sOO!p", &name, &hooks, &PyList_Type, &in_use, &synchronize)) {
    return nullptr;
  }
  if (loaded_shim()) loaded_shim()->devices->type_named(name, &type);
  if (type == kNotTorchs && hooks == Py_None) Py_RETURN_NONE;
  const Timed one = timed_for(name, hooks, type);
  if (hooks == Py_None) {
    auto& devices = static_cast<TorchDevice*>(one.device)->in_use;
    devices.clear();
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(in_use); ++at) {
      devices.push_back(PyLong_AsLong(PyList_GET_ITEM(in_use, at)));
    }
  }
  EventTimer* replaced = type == kNotTorchs ? nullptr : timer_of_type[type].exchange(one.timer);
  {
    const WithoutGil released;
    if (replaced && replaced != one.timer) replaced->stop();
    one.timer->start(synchronize);
  }
  times_spans = true;
  if (type != kNotTorchs) times_operators = true;
  follow_detail_on_devices();
  Py_RETURN_NONE;
}

// A copy, because hooks release the GIL.
std::vector<Timed> all_timed() {
  std::vector<Timed> all;
  for (const auto& [key, one] : timed) all.push_back(one);
  return all;
}

PyObject* stop_timing(PyObject*, PyObject*) {
  if (!std::exchange(times_spans, false)) Py_RETURN_NONE;
  if (std::exchange(times_operators, false)) loaded_shim()->time_operators(nullptr);
  for (const Timed& one : all_timed()) {
    const WithoutGil released;
    one.timer->stop();
  }
  // The end of a capture that is open now will go unseen.
  EventTimer::captures = 0;
  Py_RETURN_NONE;
}

PyObject* note_capture(PyObject*, PyObject* begins) {
  EventTimer::captures = std::max(EventTimer::captures + (begins == Py_True ? 1 : -1), 0);
  Py_RETURN_NONE;
}

PyObject* reason_or_none(std::string_view error) {
  if (error.empty()) Py_RETURN_NONE;
  return PyUnicode_DecodeUTF8(error.data(), error.size(), "replace");
}

PyObject* has_nvidia_driver(PyObject*, PyObject*) {
  return PyBool_FromLong(gpu::cupti::has_driver());
}

PyObject* load_cupti(PyObject*, PyObject* args) {
  const char* library;
  if (!PyArg_ParseTuple(args, "y", &library)) return nullptr;
  return reason_or_none(gpu::cupti::load(library));
}

Placement place_call(Lane& lane) {
  const cpython::Frame* frame = cpython::current_frame();
  const OpenSpan* top = lane.top();
  if (frame && !python_is_still_at(top, frame)) return place(lane, frame, Event::kAllocation);
  return top ? Placement{.stack = top->stack, .resumed = top->resumed} : Placement{};
}

PyObject* start_cupti(PyObject*, PyObject*) {
  const std::string error = gpu::cupti::start(place_call);
  gpu::cupti::see_work(is_in_full());
  return reason_or_none(error);
}

PyObject* stop_cupti(PyObject*, PyObject* finalize) {
  {
    const WithoutGil released;
    gpu::cupti::stop(finalize == Py_True);
  }
  Py_RETURN_NONE;
}

PyObject* has_nvtx(PyObject*, PyObject*) { return PyBool_FromLong(gpu::ranges::kHasNvtx); }

PyObject* start_nvtx(PyObject*, PyObject* devices) {
  static auto& known = *new std::map<PyObject*, PythonDevice>;
  std::vector<gpu::Annotator*> annotators;
  for (Py_ssize_t at = 0; at < PyList_Size(devices); ++at) {
    PyObject* hooks = PyList_GET_ITEM(devices, at);
    annotators.push_back(&known.try_emplace(hooks, hooks).first->second);
  }
  gpu::ranges::start(std::move(annotators));
  Py_RETURN_NONE;
}

PyObject* send_operators_to_nvtx(PyObject*, PyObject* args) {
  const char* path;
  int shapes;
  if (!PyArg_ParseTuple(args, "yp", &path, &shapes) || !load_shim(path)) return nullptr;
  loaded_shim()->send_to_nvtx(&kDeviceHost, shapes);
  Py_RETURN_NONE;
}

PyObject* stop_nvtx(PyObject*, PyObject*) {
  if (loaded_shim()) loaded_shim()->send_to_nvtx(nullptr, false);
  gpu::ranges::stop();
  Py_RETURN_NONE;
}

std::string cuda_name(int device) { return "cuda:" + std::to_string(device); }

uint64_t on_device(size_t bytes, int device) {
  return bytes | static_cast<uint64_t>(device + 1) << gpu::kDeviceShift;
}

void note_reserved(int64_t bytes, int device) {
  Lane* lane = current_lane();
  if (!lane) return;
  contained(*lane, [&] {
    const std::string name = cuda_name(device) + " reserved bytes";
    lane->point(gpu::plain_label(*lane, LabelKind::kCounter, name), 0, bytes);
  });
}

void note_ran_out(size_t bytes, size_t free_bytes, int device) {
  Lane* lane = current_lane();
  if (!lane) return;
  contained(*lane, [&] {
    const std::string args = "{\"device\":\"" + cuda_name(device) +
                             "\",\"bytes\":" + std::to_string(bytes) +
                             ",\"free_bytes\":" + std::to_string(free_bytes) + '}';
    const Id label = lane->define_label(gpu::label_key(LabelKind::kMark, args), LabelKind::kMark,
                                        "out of memory", {}, {}, args);
    lane->point(label, place_call(*lane).stack, 0);
  });
}

void note_allocation(const void* address, size_t bytes, int device) {
  kHost.allocated(address, on_device(bytes, device));
}

void note_found(const void* address, size_t bytes, int device) {
  kHost.found(address, on_device(bytes, device), true);
}

constexpr CudaMemoryHost kCudaMemoryHost = {note_allocation,
                                            [](const void* address) { kHost.freed(address); },
                                            note_found, note_reserved, note_ran_out};

// CUDA's allocator tells of every block. Where steps are skipped, only the known ones' frees count.
class KnownBlocks {
 public:
  void add(const void* address) {
    const std::lock_guard lock(mutex_);
    addresses_.insert(address);
  }
  bool take(const void* address) {
    const std::lock_guard lock(mutex_);
    return addresses_.erase(address);
  }

 private:
  std::mutex mutex_;
  std::unordered_set<const void*> addresses_;
};
KnownBlocks& known_blocks = *new KnownBlocks;

constexpr CudaMemoryHost kSkippingCudaMemoryHost = {
    [](const void* address, size_t bytes, int device) {
      if (!is_in_full()) return;
      known_blocks.add(address);
      note_allocation(address, bytes, device);
    },
    [](const void* address) {
      if (known_blocks.take(address)) kHost.freed(address);
    },
    [](const void* address, size_t bytes, int device) {
      known_blocks.add(address);
      note_found(address, bytes, device);
    },
    note_reserved, note_ran_out};

PyObject* watch_cuda_memory(PyObject*, PyObject* args) {
  static WatchCudaMemory watch = nullptr;
  PyObject* path;
  int skips_steps;
  if (!PyArg_ParseTuple(args, "Op", &path, &skips_steps)) return nullptr;
  if (path == Py_None) {
    if (watch) watch(nullptr);
    Py_RETURN_NONE;
  }
  const char* file = PyBytes_AsString(path);
  if (!file) return nullptr;
  std::string error;
  if (!watch) {
    watch = reinterpret_cast<WatchCudaMemory>(os::load_symbol(file, kCudaMemoryEntryPoint, &error));
  }
  if (watch) {
    // The allocator's lock can be held by a thread that is waiting for the GIL.
    const WithoutGil released;
    const CudaMemoryHost& host = skips_steps ? kSkippingCudaMemoryHost : kCudaMemoryHost;
    if (const char* text = watch(&host)) error = text;
  }
  return reason_or_none(error);
}

}  // namespace

void follow_detail_on_devices() {
  if (times_operators) loaded_shim()->time_operators(is_in_full() ? &kDeviceHost : nullptr);
  gpu::cupti::see_work(is_in_full());
}

void collect_device_work() {
  if (!times_spans) return;
  for (const Timed& one : all_timed()) {
    const WithoutGil released;
    one.timer->poll();
  }
}

void begin_timing_span(LabelKind kind, PyObject* name, Tick start) {
  for (const Timed& one : all_timed()) {
    if (kind == (one.type == kNotTorchs ? LabelKind::kUser : LabelKind::kOperator)) {
      one.timer->begin(utf8(name), EventTimer::kCurrent, start);
    }
  }
}

void end_timing_span(Tick start) {
  for (const Timed& one : all_timed()) one.timer->end(start);
}

PyMethodDef device_functions[] = {
    {"time_device", time_device, METH_VARARGS, nullptr},
    {"stop_timing", stop_timing, METH_NOARGS, nullptr},
    {"note_capture", note_capture, METH_O, nullptr},
    {"has_nvidia_driver", has_nvidia_driver, METH_NOARGS, nullptr},
    {"load_cupti", load_cupti, METH_VARARGS, nullptr},
    {"start_cupti", start_cupti, METH_NOARGS, nullptr},
    {"stop_cupti", stop_cupti, METH_O, nullptr},
    {"has_nvtx", has_nvtx, METH_NOARGS, nullptr},
    {"start_nvtx", start_nvtx, METH_O, nullptr},
    {"send_operators_to_nvtx", send_operators_to_nvtx, METH_VARARGS, nullptr},
    {"stop_nvtx", stop_nvtx, METH_NOARGS, nullptr},
    {"watch_cuda_memory", watch_cuda_memory, METH_VARARGS, nullptr},
    {}};

}  // namespace tapeline
