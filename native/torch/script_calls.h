// The calls of TorchScript that Python is making. A forked function, and whatever follows a wait
// for one, runs on another thread, which finds its caller here.
#pragma once

#include <ATen/core/class_type.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <pthread.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "torch/host.h"

namespace tapeline {

class ScriptCalls {
 public:
  static ScriptCalls& instance() {
    static auto* const calls = new ScriptCalls;
    return *calls;
  }

  void open(const at::RecordFunction& function, Id stack, Id module) {
    if (torch::jit::currentModuleHierarchy().size() > 1) return;  // a script called it
    const std::lock_guard lock(mutex_);
    calls_.push_back({&function, function.threadId(), self_of(function), stack, module});
    count_ = calls_.size();
  }

  // On any thread.
  void close(const at::RecordFunction& function) {
    Module self;  // released after the lock: freeing a tensor can wait for the GIL
    const std::lock_guard lock(mutex_);
    const auto call = std::ranges::find(calls_, &function, &Call::function);
    if (call == calls_.end()) return;
    self = std::move(call->self);
    calls_.erase(call);
    count_ = calls_.size();
  }

  void forget() {
    std::vector<Call> calls;
    const std::lock_guard lock(mutex_);
    calls.swap(calls_);
    ++recording_;
    count_ = 0;
  }

  // Of an event that begins on a thread with no Python. None unless it is certain.
  ScriptCaller caller_of(const at::RecordFunction& function) {
    if (std::string_view(function.name()) == "<forked function>") begin_fork(self_of(function));
    if (const auto* fork = dynamic_cast<Fork*>(c10::ThreadLocalDebugInfo::get(fork_slot()))) {
      return fork->recording == recording_ ? fork->caller : ScriptCaller{};
    }
    if (!count_ || torch::jit::currentCallstack().empty()) return {};
    const std::lock_guard lock(mutex_);
    const Call* call = only_call([](const Call& call) { return call.may_have_forked; });
    return call ? ScriptCaller{call->stack, call->module, "", true} : ScriptCaller{};
  }

 private:
  using Module = c10::intrusive_ptr<c10::ivalue::Object>;

  struct Call {
    const at::RecordFunction* function;
    uint64_t thread;
    Module self;
    Id stack, module;
    bool may_have_forked = false;
  };

  // A forked function that waits goes on later, on any thread, and torch carries this along. It
  // also drops it as each task ends. There is no slot for outsiders, and only its tests use this.
  static c10::DebugInfoKind fork_slot() { return c10::DebugInfoKind::TEST_INFO_2; }
  struct Fork : c10::DebugInfoBase {
    ScriptCaller caller;
    std::string path;
    uint64_t recording;
  };

  void begin_fork(const Module& self) {
    const auto fork = std::make_shared<Fork>();
    c10::ThreadLocalDebugInfo::_push(fork_slot(), fork);
    const std::lock_guard lock(mutex_);
    fork->recording = recording_;
    const Call* call = only_call([&](Call& call) {
      std::string path;
      const bool fits = !self || (call.self && find_path(*call.self, *self, path));
      call.may_have_forked |= fits;
      return fits;
    });
    if (!call) return;
    if (self) find_path(*call->self, *self, fork->path);
    fork->caller = {call->stack, call->module, fork->path, bool(self)};
  }

  // One of the calls that fit, if those are all from the same place.
  template <class Fits>
  const Call* only_call(Fits fits) {
    const Call* found = nullptr;
    // Newest first: a call that waited ends a moment after its thread has gone on to the next.
    for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
      if ((found && found->thread == call->thread) || !fits(*call)) continue;
      if (found && found->stack != call->stack) return nullptr;
      found = &*call;
    }
    return found;
  }

  ScriptCalls() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  // Null for a plain function, and where inputs are not recorded.
  static Module self_of(const at::RecordFunction& function) {
    const auto inputs = function.inputs();
    return !inputs.empty() && inputs[0].isModule() ? inputs[0].toObject() : Module();
  }

  // In the form of `append_module_path`.
  static bool find_path(const c10::ivalue::Object& from, const c10::ivalue::Object& to,
                        std::string& path) {
    if (&from == &to) return true;
    const auto type = from.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      // By its type, since the call may be writing to any other slot.
      if (!type->getAttribute(slot)->is_module()) continue;
      const c10::ivalue::Object& child = from.getSlot(slot).toObjectRef();
      if (!find_path(child, to, path)) continue;
      path = type->getAttributeName(slot) + '(' + child.type()->name()->name() + ")." + path;
      return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::vector<Call> calls_;
  std::atomic<size_t> count_{0};
  std::atomic<uint64_t> recording_{0};
};

}  // namespace tapeline
