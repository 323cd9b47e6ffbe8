#include "python/forks.h"

#include "python/objects.h"

namespace tapeline {
namespace {

// Only Python's threads are sure to stay: OpenBLAS, for one, ends its own within the fork.
bool may_fork_without_warning() {
  PyThreadState* first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  return kForkWarnsOfThreads && !PyThreadState_Next(first);
}

PyObject* hold_keeper(PyObject*, PyObject* held) {
  const auto tape = current_tape();
  if (tape && held != Py_True) tape->start_keeper();
  if (tape && held == Py_True && may_fork_without_warning()) tape->stop_keeper();
  Py_RETURN_NONE;
}

PyFrameObject* as_frame(const Owned& frame) {
  return reinterpret_cast<PyFrameObject*>(frame.get());
}

Owned caller_of(PyFrameObject* frame) {
  return Owned(frame ? reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)) : nullptr);
}

struct AfterFork {
  Owned function;
  Owned forker;  // the frame that called fork
  int instruction;

  // Hooks that come after ours run Python code too, and with it the pending calls.
  bool is_within_fork() const {
    if (PyFrame_GetLasti(as_frame(forker)) != instruction) return false;
    Owned frame = caller_of(PyEval_GetFrame());
    while (frame && frame != forker) frame = caller_of(as_frame(frame));
    return frame != nullptr;
  }
};

int call_if_fork_has_returned(void* argument) {
  auto* waiting = static_cast<AfterFork*>(argument);
  if (waiting->is_within_fork() && Py_AddPendingCall(call_if_fork_has_returned, waiting) == 0) {
    return 0;
  }
  const std::unique_ptr<AfterFork> due(waiting);
  return Owned(PyObject_CallNoArgs(due->function.get())) ? 0 : -1;
}

// Python makes a pending call as soon as fork returns, before the program can block. It does that
// only on the main thread, but beside another one the warning is the program's own.
PyObject* call_after_fork(PyObject*, PyObject* function) {
  const bool is_alone = kForkWarnsOfThreads && os::thread_count() == 1;
  if (Owned forker = is_alone ? caller_of(PyEval_GetFrame()) : nullptr) {
    const int instruction = PyFrame_GetLasti(as_frame(forker));
    auto* waiting = new AfterFork{Owned(Py_NewRef(function)), std::move(forker), instruction};
    if (Py_AddPendingCall(call_if_fork_has_returned, waiting) == 0) Py_RETURN_NONE;
    delete waiting;
  }
  return PyObject_CallNoArgs(function);
}

}  // namespace

PyMethodDef fork_functions[] = {{"hold_keeper", hold_keeper, METH_O, nullptr},
                                {"call_after_fork", call_after_fork, METH_O, nullptr},
                                {}};

}  // namespace tapeline
