#include "python/coasting.h"

#include <utility>

#include "python/annotations.h"
#include "python/devices.h"
#include "python/objects.h"

namespace tapeline {
namespace {

// Changed and read with the GIL.
struct Coast {
  const PyObject* stepper = nullptr;  // only compared. None stands for `tapeline.step()`
  const PyThreadState* thread = nullptr;
  PyObject *count_name = nullptr, *detail_name = nullptr;
  long long finished = 0, until = 0, counted = 0;
} coast;

// Python decides about an optimizer's step that may be within another's.
bool may_be_nested() {
  int steps = 0;
  for (const cpython::Frame* frame = cpython::current_frame(); frame; frame = frame->previous) {
    if (cpython::is_placeholder(*frame)) continue;
    steps += ascii_of(cpython::code_of(*frame)->co_qualname) ==
             "Optimizer.profile_hook_step.<locals>.wrapper";
  }
  return steps != 1;
}

PyObject* begin_coasting(PyObject*, PyObject* args) {
  PyObject *stepper, *count_name, *detail_name;
  long long finished, until;
  if (!PyArg_ParseTuple(args, "OUULL", &stepper, &count_name, &detail_name, &finished, &until)) {
    return nullptr;
  }
  Py_XSETREF(coast.count_name, Py_NewRef(count_name));
  Py_XSETREF(coast.detail_name, Py_NewRef(detail_name));
  coast.stepper = stepper;
  coast.thread = PyThreadState_Get();
  coast.finished = finished;
  coast.until = until;
  Py_RETURN_NONE;
}

PyObject* coast_on(PyObject*, PyObject* stepper) {
  if (coast.stepper == Py_None && stepper != Py_None) Py_RETURN_TRUE;  // a lesser sign
  if (stepper != coast.stepper || coast.finished + 1 >= coast.until ||
      coast.thread != PyThreadState_Get() || (stepper != Py_None && may_be_nested())) {
    Py_RETURN_FALSE;
  }
  ++coast.counted;
  add_count(coast.count_name, ++coast.finished);
  add_count(coast.detail_name, 1);
  collect_device_work();
  Py_RETURN_TRUE;
}

PyObject* end_coasting(PyObject*, PyObject*) {
  coast.stepper = nullptr;
  return PyLong_FromLongLong(std::exchange(coast.counted, 0));
}

}  // namespace

PyMethodDef coasting_functions[] = {{"begin_coasting", begin_coasting, METH_VARARGS, nullptr},
                                    {"coast_on", coast_on, METH_O, nullptr},
                                    {"end_coasting", end_coasting, METH_NOARGS, nullptr},
                                    {}};

}  // namespace tapeline
