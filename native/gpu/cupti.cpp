#include "gpu/cupti.h"

#include <chrono>
#include <condition_variable>
#include <memory>
#include <utility>

#include "gpu/work.h"

namespace tapeline::gpu::cupti {
namespace {

constexpr char kDriver[] = "libcuda.so.1";
constexpr Activity kActivities[] = {Activity::kKernel, Activity::kMemcpy, Activity::kMemset,
                                    Activity::kPeerMemcpy};

std::string failure(const char* function, Result result) {
  if (result == kTakenByAnother) {
    return "another tool has CUPTI, such as Nsight, or torch.profiler earlier in this process";
  }
  const char* text = nullptr;
  api.cuptiGetResultString(result, &text);
  return std::string(function) + " failed with " + (text ? text : std::to_string(result));
}

// torch's profiler leaves a clock of its own behind, which counts the CPU's cycles.
bool counts_nanoseconds() {
  uint64_t first = 0, last = 0;
  const int64_t before_first = os::monotonic_ns();
  api.cuptiGetTimestamp(&first);
  const int64_t after_first = os::monotonic_ns();
  int64_t before_last = after_first;
  while (before_last - after_first < 100'000) before_last = os::monotonic_ns();
  api.cuptiGetTimestamp(&last);
  const double counted = last - first;
  return counted > 0.9 * (before_last - after_first) &&
         counted < 1.1 * (os::monotonic_ns() - before_first);
}

// Only contexts that exist already. It makes them current, so it needs a thread of its own.
void synchronize_devices() {
  int count = 0;
  // Synchronising would make CUDA abandon a graph that is being captured.
  if (open_captures || api.cuDeviceGetCount(&count) != kSuccess) return;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0, is_active = 0;
    unsigned flags;
    void* context;
    if (api.cuDeviceGet(&device, ordinal) != kSuccess ||
        api.cuDevicePrimaryCtxGetState(device, &flags, &is_active) != kSuccess || !is_active ||
        api.cuDevicePrimaryCtxRetain(&context, device) != kSuccess) {
      continue;
    }
    if (api.cuCtxSetCurrent(context) == kSuccess) api.cuCtxSynchronize();
    api.cuCtxSetCurrent(nullptr);
    api.cuDevicePrimaryCtxRelease_v2(device);
  }
}

void disable_activities() {
  for (const Activity activity : kActivities) api.cuptiActivityDisable(activity);
}

// Flushes once a second, and at the end waits for the devices.
class Flusher {
 public:
  Flusher() {
    is_running_ = thread_.start(
        [](void* self) -> void* {
          static_cast<Flusher*>(self)->run();
          return nullptr;
        },
        this);
  }

  // False if a device is still busy. The thread then lives on, and needs this object.
  bool finish() {
    std::unique_lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_all();
    const auto longest = std::chrono::nanoseconds(kLongestWaitNs);
    if (!changed_.wait_for(lock, longest, [&] { return !is_running_; })) return false;
    lock.unlock();
    thread_.join();
    return true;
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, std::chrono::seconds(1), [&] { return is_stopping_; })) {
      lock.unlock();
      os::QuietThread::accept_faults();
      // Not forced: that would give up the records of work that is still running.
      api.cuptiActivityFlushAll(0);
      lock.lock();
    }
    lock.unlock();
    os::QuietThread::accept_faults();
    is_own_thread = true;
    synchronize_devices();
    disable_activities();
    synchronize_devices();  // for what other threads have launched meanwhile
    lock.lock();
    is_running_ = false;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_stopping_ = false, is_running_ = false;
  os::QuietThread thread_;
};

bool is_loaded = false;
void* subscriber = nullptr;
Flusher* flusher = nullptr;

}  // namespace

bool has_driver() {
  std::string error;
  reinterpret_cast<void*&>(api.cuDriverGetVersion) =
      os::load_symbol(kDriver, "cuDriverGetVersion", &error);
  // The toolkit's stub of the driver loads too, and then fails every call.
  int version = 0;
  return api.cuDriverGetVersion && api.cuDriverGetVersion(&version) == kSuccess && version;
}

