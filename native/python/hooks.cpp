#include "python/hooks.h"

#include "python/objects.h"

namespace tapeline {
namespace {

Py_tracefunc function_on(const PyThreadState* thread, HookKind kind) {
  return kind == HookKind::kProfile ? thread->c_profilefunc : thread->c_tracefunc;
}

void set_everywhere(HookKind kind, Py_tracefunc function, PyObject* object) {
#if PY_VERSION_HEX >= 0x030c0000
  (kind == HookKind::kProfile ? PyEval_SetProfileAllThreads : PyEval_SetTraceAllThreads)(function,
                                                                                         object);
#else
  const auto set = kind == HookKind::kProfile ? _PyEval_SetProfile : _PyEval_SetTrace;
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread; thread = PyThreadState_Next(thread)) {
    if (set(thread, function, object) < 0) PyErr_Clear();
  }
#endif
}

// Called as a Python hook would be, with (frame, event, argument).
PyObject* install_here(PyObject* address, PyObject* args) {
  const auto& hook = *static_cast<Hook*>(PyLong_AsVoidPtr(address));
  PyObject *frame, *event, *argument;
  if (!PyArg_ParseTuple(args, "O!UO", &PyFrame_Type, &frame, &event, &argument)) return nullptr;
  (hook.kind == HookKind::kProfile ? PyEval_SetProfile : PyEval_SetTrace)(hook.function,
                                                                          hook.installer);
  if (PyUnicode_CompareWithASCIIString(event, "call") == 0) {
    hook.function(hook.installer, reinterpret_cast<PyFrameObject*>(frame), PyTrace_CALL, argument);
  }
  Py_RETURN_NONE;
}

}  // namespace

PyObject* Hook::install() {
  static PyMethodDef definition{"tapeline_hook", install_here, METH_VARARGS, nullptr};
  const Py_tracefunc present = function_on(PyThreadState_Get(), kind);
  if (present && present != function) Py_RETURN_NONE;
  if (!installer) {
    const Owned address(PyLong_FromVoidPtr(this));
    installer = address ? PyCFunction_New(&definition, address.get()) : nullptr;
    if (!installer) return nullptr;
  }
  set_everywhere(kind, function, installer);
  return Py_NewRef(installer);
}

bool Hook::remove() const {
  const Py_tracefunc present = function_on(PyThreadState_Get(), kind);
  // If the program has put its own hook here, leave that. Ours does nothing on the other threads.
  if (!present || present == function) set_everywhere(kind, nullptr, nullptr);
  return present == function;
}

}  // namespace tapeline
