#include "python/reasons.h"

#include "kernel/waits.h"
#include "python/objects.h"

namespace tapeline {
namespace {

bool has_left(const FramePosition& position) {
  cpython::Frame frame;
  return !os::read_memory(&frame, position.frame, sizeof frame) ||
         cpython::instruction_of(frame) != position.instruction;
}

}  // namespace

Reasons::Reasons() {
  PyObject* const all = PySys_GetObject("stdlib_module_names");
  const Owned names(all && PyFrozenSet_CheckExact(all) ? PySequence_List(all) : nullptr);
  for (Py_ssize_t at = 0; names && at < PyList_GET_SIZE(names.get()); ++at) {
    const std::string name = utf8(PyList_GET_ITEM(names.get(), at));
    standard_modules_.insert(name.substr(name.starts_with('_')));
  }
  if (!names) PyErr_Clear();
}

Cause Reasons::of_running(const Sighting& sighting) {
  const Callee callee = callee_in(sighting);
  if (callee.owner == Callee::kUnknown) return {};
  if (callee.owner == Callee::kLibrary) return {SampleReason::kLibrary, callee.library};
  if (callee.owner == Callee::kAutograd) return {SampleReason::kAutograd, callee.library};

  // The standard library counts as Python, but for work so long that it lets go of the GIL.
  if (!callee.is_builtin_call() || !gil_ || gil_->is_held_by(sighting.thread)) {
    return {SampleReason::kPython};
  }
  // The GIL was looked at after the stack, and a short call has returned by then.
  if (has_left(sighting.innermost)) return {};
  const std::string module = callee.standard_module();
  // The name is read from an object that may have died, so it could be any text of the program's.
  if (!standard_modules_.contains(module)) return {};
  // These let go of it only to wait, so the thread is on its way into a wait or out of one.
  const bool only_waits =
      module == "time" || module == "thread" || module == "select" || module == "queue";
  return only_waits ? Cause{} : Cause{SampleReason::kLibrary, module};
}

Cause Reasons::of_waiting(const Sighting& sighting, kernel::ThreadFiles& files,
                          const std::optional<kernel::SystemCall>& call) {
  if (!shows_system_calls_) shows_system_calls_ = kernel::shows_system_calls();
  // The kernel was asked after the stack was read, and both must be of the same wait.
  if (!call || !*shows_system_calls_ || has_left(sighting.innermost)) return {};
  if (const void* futex = kernel::futex_of(*call)) {
    if (!gil_) return {};
    if (gil_->contains(futex)) return {SampleReason::kGil};
  }
  const SampleReason reason = kernel::reason_of_wait(files, *call);
  const Callee callee = callee_in(sighting);
  // With a device, the engine has a thread of its own, and its caller waits for that.
  const bool awaits_engine = callee.owner == Callee::kAutograd && reason == SampleReason::kLock;
  return {awaits_engine ? SampleReason::kAutograd : reason, callee.library};
}

Callee Reasons::callee_in(const Sighting& sighting) {
  const FramePosition& position = sighting.innermost;
  const auto operands = operands_at(sighting.lane, position.code, position.instruction);
  if (!operands) return {};
  Callees::Objects objects{};
  for (uint32_t index = 0; index < operands->count; ++index) {
    const auto* address = cpython::address_of_local(position.frame, operands->first + index);
    cpython::Local local;
    if (!sighting.snapshot.read(local, address)) return {};
    objects[index] = cpython::object_in(local);
  }
  return callees_.of(*operands, objects);
}

}  // namespace tapeline
