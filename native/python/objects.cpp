#include "python/objects.h"

#include <thread>

namespace tapeline {
namespace {

std::atomic<int> borrowers{0};

}  // namespace

std::string utf8(int kind, const void* data, size_t length) {
  std::string text;
  text.reserve(length);
  for (size_t index = 0; index < length; ++index) {
    const Py_UCS4 point = PyUnicode_READ(kind, data, index);
    const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    text += static_cast<char>(more ? 0xff80 >> more | point >> 6 * more : point);
    for (int rest = more - 1; rest >= 0; --rest) {
      text += static_cast<char>(0x80 | (point >> 6 * rest & 0x3f));
    }
  }
  return text;
}

std::string utf8(PyObject* text) {
  if (!text || !PyUnicode_Check(text)) return "";
  return utf8(PyUnicode_KIND(text), PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text));
}

PyObject* own_attribute(PyObject* object, const char* name) {
  const Owned attributes(object ? PyObject_GenericGetDict(object, nullptr) : nullptr);
  if (attributes) return PyDict_GetItemString(attributes.get(), name);
  PyErr_Clear();
  return nullptr;
}

BorrowedGil::BorrowedGil() {
  ++borrowers;
  held_ = detail::generation & 1;
  if (held_) {
    state_ = PyGILState_Ensure();
    collector_was_on_ = PyGC_Disable();
    PyErr_Fetch(&type_, &value_, &traceback_);
  }
  --borrowers;
}

BorrowedGil::~BorrowedGil() {
  if (!held_) return;
  PyErr_Restore(type_, value_, traceback_);
  if (collector_was_on_) PyGC_Enable();
  PyGILState_Release(state_);
}

void BorrowedGil::wait_for_borrowers() {
  while (borrowers) {
    PyThreadState* thread = PyEval_SaveThread();
    std::this_thread::yield();
    PyEval_RestoreThread(thread);
  }
}

void BorrowedGil::forget_borrowers() { borrowers = 0; }

void note_python_thread_name(Lane& lane) {
  lane.thread_is_named = true;
  if (!cpython::current_frame()) return;
  const BorrowedGil gil;
  if (!gil) return;
  PyObject* threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  PyObject* active = own_attribute(threading, "_active");
  const Owned ident(PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  if (!active || !ident || !PyDict_Check(active)) return;
  if (PyObject* name = own_attribute(PyDict_GetItem(active, ident.get()), "_name")) {
    lane.note(NoteKind::kThreadName, {os::thread_id()}, {utf8(name)});
  }
}

}  // namespace tapeline
