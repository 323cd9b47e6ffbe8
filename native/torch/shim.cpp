// The part of tapeline that is compiled against the user's torch: hands its events to the host.
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include "core/hash.h"
#include "torch/allocator.h"
#include "torch/collectives.h"
#include "torch/devices.h"
#include "torch/host.h"
#include "torch/inputs.h"
#include "torch/nvtx.h"
#include "torch/rehearsal.h"
#include "torch/script.h"
#include "torch/script_calls.h"
#include "torch/storages.h"

namespace tapeline {
namespace {

using at::RecordFunction;
using at::RecordScope;
using Context = std::unique_ptr<at::ObserverContext>;

const Host* host = nullptr;
bool is_attached = false;
at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
std::atomic<bool> with_shapes{false}, with_memory{false};

struct ThreadState {
  int optimizer_steps_open;
  int calls_until_timed;
};
thread_local constinit ThreadState thread_state{};

struct Range : at::ObserverContext {
  RangeHandle handle;
  int* optimizer_steps = nullptr;
  CollectiveScope collective;
};

// A convolution's output, and so its FLOPs, depend on strides and padding as well as on shapes.
bool needs_settings(const RecordFunction& function, std::string_view name) {
  return function.inputs().size() >= 7 && name.size() > 10 && name.find("conv") != name.npos;
}

std::string_view range_argument(const RecordFunction& function) {
  const auto inputs = function.inputs();
  const bool has_one = function.scope() == RecordScope::USER_SCOPE && inputs.size() == 1;
  return has_one && inputs[0].isString() ? std::string_view(inputs[0].toStringRef()) : "";
}

LabelKind kind_of(const RecordFunction& function) {
  switch (function.scope()) {
    case RecordScope::BACKWARD_FUNCTION:
      return LabelKind::kBackward;
    case RecordScope::USER_SCOPE:
      return LabelKind::kUser;
    case RecordScope::TORCHSCRIPT_FUNCTION:
      return LabelKind::kScript;
    default:
      return LabelKind::kOperator;
  }
}

Description describe(const void* token) {
  const auto& function = *static_cast<const RecordFunction*>(token);
  thread_local InputJson inputs;
  thread_local std::string args;
  args = CollectiveScope::args_of(function);
  if (const std::string_view argument = range_argument(function); !argument.empty()) {
    args = "{\"args\":" + json_string(argument) + '}';
  }
  if (!with_shapes || function.scope() == RecordScope::USER_SCOPE) {
    return {function.name(), {}, {}, args};
  }
  if (needs_settings(function, function.name()))
    args = "{\"inputs\":" + settings_json(function.inputs()) + '}';
  inputs = {};
  visit_inputs(function.inputs(), inputs);
  return {function.name(), InputJson::close(inputs.shapes), InputJson::close(inputs.dtypes), args};
}

TensorOutline outline_tensor(const void* tensor_impl) {
  const auto& tensor = *static_cast<const c10::TensorImpl*>(tensor_impl);
  if (!StoredSizes::defined(tensor) || !StoredSizes::exist(tensor)) return {};
  InputKey description{0};
  if (with_shapes.load(std::memory_order_relaxed)) description.tensor(tensor);
  const c10::IntArrayRef sizes = StoredSizes::of(tensor);
  const c10::ScalarType dtype = dtype_of(tensor);
  return {
      description.key,         sizes.empty() ? 0 : sizes[0], static_cast<uint32_t>(sizes.size()),
      static_cast<int>(dtype), c10::isFloatingType(dtype),   true};
}

Description describe_tensor(const void* tensor_impl) {
  thread_local InputJson json;
  json = {};
  json.tensor(*static_cast<const c10::TensorImpl*>(tensor_impl));
  return {{}, InputJson::close(json.shapes), InputJson::close(json.dtypes), {}};
}

TorchEvent event_of(const RecordFunction& function, std::string_view name) {
  TorchEvent event{0, &function, kind_of(function), 0, 0, false};
  event.key = mix(static_cast<uint64_t>(event.kind), name);
  if (event.kind == LabelKind::kUser) {
    event.key = mix(event.key, range_argument(function));
  } else if (with_shapes.load(std::memory_order_relaxed)) {
    InputKey inputs{event.key};
    visit_inputs(function.inputs(), inputs);
    event.key = inputs.key;
    if (needs_settings(function, name)) [[unlikely]] {
      event.key = mix(event.key, settings_json(function.inputs()));
    }
  }
  if (function.seqNr() >= 0) {
    // Each thread numbers its own autograd nodes; the multiple keeps their series far apart.
    const uint64_t forward = function.forwardThreadId();
    event.link = function.seqNr() + (forward ? forward : function.threadId()) * 0x9e3779b1;
    event.flags = kHasLink;
  }
  return event;
}

// What an optimizer updates in place is a parameter, whether or not a module holds it.
void find_parameters(const RecordFunction& function) {
  if (function.inputs().empty()) return;
  const c10::IValue& first = function.inputs()[0];
  for (const c10::IValue& item : first.isList() ? first.toListRef() : c10::ArrayRef(first)) {
    if (!item.isTensor() || !item.toTensor().requires_grad() || c10::GradMode::is_enabled()) return;
    // A closure, as Lightning uses, runs the backward pass in the step too, on saved activations.
    if (!item.toTensor().is_leaf()) return;
    KnownStorages::instance().note_parameter(*host, *item.toTensor().unsafeGetTensorImpl(), 0);
  }
}

Context begin_range(const RecordFunction& function, TorchEvent event) {
  auto range = std::make_unique<Range>();
  event.asynchronous = function.isAsync();
  if (event.kind == LabelKind::kScript) event.flags |= kRunsScript;
  if (std::string_view(function.name()).starts_with("Optimizer.step#")) {
    event.flags |= kStepsOptimizer;
    range->optimizer_steps = &thread_state.optimizer_steps_open;
    ++*range->optimizer_steps;
  }
  range->collective.open(function, event);
  range->handle = host->begin_range(event);
  return range;
}

// One copy for both callers, or the timed one would always find its code out of the cache.
[[gnu::noinline]] Context begin(const RecordFunction& function, const ThreadState& thread) {
  const std::string_view name = function.name();
  const TorchEvent event = event_of(function, name);
  // Only what can end out of order or on another thread pays for a context on the heap.
  if (event.kind > LabelKind::kBackward || function.isAsync() || CollectiveScope::is_call(name))
      [[unlikely]] {
    return begin_range(function, event);
  }
  if (with_memory.load(std::memory_order_relaxed) && thread.optimizer_steps_open) [[unlikely]] {
    find_parameters(function);
  }
  host->begin_operator(event);
  return nullptr;
}

[[gnu::noinline]] Context begin_timed(const RecordFunction& function) {
  struct Call {
    const RecordFunction& function;
    Context context;
  } call{function, nullptr};
  const auto body = [](void* argument) {
    auto& call = *static_cast<Call*>(argument);
    rehearse_callback(call.function);
    call.context = begin(call.function, thread_state);
  };
  // Torch's own code runs at every operator. The rehearsal's runs too seldom to stay in the caches,
  // so that its first run takes several times as long.
  rehearse_callback(function);
  thread_state.calls_until_timed = host->time(RecorderTask::kBeginOperator, body, &call);
  return std::move(call.context);
}

Context on_begin(const RecordFunction& function) {
  ThreadState& thread = thread_state;
  if (--thread.calls_until_timed < 0) [[unlikely]] {
    return begin_timed(function);
  }
  return begin(function, thread);
}

void on_end(const RecordFunction& function, at::ObserverContext* context) {
  if (!context) [[likely]] {
    return host->end_operator(&function);
  }
  const auto& range = *static_cast<Range*>(context);
  if (range.optimizer_steps == &thread_state.optimizer_steps_open) --*range.optimizer_steps;
  if (function.scope() == RecordScope::TORCHSCRIPT_FUNCTION)
    ScriptCalls::instance().close(function);
  host->end_range(range.handle);
}

void see_operators(bool is_wanted) {
  if (is_wanted == (callback != at::INVALID_CALLBACK_HANDLE)) return;
  if (with_memory) WatchingAllocator::instance().see_allocations(is_wanted);
  if (!is_wanted) return at::removeCallback(std::exchange(callback, at::INVALID_CALLBACK_HANDLE));
  callback = at::addGlobalCallback(
      at::RecordFunctionCallback(on_begin, on_end)
          .needsInputs(with_shapes)
          .scopes({RecordScope::FUNCTION, RecordScope::BACKWARD_FUNCTION,
                   RecordScope::TORCHSCRIPT_FUNCTION, RecordScope::USER_SCOPE}));
}

void detach() {
  if (!std::exchange(is_attached, false)) return;
  see_operators(false);
  ScriptCalls::instance().forget();
  if (!with_memory) return;
  WatchingAllocator::instance().stop();
  KnownStorages::instance().poll(*host);
  KnownStorages::instance().forget();
}

void attach(const Host* new_host, bool shapes, bool memory) {
  detach();
  host = new_host;
  thread_state.calls_until_timed = 0;
  with_shapes = shapes;
  with_memory = memory;
  if (memory) WatchingAllocator::instance().start(host);
  is_attached = true;
}

void adopt(const void* tensor_impl, Role role) {
  const auto& tensor = *static_cast<const c10::TensorImpl*>(tensor_impl);
  KnownStorages::instance().adopt(*host, tensor, role);
  if (!tensor.autograd_meta()) return;
  // A gradient that Python never looked at has no Python object to be found by.
  const at::Tensor& gradient = tensor.autograd_meta()->grad();
  if (gradient.defined()) {
    KnownStorages::instance().adopt(*host, *gradient.unsafeGetTensorImpl(), Role::kGradient);
  }
}

void note_parameter(const void* tensor_impl, Id module) {
  const auto& tensor = *static_cast<const c10::TensorImpl*>(tensor_impl);
  KnownStorages::instance().note_parameter(*host, tensor, module);
}

void note_script_caller(const void* token, Id stack, Id module) {
  ScriptCalls::instance().open(*static_cast<const RecordFunction*>(token), stack, module);
}

ScriptCaller script_caller(const void* token) {
  return ScriptCalls::instance().caller_of(*static_cast<const RecordFunction*>(token));
}

void poll() { KnownStorages::instance().poll(*host); }

void without_overrides(void (*function)(void*), void* argument) {
  using Overrides = at::impl::PythonTorchFunctionTLS;
  const auto previous = Overrides::get_disabled_state();
  Overrides::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  function(argument);
  Overrides::set_disabled_state(previous);
}

}  // namespace

extern "C" __attribute__((visibility("default")))
const Shim tapeline_shim = {attach,
                            see_operators,
                            detach,
                            describe,
                            outline_tensor,
                            describe_tensor,
                            script_position,
                            at::in_parallel_region,
                            note_script_caller,
                            script_caller,
                            adopt,
                            note_parameter,
                            poll,
                            without_overrides,
                            time_operators,
                            send_to_nvtx,
                            &kTorchDevices};

}  // namespace tapeline
