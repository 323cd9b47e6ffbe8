// Operators as NVTX ranges, worded as torch's emit_nvtx words them, which Nsight's reports parse.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <string>

#include "torch/host.h"
#include "torch/inputs.h"

namespace tapeline {
namespace nvtx {

inline std::atomic<const DeviceHost*> host{nullptr};
inline std::atomic<bool> with_shapes{false};

struct Range : at::ObserverContext {
  uint64_t id;
};

inline std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& function) {
  std::string text = function.name();
  if (function.seqNr() >= 0) text += ", seq = " + std::to_string(function.seqNr());
  if (with_shapes && function.scope() != at::RecordScope::USER_SCOPE &&
      !function.inputs().empty()) {
    InputJson inputs;
    visit_inputs(function.inputs(), inputs);
    text += ", sizes = ";
    for (const char letter : InputJson::close(inputs.shapes)) {
      text += letter;
      if (letter == ',') text += ' ';
    }
  }
  auto range = std::make_unique<Range>();
  range->id = host.load()->begin_nvtx(text, !function.isAsync());
  return range;
}

inline void on_end(const at::RecordFunction&, at::ObserverContext* context) {
  if (context) host.load()->end_nvtx(static_cast<Range*>(context)->id);
}

}  // namespace nvtx

inline void send_to_nvtx(const DeviceHost* host, bool shapes) {
  using at::RecordScope;
  static at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  if (callback != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(callback, at::INVALID_CALLBACK_HANDLE));
  }
  if (!host) return;
  nvtx::host = host;
  nvtx::with_shapes = shapes;
  callback = at::addGlobalCallback(
      at::RecordFunctionCallback(nvtx::on_begin, nvtx::on_end)
          .needsInputs(shapes)
          .scopes({RecordScope::FUNCTION, RecordScope::BACKWARD_FUNCTION,
                   RecordScope::TORCHSCRIPT_FUNCTION, RecordScope::USER_SCOPE}));
}

}  // namespace tapeline
