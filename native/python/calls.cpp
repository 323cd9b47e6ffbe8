#include "python/calls.h"

#include "core/recorder.h"
#include "core/stopwatch.h"
#include "python/annotations.h"
#include "python/codes.h"
#include "python/hooks.h"
#include "python/lifetimes.h"
#include "python/objects.h"
#include "python/stacks.h"

namespace tapeline {
namespace {

constexpr Id kHidden = ~Id{0};
PyObject* own_module = nullptr;  // null while calls are not traced

// A call's stack is one frame, at its function's first line. Whole stacks would double in number
// with each level of a recursion, and the nesting of the spans says the same.
Id frame_of(Lane& lane, const PyCodeObject* code, uint64_t code_identity) {
  const uint64_t key = key_of(Key::kCallStack, code_identity);
  if (const Id id = lane.find(key)) [[likely]] {
    return id;
  }
  const auto defined = define_code(lane, code, false);
  const Id id = defined && defined->origin != CodeOrigin::kTapeline
                    ? define_frame(lane, 0, defined->id, code->co_firstlineno, 0)
                    : kHidden;
  if (id) lane.remember(key, id);
  return id;
}

void begin_call(Lane& lane, Id label, Id stack, const void* token) {
  if (!lane.thread_is_named) [[unlikely]] {
    note_python_thread_name(lane);
  }
  Placement placement{.stack = stack};
  if (lane.has_owners()) [[unlikely]] {
    placement.resumed = resumed_span(lane, cpython::current_frame());
  }
  lane.begin(label, placement, token);
}

void begin_python_call(Lane& lane, PyFrameObject* frame) {
  const PyCodeObject* code = cpython::code_of(frame);
  const uint64_t code_identity = identity(code);
  const Id stack = frame_of(lane, code, code_identity);
  if (stack == kHidden) return;
  const uint64_t key = key_of(Key::kCallLabel, code_identity);
  Id label = lane.find(key);
  if (!label) label = lane.define_label(key, LabelKind::kPython, utf8(code->co_qualname));
  begin_call(lane, label, stack, frame);
}

// A frame runs one C call at a time.
const void* c_call_token(PyFrameObject* frame) { return reinterpret_cast<char*>(frame) + 1; }

void begin_c_call(Lane& lane, PyFrameObject* frame, PyObject* callable) {
  if (!PyCFunction_Check(callable)) return;
  const auto& function = *reinterpret_cast<PyCFunctionObject*>(callable);
  PyObject* self = function.m_self;
  if (self && (self == own_module || is_span(self))) return;
  const PyCodeObject* caller = cpython::code_of(frame);
  if (frame_of(lane, caller, identity(caller)) == kHidden) return;

  std::string_view owner;
  if (self && !PyModule_Check(self)) {
    owner = (PyType_Check(self) ? reinterpret_cast<PyTypeObject*>(self) : Py_TYPE(self))->tp_name;
  } else if (function.m_module && PyUnicode_CheckExact(function.m_module) &&
             PyUnicode_IS_COMPACT_ASCII(function.m_module)) {
    owner = static_cast<char*>(PyUnicode_DATA(function.m_module));
  }
  const std::string_view name = function.m_ml->ml_name;
  const uint64_t key = key_of(Key::kCallLabel, owner, name);
  Id label = lane.find(key);
  if (!label) {
    const std::string prefix = owner.empty() || owner == "builtins" ? "" : std::string(owner) + '.';
    label = lane.define_label(key, LabelKind::kPython, prefix + std::string(name));
  }
  begin_call(lane, label, 0, c_call_token(frame));
}

int on_profile_event(PyObject*, PyFrameObject* frame, int what, PyObject* argument) {
  const bool begins = what == PyTrace_CALL || what == PyTrace_C_CALL;
  const Stopwatch watch(begins ? RecorderTask::kBeginCall : RecorderTask::kEndCall);
  Lane* lane = own_module ? current_lane() : nullptr;
  if (!lane) return 0;
  contained(*lane, [&] {
    if (what == PyTrace_CALL) return begin_python_call(*lane, frame);
    if (what == PyTrace_C_CALL) return begin_c_call(*lane, frame, argument);
    lane->end_matching(what == PyTrace_RETURN ? frame : c_call_token(frame), now());
  });
  return 0;
}

Hook hook{HookKind::kProfile, on_profile_event};

PyObject* trace_calls(PyObject* module, PyObject*) {
  own_module = module;
  return hook.install();
}

PyObject* untrace_calls(PyObject*, PyObject*) {
  own_module = nullptr;
  return PyBool_FromLong(hook.remove());
}

// An entry of gc.callbacks.
PyObject* on_collection(PyObject*, PyObject* args) {
  static const char token = 0;
  PyObject *phase, *info;
  if (!PyArg_ParseTuple(args, "UO!", &phase, &PyDict_Type, &info)) return nullptr;
  Lane* lane = current_lane();
  if (!lane) Py_RETURN_NONE;
  contained(*lane, [&] {
    if (PyUnicode_CompareWithASCIIString(phase, "start") != 0) {
      return lane->end_matching(&token, now());
    }
    if (!is_in_full()) return;
    PyObject* generation = PyDict_GetItemString(info, "generation");
    const std::string name =
        "gc generation " + std::to_string(generation ? PyLong_AsLong(generation) : 0);
    const uint64_t key = key_of(Key::kCallLabel, std::string_view(name));
    Id label = lane->find(key);
    if (!label) label = lane->define_label(key, LabelKind::kGarbageCollection, name);
    // Like an allocation, a collection can interrupt code that is changing a module.
    lane->begin(label, place(*lane, cpython::current_frame(), Event::kAllocation), &token);
  });
  Py_RETURN_NONE;
}

}  // namespace

PyMethodDef call_functions[] = {{"trace_calls", trace_calls, METH_NOARGS, nullptr},
                                {"untrace_calls", untrace_calls, METH_NOARGS, nullptr},
                                {"on_collection", on_collection, METH_VARARGS, nullptr},
                                {}};

}  // namespace tapeline
