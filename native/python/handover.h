// Torch's own threads run no Python. Their work takes the stack of the thread that handed it over.
//
// A thread of the intra-op pool cannot ask whom it works for. So every other thread posts its stack
// while it is in an operator, and the pool takes that stack if there is just one.
#pragma once

#include "core/lane.h"
#include "torch/host.h"

namespace tapeline {

void post_stack(const Lane& lane, Id stack);
void withdraw_stack(const Lane& lane);

// As each operator begins, and as it ends. A nested one writes nothing that the pool is reading.
inline void lend_stack(Lane& lane, const void* token, Id stack) {
  Lane::Handover& state = lane.handover;
  if (state.outermost_operator ? state.lent_stack == stack : state.is_in_pool) return;
  if (!state.outermost_operator) state.outermost_operator = token;
  post_stack(lane, state.lent_stack = stack);
}

inline void end_loan(Lane& lane, const void* token) {
  if (lane.handover.outermost_operator != token) return;
  lane.handover.outermost_operator = nullptr;
  withdraw_stack(lane);
}

// Both are 0 where it is not known whose work it is.
Id stack_lent_to_pool(const Lane& lane);
Id borrow_stack(Lane& lane, const Shim& shim, const TorchEvent& event);

}  // namespace tapeline
