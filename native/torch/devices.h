// Torch's devices, through the interface that each of them registers. It needs no vendor's headers.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>
#include <string>

#include "torch/host.h"
#include "torch/inputs.h"

namespace tapeline {
namespace devices {

using Guard = c10::impl::DeviceGuardImplInterface;

inline const Guard& of(int type) {
  return *c10::impl::getDeviceGuardImpl(static_cast<c10::DeviceType>(type));
}

// An exception must not cross into the host, whose C++ library may be another.
template <class Body>
const char* attempt(Body body) {
  thread_local std::string error;
  try {
    body();
    return nullptr;
  } catch (const std::exception& caught) {
    error = caught.what();
    error.resize(std::min(error.find('\n'), error.size()));
    return error.c_str();
  }
}

// With the device current. CUDA's own methods switch back to the previous one with a call that
// gives it a context, of some hundred megabytes, even if the program never uses it.
template <class Body>
const char* on(int type, int device, Body body) {
  return attempt([&] {
    const c10::Device named(static_cast<c10::DeviceType>(type), device);
    struct Restore {
      const Guard& guard;
      c10::Device previous;
      ~Restore() { guard.uncheckedSetDevice(previous); }
    } restore{of(type), of(type).exchangeDevice(named)};
    body(restore.guard, named);
  });
}

// By the storage, which a fake tensor lacks: a device that holds data has been initialised.
struct FirstDevice {
  std::optional<c10::Device> device;

  void tensor(const c10::TensorImpl& tensor) {
    c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    if (device || !storage) return;
    const c10::DataPtr& block = block_of(*storage);
    if (block.get() && !block.device().is_cpu()) device = block.device();
  }
  [[gnu::noinline]] void list(Inputs items) { visit_inputs(items, *this); }
  void other() {}
};

// These queue nothing themselves. Where one of them copies, the operator inside it is timed.
inline bool only_views(std::string_view name) {
  static constexpr std::string_view kNames[] = {"_reshape_alias",
                                                "_unsafe_view",
                                                "alias",
                                                "as_strided",
                                                "chunk",
                                                "contiguous",
                                                "detach",
                                                "detach_",
                                                "diagonal",
                                                "empty_like",
                                                "expand",
                                                "expand_as",
                                                "flatten",
                                                "is_pinned",
                                                "is_same_size",
                                                "lift_fresh",
                                                "mT",
                                                "movedim",
                                                "narrow",
                                                "new_empty",
                                                "new_empty_strided",
                                                "numpy_T",
                                                "permute",
                                                "record_stream",
                                                "reshape",
                                                "reshape_as",
                                                "resize_",
                                                "resolve_conj",
                                                "resolve_neg",
                                                "result_type",
                                                "select",
                                                "set_",
                                                "slice",
                                                "split",
                                                "split_with_sizes",
                                                "squeeze",
                                                "squeeze_",
                                                "swapaxes",
                                                "t",
                                                "to",
                                                "transpose",
                                                "type_as",
                                                "unbind",
                                                "unflatten",
                                                "unfold",
                                                "unsqueeze",
                                                "unsqueeze_",
                                                "view",
                                                "view_as",
                                                "view_as_complex",
                                                "view_as_real"};
  static_assert(std::is_sorted(std::begin(kNames), std::end(kNames)));
  if (!name.starts_with("aten::")) return name == "detach";
  return std::binary_search(std::begin(kNames), std::end(kNames), name.substr(6));
}

inline std::atomic<const DeviceHost*> host{nullptr};

struct Timed {
  const void* token;
  uint64_t timing;
};
inline thread_local constinit Timed outermost{};

inline std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& function) {
  if (outermost.token || function.isAsync()) return nullptr;
  // Torch's own autograd nodes do all their work in operators, and many have none to do.
  const std::string_view name = function.name();
  const bool is_node = function.scope() == at::RecordScope::BACKWARD_FUNCTION;
  const bool is_numbered = name.find_last_of("0123456789") + 1 == name.size();
  if (is_node ? is_numbered || name.ends_with("AccumulateGrad") : only_views(name)) {
    return nullptr;
  }
  FirstDevice first;
  visit_inputs(function.inputs(), first);
  if (!first.device) return nullptr;
  const uint64_t timing = host.load()->begin_timing(
      &function, function.name(), static_cast<int>(first.device->type()), first.device->index());
  if (timing) outermost = {&function, timing};
  return nullptr;
}

inline void on_end(const at::RecordFunction& function, at::ObserverContext*) {
  if (outermost.token != &function) return;
  host.load()->end_timing(outermost.timing);
  outermost = {};
}

}  // namespace devices

inline void time_operators(const DeviceHost* host) {
  static at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  if (callback != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(callback, at::INVALID_CALLBACK_HANDLE));
  }
  if (!host) return;
  devices::host = host;
  callback = at::addGlobalCallback(
      at::RecordFunctionCallback(devices::on_begin, devices::on_end)
          .needsInputs(true)
          .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

inline constexpr TorchDevices kTorchDevices = {
    [](const char* name, int* type) {
      return devices::attempt([&] { *type = static_cast<int>(c10::Device(name).type()); });
    },
    [](int type, int* device) {
      return devices::attempt([&] { *device = devices::of(type).getDevice().index(); });
    },
    [](int type, int device, int64_t* stream, bool* is_capturing) {
      return devices::on(type, device, [&](const devices::Guard& guard, c10::Device named) {
        const c10::Stream current = guard.getStream(named);
        *stream = current.id();
        *is_capturing = tapeline::is_capturing(guard, current);
      });
    },
    [](int type, int device, int64_t stream, void** event) {
      return devices::on(type, device, [&](const devices::Guard& guard, c10::Device named) {
        guard.record(event, c10::Stream(c10::Stream::UNSAFE, named, stream), device,
                     c10::EventFlag::BACKEND_DEFAULT);
      });
    },
    [](int type, int device, void* event, bool* answer) {
      return devices::on(type, device, [&](const devices::Guard& guard, c10::Device) {
        *answer = guard.queryEvent(event);
      });
    },
    [](int type, int device, void* from, void* to, double* ms) {
      return devices::on(type, device, [&](const devices::Guard& guard, c10::Device) {
        *ms = elapsed_ms(guard, from, to, device);
      });
    },
    [](int type, int device) {
      return devices::on(type, device, [&](const devices::Guard& guard, c10::Device named) {
        synchronize(guard, named);
      });
    }};

}  // namespace tapeline