std::string load(const std::string& library) {
  if (is_loaded) return "";
  // Before any call to CUPTI, which can crash without a driver.
  if (!has_driver()) return "this machine has no NVIDIA driver";
  std::string error;
  const auto find = [&](auto& function, const char* file, const char* symbol) {
    if (error.empty()) reinterpret_cast<void*&>(function) = os::load_symbol(file, symbol, &error);
  };
#define FIND(file, symbol) find(api.symbol, file, #symbol)
  const char* file = kDriver;
  FIND(file, cuDeviceGetCount);
  FIND(file, cuDeviceGet);
  FIND(file, cuDevicePrimaryCtxGetState);
  FIND(file, cuDevicePrimaryCtxRetain);
  FIND(file, cuDevicePrimaryCtxRelease_v2);
  FIND(file, cuCtxSetCurrent);
  FIND(file, cuCtxSynchronize);
  file = library.c_str();
  FIND(file, cuptiGetVersion);
  FIND(file, cuptiGetResultString);
  FIND(file, cuptiGetTimestamp);
  FIND(file, cuptiGetCallbackName);
  FIND(file, cuptiSubscribe);
  FIND(file, cuptiUnsubscribe);
  FIND(file, cuptiEnableCallback);
  FIND(file, cuptiActivityRegisterCallbacks);
  FIND(file, cuptiActivityEnable);
  FIND(file, cuptiActivityDisable);
  FIND(file, cuptiActivityFlushAll);
  FIND(file, cuptiActivityGetNextRecord);
  FIND(file, cuptiActivityGetNumDroppedRecords);
  FIND(file, cuptiFinalize);
#undef FIND
  if (!error.empty()) return "CUPTI could not be loaded (" + error + ")";
  uint32_t version = 0;
  api.cuptiGetVersion(&version);
  if (version < kOldestVersion || version >= kFirstUnknownVersion) {
    return library + " has version " + std::to_string(version) +
           ", and tapeline knows the CUPTI of CUDA 12 and 13";
  }
  // A child has neither the flusher's thread nor a CUDA that works, and must leave both alone.
  os::at_fork(nullptr, nullptr, [] {
    flusher = nullptr;
    subscriber = nullptr;
    wants_calls = false;
  });
  is_loaded = true;
  return "";
}

std::string start(PlaceCall place) {
  if (subscriber) return "";
  void* handle = nullptr;
  if (const Result result = api.cuptiSubscribe(&handle, on_call, reinterpret_cast<void*>(place))) {
    return failure("cuptiSubscribe", result);
  }
  subscriber = handle;
  started_ns = os::monotonic_ns();
  open_captures = 0;
  wants_calls = true;
  std::string error = choose_calls(subscriber);
  if (!counts_nanoseconds() && !counts_nanoseconds())
    error = "another tool has changed CUPTI's clock";
  if (error.empty()) {
    const Result result = api.cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    if (result != kSuccess) error = failure("cuptiActivityRegisterCallbacks", result);
  }
  for (const Activity activity : kActivities) {
    const Result result = error.empty() ? api.cuptiActivityEnable(activity) : kSuccess;
    // Copies between devices are not worth failing for.
    if (result != kSuccess && activity != Activity::kPeerMemcpy) {
      error = failure("cuptiActivityEnable", result);
    }
  }
  if (error.empty()) {
    flusher = new Flusher;
  } else {
    stop(false);
  }
  return error;
}

void see_work(bool is_wanted) {
  // The callbacks stay, to end the calls that are under way and to count captures.
  if (!subscriber || wants_calls.exchange(is_wanted) == is_wanted) return;
  if (!is_wanted) return disable_activities();
  for (const Activity activity : kActivities) api.cuptiActivityEnable(activity);
}

void stop(bool finalize) {
  void* const handle = std::exchange(subscriber, nullptr);
  if (!handle) return;
  Flusher* const stopping = std::exchange(flusher, nullptr);
  const bool is_idle = !stopping || stopping->finish();
  if (is_idle) delete stopping;
  if (!stopping || !is_idle) disable_activities();
  wants_calls = false;
  api.cuptiActivityFlushAll(kForced);
  report_dropped();
  api.cuptiUnsubscribe(handle);
  // It has hung and crashed programs that use CUDA graphs.
  if (finalize && is_idle) api.cuptiFinalize();
}

}  // namespace tapeline::gpu::cupti
