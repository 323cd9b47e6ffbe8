#include "python/stacks.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "python/batches.h"
#include "python/codes.h"
#include "python/lifetimes.h"
#include "python/objects.h"

namespace tapeline {
namespace {

using cpython::Frame;

constexpr int kSelf = 0, kArgs = 1, kKwargs = 2;  // locals of Module.__call__

const Frame* next_real(const Frame* frame) {
  while (frame && cpython::is_placeholder(*frame)) frame = frame->previous;
  return frame;
}

bool is_module_call(const Frame& frame) {
  return cpython::code_of(frame) == stack_settings.module_call.load(std::memory_order_relaxed);
}

// Without the GIL, good only as an address: another thread can rebind a cell.
PyObject* first_argument(const Frame& frame) {
  if (cpython::code_of(frame)->co_argcount == 0) return nullptr;
  PyObject* first = cpython::local_of(frame, kSelf);
  return first && PyCell_Check(first) ? PyCell_GET(first) : first;
}

// The module whose method the frame runs. `model.generate()` and `model.forward()` have no call
// frame for the model, and are known only by this. Needs the GIL.
PyObject* module_running(const Frame& frame) {
  PyObject* first = first_argument(frame);
  return first && PyType_IsSubtype(Py_TYPE(first), stack_settings.module_type) ? first : nullptr;
}

// The slow way to a stack's id: once for each new stack.
class StackDefinition {
 public:
  StackDefinition(Lane& lane, const Frame* innermost, bool may_take_gil)
      : lane_(lane), may_take_gil_(may_take_gil) {
    const Frame* frame = next_real(innermost);
    for (; frame && frames_.size() < kDeepestStack; frame = next_real(frame->previous)) {
      frames_.push_back(frame);
    }
    if (frame) lane.tape().count(Loss::kStackCut);
    std::reverse(frames_.begin(), frames_.end());
    for (size_t depth = 0; depth < frames_.size(); ++depth) add(depth);
  }

  Id stack = 0;
  ModuleName module;
  bool is_whole = true;
  // Of the methods that a shared layer was called from, where their module was not called itself.
  // Counted from the innermost frame, which is 1.
  std::set<Id> method_depths;

 private:
  void add(size_t depth) {
    const Frame& frame = *frames_[depth];
    if (is_module_call(frame)) enter_module(depth);
    const PyCodeObject* code = cpython::code_of(frame);
    const int line = line_of(lane_, code, cpython::instruction_of(frame)).value_or(0);
    const auto defined = line ? define_code(lane_, code, module.id != 0) : std::nullopt;
    if (defined && defined->origin != CodeOrigin::kTapeline) {
      stack = define_frame(lane_, stack, defined->id, line, module.id);
    }
  }

  void enter_module(size_t depth) {
    modules_key_ = extend_chain(modules_key_, cpython::local_of(*frames_[depth], kSelf));
    const uint64_t shared_key = key_of(Key::kSharedModule, modules_key_);
    const Id known = lane_.find(modules_key_);
    if (known) module = {known, known, lane_.find(shared_key) != 0};
    if (known && !module.is_shared) return;
    if (may_take_gil_ && !gil_) gil_.emplace();
    if (!gil_ || !*gil_) {
      is_whole = false;
      return;
    }
    // `Module.__call__` can be given anything.
    if (module_running(*frames_[depth])) name_module_at(depth);
    if (known || !module.id) return;
    lane_.remember(modules_key_, module.of_chain);
    if (module.is_shared) lane_.remember(shared_key, 1);
    publish_chain(modules_key_, module.of_chain);
  }

  void name_module_at(size_t depth) {
    std::vector<Holder> holders;
    std::vector<Id> depths;
    for (size_t outer = 0; outer <= depth; ++outer) {
      PyObject* holder = module_running(*frames_[outer]);
      if (!holder) continue;
      if (holders.empty() || holders.back().module != holder) {
        holders.push_back({holder, false});
        depths.push_back(frames_.size() - outer);
      }
      holders.back().is_called |= is_module_call(*frames_[outer]);
    }
    module = name_module(lane_, holders, module, stack_settings.on_module_found);
    for (size_t at = 0; module.is_shared && at < holders.size(); ++at) {
      if (!holders[at].is_called) method_depths.insert(depths[at]);
    }
  }

