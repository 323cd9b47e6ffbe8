// A stand-in for libcupti, over the simulated device. It writes NVIDIA's own record types, late and
// in reverse order, and leaves walking the buffers and naming the calls to the real library.
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "streams.h"

// What the tests set and read, through ctypes.
extern "C" {
int cupti_is_taken = 0, cupti_drops_next = 0, cupti_is_subscribed = 0;
int cupti_calls_before_init = 0, cupti_finalized = 0;
uint32_t cupti_correlation = 0;
extern int cuda_is_initialized;
}

namespace {

constexpr auto kRuntime = CUPTI_CB_DOMAIN_RUNTIME_API, kDriver = CUPTI_CB_DOMAIN_DRIVER_API;

struct State {
  std::recursive_mutex mutex;
  CUpti_CallbackFunc callback = nullptr;
  void* argument = nullptr;
  std::set<std::pair<int, uint32_t>> calls;
  std::set<CUpti_ActivityKind> kinds;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  std::set<std::string> names;
  struct Record {
    std::string bytes;
    bool is_complete = false;
  };
  std::vector<std::shared_ptr<Record>> records;
  size_t dropped = 0;
};
State& state = *new State;

template <class Function>
Function* real(Function*, const char* name) {
  static void* const library = dlopen(REAL_CUPTI, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

uint64_t on_cuptis_clock(int64_t monotonic_ns) { return monotonic_ns + 1'700'000'000'000'000'000; }

// One call of the runtime or the driver, while this lives.
class Call {
 public:
  Call(CUpti_CallbackDomain domain, uint32_t id, uint32_t correlation = 0)
      : domain_(domain), id_(id) {
    const std::lock_guard lock(state.mutex);
    data_.correlationId = correlation ? correlation : ++cupti_correlation;
    data_.correlationData = &shared_;
    tell(CUPTI_API_ENTER);
  }
  ~Call() { tell(CUPTI_API_EXIT); }
  uint32_t correlation() const { return data_.correlationId; }

 private:
  void tell(CUpti_ApiCallbackSite site) {
    const std::lock_guard lock(state.mutex);
    data_.callbackSite = site;
    if (state.calls.count({domain_, id_})) state.callback(state.argument, domain_, id_, &data_);
  }

  const CUpti_CallbackDomain domain_;
  const uint32_t id_;
  CUpti_CallbackData data_{};
  uint64_t shared_ = 0;
};

// As in CUPTI, the record exists from the launch on, and gets its times when the work is over.
template <class Record>
void queue(Record record, const Call& call, sim::Stream& on, int device, int stream, int64_t ns) {
  const std::lock_guard lock(state.mutex);
  if (!state.kinds.count(record.kind)) return on.queue(ns);
  if (cupti_drops_next) {
    --cupti_drops_next;
    ++state.dropped;
    return on.queue(ns);
  }
  record.deviceId = device;
  record.streamId = 7 + stream;
  record.correlationId = call.correlation();
  const auto kept = state.records.emplace_back(std::make_shared<State::Record>());
  kept->bytes.assign(reinterpret_cast<char*>(&record), sizeof record);
  on.queue(ns, [kept](int64_t start_ns, int64_t end_ns) {
    const std::lock_guard lock(state.mutex);
    reinterpret_cast<Record*>(kept->bytes.data())->start = on_cuptis_clock(start_ns);
    reinterpret_cast<Record*>(kept->bytes.data())->end = on_cuptis_clock(end_ns);
    kept->is_complete = true;
  });
}

void queue_kernel(const Call& call, sim::Stream& on, int device, int stream, const char* name,
                  int64_t ns) {
  CUpti_ActivityKernel10 kernel{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};
  const std::lock_guard lock(state.mutex);
  kernel.name = state.names.insert(name).first->c_str();
  kernel.gridX = 4, kernel.gridY = kernel.gridZ = 1;
  kernel.blockX = 128, kernel.blockY = kernel.blockZ = 1;
  queue(kernel, call, on, device, stream, ns);
}

void launch(sim::Stream& on, int device, int stream, const char* name, int64_t ns) {
  const std::string_view kind = name;
  if (kind.starts_with("triton_")) {
    const Call call(kDriver, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx);
    queue_kernel(call, on, device, stream, name, ns);
  } else if (kind == "graph") {
    const Call call(kRuntime, CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
    for (int node = 0; node < 3; ++node) queue_kernel(call, on, device, stream, "node", ns / 3);
  } else if (kind == "unseen") {
    queue_kernel(Call(kRuntime, CUPTI_RUNTIME_TRACE_CBID_INVALID), on, device, stream, name, ns);
  } else if (kind == "sim_zero_") {
    const Call call(kRuntime, CUPTI_RUNTIME_TRACE_CBID_cudaMemsetAsync_v3020);
    CUpti_ActivityMemset4 fill{CUPTI_ACTIVITY_KIND_MEMSET};
    fill.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    queue(fill, call, on, device, stream, ns);
  } else {
    const Call noise(kRuntime, CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020);
    const Call call(kRuntime, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
    const Call inner(kDriver, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, call.correlation());
    queue_kernel(call, on, device, stream, name, ns);
  }
}

void copy(sim::Stream& on, int device, int stream, bool from_host, bool to_host, size_t bytes) {
  const Call call(kRuntime, CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020);
  CUpti_ActivityMemcpy6 record{CUPTI_ACTIVITY_KIND_MEMCPY};
  record.copyKind = from_host ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                    : to_host ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                              : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
  const auto memory = [](bool is_host) {
    return is_host ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  };
  record.srcKind = memory(from_host);
  record.dstKind = memory(to_host);
  record.bytes = bytes;
  queue(record, call, on, device, stream, 5'000);
}

const bool is_connected = [] {
  sim::runtime.launch = launch;
  sim::runtime.copy = copy;
  sim::runtime.synchronize = [](sim::Stream& on) {
    const Call call(kRuntime, CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020);
    on.synchronize();
  };
  return true;
}();

template <class Body>
CUptiResult locked(Body body) {
  const std::lock_guard lock(state.mutex);
  cupti_calls_before_init += !cuda_is_initialized;
  body();
  return CUPTI_SUCCESS;
}

}  // namespace

extern "C" {

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  return real(cuptiGetResultString, __func__)(result, text);
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  return real(cuptiGetCallbackName, __func__)(domain, id, name);
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  return real(cuptiActivityGetNextRecord, __func__)(buffer, used, record);
}

CUptiResult cuptiGetTimestamp(uint64_t* time) {
  *time = on_cuptis_clock(sim::now_ns());
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* data) {
  if (cupti_is_taken || cupti_is_subscribed) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  return locked([&] {
    *handle = reinterpret_cast<CUpti_SubscriberHandle>(&state);
    state.callback = callback;
    state.argument = data;
    cupti_is_subscribed = 1;
  });
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  return locked([] {
    state.calls.clear();
    cupti_is_subscribed = 0;
  });
}

CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
  return locked([&] { state.calls.insert({domain, id}); });
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  return locked([&] { state.request = request, state.complete = complete; });
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  return locked([&] { state.kinds.insert(kind); });
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  return locked([&] { state.kinds.erase(kind); });
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  return locked([&] { *dropped = std::exchange(state.dropped, 0); });
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  std::vector<std::string> due;
  locked([&] {
    std::erase_if(state.records, [&](const auto& record) {
      const bool is_due = record->is_complete || flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
      if (is_due) due.push_back(record->bytes);
      return is_due;
    });
  });
  // A few records to a buffer, on a thread of CUPTI's own.
  std::thread([&] {
    while (!due.empty()) {
      uint8_t* buffer;
      size_t size, most, used = 0;
      state.request(&buffer, &size, &most);
      for (int count = 0; count < 50 && !due.empty(); ++count, due.pop_back()) {
        used += due.back().copy(reinterpret_cast<char*>(buffer) + used, size - used);
      }
      state.complete(nullptr, 0, buffer, size, used);
    }
  }).join();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize() {
  return locked([] { ++cupti_finalized; });
}
}
