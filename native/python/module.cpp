// The `tapeline._native` extension. `src/tapeline/_native.pyi` describes its functions.
#include "core/recorder.h"
#include "kernel/core_use.h"
#include "kernel/waits.h"
#include "python/annotations.h"
#include "python/calls.h"
#include "python/coasting.h"
#include "python/codes.h"
#include "python/devices.h"
#include "python/forks.h"
#include "python/heap.h"
#include "python/lines.h"
#include "python/modules.h"
#include "python/objects.h"
#include "python/sampler.h"
#include "python/sources.h"
#include "python/stacks.h"
#include "python/thread_names.h"
#include "python/torch_host.h"
#include "python/watcher.h"

namespace tapeline {
namespace {

PyObject* start(PyObject*, PyObject* args) {
  const char *path, *ledger, *leader;
  unsigned long long limit_bytes;
  int stacks, limit, is_remote, is_paused;
  if (!PyArg_ParseTuple(args, "yyypiKpp", &path, &ledger, &leader, &stacks, &limit, &limit_bytes,
                        &is_remote, &is_paused)) {
    return nullptr;
  }
  watch_code_deaths();
  stack_settings.enabled = stacks && cpython::kKnowsFrames;
  if (const int error = start_recording({path, ledger, leader, static_cast<Limit>(limit),
                                         limit_bytes, is_remote != 0, is_paused != 0})) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
  }
  forget_modules();
  Py_RETURN_NONE;
}

PyObject* stop(PyObject*, PyObject* at_exit) {
  stop_sampler();
  const int error = stop_recording(at_exit == Py_True ? FileState::kExited : FileState::kStopped);
  BorrowedGil::wait_for_borrowers();
  forget_modules();
  return PyLong_FromLong(error);
}

PyObject* flush(PyObject*, PyObject*) {
  int error = 0;
  if (const auto tape = current_tape()) {
    PyThreadState* thread = PyEval_SaveThread();
    error = tape->flush();
    PyEval_RestoreThread(thread);
  }
  return PyLong_FromLong(error);
}

PyObject* expect_exit(PyObject*, PyObject* is_expected) {
  if (const auto tape = current_tape()) tape->expect_exit(is_expected == Py_True);
  Py_RETURN_NONE;
}

PyObject* reserve_room(PyObject*, PyObject* count) {
  const uint64_t bytes = PyLong_AsUnsignedLongLong(count);
  if (PyErr_Occurred()) return nullptr;
  const auto tape = current_tape();
  PyThreadState* thread = PyEval_SaveThread();
  const bool has_room = tape && tape->reserve_beside(bytes);
  PyEval_RestoreThread(thread);
  return PyBool_FromLong(has_room);
}

PyObject* is_local(PyObject*, PyObject* path) {
  const char* text = PyBytes_AsString(path);
  return text ? PyBool_FromLong(os::is_local(text)) : nullptr;
}

PyObject* is_first_interpreter(PyObject*, PyObject*) {
  return PyBool_FromLong(in_first_interpreter());
}

PyObject* pause(PyObject*, PyObject*) {
  stop_sampler();
  pause_recording();
  BorrowedGil::wait_for_borrowers();
  forget_modules();
  Py_RETURN_NONE;
}

PyObject* resume(PyObject*, PyObject*) { return PyBool_FromLong(resume_recording()); }

PyObject* record_in_full(PyObject*, PyObject* in_full) {
  if (set_in_full(in_full == Py_True)) {
    // In this order: the callback that times operators refers to the spans of the one before it.
    follow_detail_in_torch();
    follow_detail_on_devices();
  } else if (!is_in_full()) {
    collect_device_work();
  }
  Py_RETURN_NONE;
}

PyObject* end_optimizer_step(PyObject*, PyObject*) {
  Lane* lane = current_lane();
  OpenSpan* span = lane ? lane->top() : nullptr;
  while (span && !(span->flags & kStepsOptimizer)) span = span->below;
  if (span) lane->end(span, now());
  Py_RETURN_NONE;
}

PyObject* note(PyObject*, PyObject* args) {
  int kind;
  long long number;
  PyObject *first, *second;
  if (!PyArg_ParseTuple(args, "iLUU", &kind, &number, &first, &second)) return nullptr;
  const std::string texts[] = {utf8(first), utf8(second)};
  const auto note_kind = static_cast<NoteKind>(kind);
  if (note_kind == NoteKind::kThreadName) {
    if (Lane* lane = current_lane()) lane->note(note_kind, {number}, {texts[0]});
  } else if (const auto tape = current_tape()) {
    if (note_kind == NoteKind::kProcess) tape->note(note_kind, {}, {texts[0]});
    if (note_kind == NoteKind::kSource) tape->note(note_kind, {}, {texts[0], texts[1]});
    if (note_kind == NoteKind::kHealth) tape->note(note_kind, {number}, {texts[0], texts[1]});
  }
  Py_RETURN_NONE;
}

PyObject* set_code_origins(PyObject*, PyObject* args) {
  PyObject *prefixes, *prefix, *origin;
  int store_source;
  if (!PyArg_ParseTuple(args, "O!p", &PyDict_Type, &prefixes, &store_source)) return nullptr;
  CodeSettings settings{{}, store_source != 0};
  for (Py_ssize_t at = 0; PyDict_Next(prefixes, &at, &prefix, &origin);) {
    settings.prefixes.emplace_back(utf8(prefix), static_cast<CodeOrigin>(PyLong_AsLong(origin)));
  }
  configure_codes(std::move(settings));
  Py_RETURN_NONE;
}

PyObject* start_sampling(PyObject*, PyObject* args) {
  int stacks, resident_size, is_left_on;
  if (!PyArg_ParseTuple(args, "ppp", &stacks, &resident_size, &is_left_on)) return nullptr;
  start_sampler(stacks, resident_size, is_left_on);
  Py_RETURN_NONE;
}

PyObject* stop_sampling(PyObject*, PyObject*) {
  stop_sampler();
  Py_RETURN_NONE;
}

PyObject* can_sample(PyObject*, PyObject*) { return PyBool_FromLong(can_sample_stacks()); }

PyObject* name_sampled_thread(PyObject*, PyObject* args) {
  unsigned tid;
  PyObject* name;
  if (!PyArg_ParseTuple(args, "IU", &tid, &name)) return nullptr;
  set_thread_name(tid, utf8(name));
  Py_RETURN_NONE;
}

PyObject* limits(PyObject*, PyObject*) {
  return Py_BuildValue("IK", kernel::CoreUse::quota_millicores(),
                       static_cast<unsigned long long>(os::most_memory_bytes()));
}

PyObject* wait_of_thread(PyObject*, PyObject* args) {
  unsigned pid, tid;
  if (!PyArg_ParseTuple(args, "II", &pid, &tid)) return nullptr;
  kernel::ThreadFiles files(tid, pid);
  const auto call = kernel::shows_system_calls() ? files.state().blocked_in : std::nullopt;
  const SampleReason reason = call ? kernel::reason_of_wait(files, *call) : SampleReason::kUnknown;
  const auto futex = reinterpret_cast<uintptr_t>(call ? kernel::futex_of(*call) : nullptr);
  return Py_BuildValue("iK", static_cast<int>(reason), static_cast<unsigned long long>(futex));
}

PyMethodDef functions[] = {{"start", start, METH_VARARGS, nullptr},
                           {"stop", stop, METH_O, nullptr},
                           {"flush", flush, METH_NOARGS, nullptr},
                           {"expect_exit", expect_exit, METH_O, nullptr},
                           {"reserve_room", reserve_room, METH_O, nullptr},
                           {"is_local", is_local, METH_O, nullptr},
                           {"is_first_interpreter", is_first_interpreter, METH_NOARGS, nullptr},
                           {"pause", pause, METH_NOARGS, nullptr},
                           {"resume", resume, METH_NOARGS, nullptr},
                           {"record_in_full", record_in_full, METH_O, nullptr},
                           {"end_optimizer_step", end_optimizer_step, METH_NOARGS, nullptr},
                           {"note", note, METH_VARARGS, nullptr},
                           {"set_code_origins", set_code_origins, METH_VARARGS, nullptr},
                           {"start_sampling", start_sampling, METH_VARARGS, nullptr},
                           {"stop_sampling", stop_sampling, METH_NOARGS, nullptr},
                           {"can_sample", can_sample, METH_NOARGS, nullptr},
                           {"name_sampled_thread", name_sampled_thread, METH_VARARGS, nullptr},
                           {"limits", limits, METH_NOARGS, nullptr},
                           {"wait_of_thread", wait_of_thread, METH_VARARGS, nullptr},
                           {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tapeline._native", nullptr, -1, functions};

}  // namespace
}  // namespace tapeline

PyMODINIT_FUNC PyInit__native() {
  using namespace tapeline;
  Owned module(PyModule_Create(&definition));
  if (!module || !add_annotations(module.get())) return nullptr;
  for (PyMethodDef* group :
       {torch_host_functions, call_functions, line_functions, source_functions, watcher_functions,
        fork_functions, heap_functions, coasting_functions}) {
    if (PyModule_AddFunctions(module.get(), group) < 0) return nullptr;
  }
  if (PyModule_AddIntConstant(module.get(), "IS_NATIVE", 1) < 0 ||
      PyModule_AddIntConstant(module.get(), "KNOWS_FRAMES", cpython::kKnowsFrames) < 0 ||
      PyModule_AddIntConstant(module.get(), "USES_CPU_COUNTER", clock_is_cpu_counter()) < 0) {
    return nullptr;
  }
  os::at_fork(nullptr, nullptr, BorrowedGil::forget_borrowers);
  return module.release();
}
