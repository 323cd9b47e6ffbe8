// Where the calling thread is: its Python stack, its module, and the span that encloses it.
#pragma once

#include "core/lane.h"
#include "python/cpython.h"
#include "python/modules.h"
#include "torch/host.h"

namespace tapeline {

inline constexpr size_t kDeepestStack = 2048;

struct StackSettings {
  std::atomic<bool> enabled{false};
  // Known once torch is imported. The code is that of Module.__call__(self, *args, **kwargs).
  std::atomic<const PyCodeObject*> module_call{nullptr};
  PyTypeObject* module_type = nullptr;
  OnModuleFound on_module_found = nullptr;
};
inline StackSettings stack_settings;

enum class Event {
  kOperator,
  kRange,       // can stay open while its generator or coroutine is suspended
  kPoint,       // a mark, a call or a collection
  kAllocation,  // may not take the GIL: the allocator's callers hold locks
};

// The stack is 0 when stacks are off. `frame` is the calling thread's innermost.
Placement place(Lane& lane, const cpython::Frame* frame, Event event);

// Whether Python is just where it was when `span` began, as inside a nested operator.
inline bool python_is_still_at(const OpenSpan* span, const cpython::Frame* frame) {
  return span && frame && span->frame == frame &&
         span->instruction == cpython::instruction_of(*frame);
}

OpenSpan* resumed_span(const Lane& lane, const cpython::Frame* frame);
const void* owner_of_range(const cpython::Frame* frame);

// Within the range that torch opens around an optimizer's step: a number for that optimizer.
uint32_t stepping_optimizer(const cpython::Frame* frame);

// The innermost module of `stack`, which is the calling thread's Python stack.
Id module_of_stack(Lane& lane, Id stack);

// Adds the TorchScript interpreter's frames to a stack. `module` is where its module path starts.
Id extend_stack(Lane& lane, Id stack, Id module, const ScriptPosition& position);

}  // namespace tapeline
