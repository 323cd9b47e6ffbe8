// Does once more what torch has done to call back for an operator, so that it can be timed: that
// is about half of what recording costs. No other callback sees it.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>
#include <c10/util/StringUtil.h>

#include "torch/inputs.h"

namespace tapeline {

[[gnu::noinline]] inline void rehearse_callback(const at::RecordFunction& function) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(function.scope());
  if (!callbacks) return;
  callbacks->callbacks_ = {
      {[](const at::RecordFunction&) { return std::unique_ptr<at::ObserverContext>(); },
       [](const at::RecordFunction&, at::ObserverContext*) {}}};
  at::RecordFunction again(std::move(*callbacks));
  c10::SmallVector<c10::IValue, 16> boxed;
  for (const c10::IValue& input : function.inputs()) {
    // Boxing a list builds it anew.
    boxed.push_back(input.isList() ? c10::IValue(input.toList().copy()) : input);
  }
  // The engine formats a name for the range that it puts around each node.
  const bool is_node = function.scope() == at::RecordScope::BACKWARD_FUNCTION;
  again.before(is_node ? c10::str("autograd::engine::evaluate_function: ", function.name()) : "",
               Inputs(boxed.data(), boxed.size()));
}

}  // namespace tapeline