  Lane& lane_;
  const bool may_take_gil_;
  std::optional<BorrowedGil> gil_;
  std::vector<const Frame*> frames_;
  uint64_t modules_key_ = 0;
};

// A stack's key has only the modules that were called. That of `block.forward(x)` is the same for
// every block, and yet a layer that they share has another name in each. Such a stack is kept under
// a longer key, with the `self` of those methods. The lane has their depths, each after the last.
uint64_t key_with_methods(const Lane& lane, uint64_t key, const Frame* frame) {
  uint64_t longer = key;
  frame = next_real(frame);
  for (Id depth = 1, wanted = 0;
       (wanted = lane.find(key_of(Key::kMethodDepth, key, uint64_t{wanted})));) {
    for (; frame && depth < wanted; ++depth) frame = next_real(frame->previous);
    if (frame) longer = mix(longer, identity(first_argument(*frame)));
  }
  return longer;
}

[[gnu::noinline]] Id define_stack(Lane& lane, uint64_t key, const Frame* frame, bool may_take_gil) {
  if (const Id known = lane.find(key_with_methods(lane, key, frame))) return known;
  const StackDefinition definition(lane, frame, may_take_gil);
  if (!definition.stack || !definition.is_whole) return definition.stack;
  uint64_t previous = 0;
  for (const Id depth : definition.method_depths) {
    const uint64_t depth_key = key_of(Key::kMethodDepth, key, std::exchange(previous, depth));
    if (!lane.find(depth_key)) lane.remember(depth_key, depth);
  }
  // A cache that has just filled up has forgotten the depths.
  const uint64_t longer = key_with_methods(lane, key, frame);
  if (longer != key || !previous) lane.remember(longer, definition.stack);
  return definition.stack;
}

std::string_view function_of(const Frame* frame) {
  return ascii_of(frame ? cpython::code_of(*frame)->co_name : nullptr);
}

bool enters_context(const Frame* frame) {
  const std::string_view name = function_of(frame);
  return name == "__enter__" || name == "__aenter__" || name == "enter_async_context";
}

}  // namespace

Placement place(Lane& lane, const Frame* innermost, Event event) {
  Placement placement;
  if (!lane.thread_is_named && event != Event::kAllocation) [[unlikely]] {
    note_python_thread_name(lane);
  }
  if (lane.has_owners()) [[unlikely]] {
    placement.resumed = resumed_span(lane, innermost);
  }
  if (event == Event::kRange) {
    placement.owner = owner_of_range(innermost);
    if (placement.owner) placement.flags = kHasOwner;
  }
  if (!innermost || !stack_settings.enabled.load(std::memory_order_relaxed)) return placement;

  // An instruction's address lies within its code object, so it stands for function and line.
  uint64_t key = key_of(Key::kStack);
  const PyCodeObject* module_call = stack_settings.module_call.load(std::memory_order_relaxed);
  const Frame* outermost_call = nullptr;
  size_t depth = 0;
  for (const Frame* frame = innermost; frame && depth < kDeepestStack; frame = frame->previous) {
    if (cpython::is_placeholder(*frame)) continue;
    ++depth;
    const PyCodeObject* code = cpython::code_of(*frame);
    if (code == module_call) {
      outermost_call = frame;
      key = mix(key, identity(cpython::local_of(*frame, kSelf)));
    } else {
      key = mix(key, identity(cpython::instruction_of(*frame), code));
    }
  }
  placement.stack = lane.find_in_turn(key, InternCache::kStacks);
  if (!placement.stack && depth) [[unlikely]] {
    placement.stack = define_stack(lane, key, innermost, event != Event::kAllocation);
  }
  if (outermost_call && event == Event::kOperator) {
    PyObject* kwargs = cpython::local_of(*outermost_call, kKwargs);
    const uint64_t call = kwargs ? cpython::identity_of_new_dict(kwargs, lane.model_call) : 0;
    if (std::exchange(lane.model_call, call) != call) {
      placement.flags = kStartsModelCall;
      if (kwargs) {
        note_batch(lane, placement.stack, cpython::local_of(*outermost_call, kSelf),
                   cpython::local_of(*outermost_call, kArgs), kwargs);
      }
    }
  }
  return placement;
}

OpenSpan* resumed_span(const Lane& lane, const Frame* frame) {
  for (; frame; frame = frame->previous) {
    if (!cpython::is_resumable(*frame)) continue;
    if (OpenSpan* span = lane.top_of(frame)) return span;
  }
  return nullptr;
}

const void* owner_of_range(const Frame* frame) {
  for (; frame; frame = frame->previous) {
    // A generator that is a context manager opens the range on behalf of its `with` statement.
    if (cpython::is_resumable(*frame) && !enters_context(frame) &&
        !enters_context(next_real(frame->previous))) {
      return frame;
    }
  }
  return nullptr;
}

uint32_t stepping_optimizer(const Frame* frame) {
  // The range is opened by `wrapper(*args, **kwargs)`, and the optimizer is the first argument.
  for (frame = next_real(frame); frame; frame = next_real(frame->previous)) {
    if (function_of(frame) != "wrapper") continue;
    const bool has_args = cpython::code_of(*frame)->co_flags & CO_VARARGS;
    PyObject* args = has_args ? cpython::local_of(*frame, 0) : nullptr;
    if (!args || !PyTuple_CheckExact(args) || !PyTuple_GET_SIZE(args)) break;
    return reinterpret_cast<uintptr_t>(PyTuple_GET_ITEM(args, 0)) >> 4;
  }
  return 0;
}

Id module_of_stack(Lane& lane, Id stack) {
  const uint64_t key = key_of(Key::kModuleAddress, uint64_t{stack});
  Id known = lane.find(key);
  if (!known) {
    known = StackDefinition(lane, cpython::current_frame(), true).module.id + 1;
    lane.remember(key, known);
  }
  return known - 1;
}

Id extend_stack(Lane& lane, Id stack, Id module, const ScriptPosition& position) {
  module = name_submodule(lane, module, position.module_path);
  for (const ScriptFrame& frame : std::span(position.frames, position.count)) {
    const Code code = define_code(lane, frame.file, frame.function, 0, true);
    stack = define_frame(lane, stack, code.id, frame.line, module);
  }
  return stack;
}

}  // namespace tapeline
