// A torch callback that does nothing, and Python hooks that do nothing: what any profiler pays.
#include <ATen/record_function.h>
#include <Python.h>

namespace {
at::CallbackHandle handle;
int nothing(PyObject*, PyFrameObject*, int, PyObject*) { return 0; }
}  // namespace

extern "C" {

void add_empty_callback(int with_inputs) {
  handle = at::addGlobalCallback(
      at::RecordFunctionCallback(
          [](const at::RecordFunction&) { return std::unique_ptr<at::ObserverContext>(); },
          [](const at::RecordFunction&, at::ObserverContext*) {})
          .needsInputs(with_inputs));
}

void remove_empty_callback() { at::removeCallback(handle); }

void set_empty_profile_hook(int on) { PyEval_SetProfile(on ? nothing : nullptr, nullptr); }

void set_empty_trace_hook(int on) { PyEval_SetTrace(on ? nothing : nullptr, nullptr); }
}
