// Small helpers over the C API. None of them runs Python code, so no signal handler, finalizer or
// frame hook can run inside a torch callback that uses them.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "core/recorder.h"
#include "python/cpython.h"

namespace tapeline {

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Decref>;

// Lone surrogates, which file names can hold, are encoded like any other code point.
std::string utf8(int kind, const void* data, size_t length);
std::string utf8(PyObject* text);

// Empty for anything but plain ASCII. Needs no GIL, while the object lives.
inline std::string_view ascii_of(PyObject* text) {
  if (!text || !PyUnicode_Check(text) || !PyUnicode_IS_COMPACT_ASCII(text)) return "";
  return {static_cast<char*>(PyUnicode_DATA(text)), size_t(PyUnicode_GET_LENGTH(text))};
}

// A borrowed entry of the object's own __dict__, or null.
PyObject* own_attribute(PyObject* object, const char* name);

// Only the first interpreter to ask is recorded. The objects that are kept here are its own, and
// in another one, borrowing the GIL would wait for the thread itself.
inline bool in_first_interpreter() {
  static const PyInterpreterState* const first = PyInterpreterState_Get();
  return PyInterpreterState_Get() == first;
}

// Holds the GIL on a thread that may not have it, unless the recording is stopping. Keeps the
// collector off and a pending exception aside meanwhile.
class BorrowedGil {
 public:
  BorrowedGil();
  ~BorrowedGil();
  BorrowedGil(const BorrowedGil&) = delete;
  BorrowedGil& operator=(const BorrowedGil&) = delete;
  explicit operator bool() const { return held_; }

  // A thread that is still waiting when the interpreter shuts down is killed inside torch, which
  // aborts the process. So stopping lets the waiters through first.
  static void wait_for_borrowers();
  static void forget_borrowers();  // after a fork

 private:
  // The recording can stop while the thread waits, with a reference to its lane further up.
  KeepLane keep_lane_;
  bool held_;
  PyGILState_STATE state_{};
  bool collector_was_on_ = false;
  PyObject *type_ = nullptr, *value_ = nullptr, *traceback_ = nullptr;
};

void note_python_thread_name(Lane& lane);

// Runs the body of a hook. A fault in it is counted, and never reaches the program.
template <class Body>
auto contained(Lane& lane, Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception&) {
    lane.tape().count(Loss::kInternalError);
    return decltype(body())();
  }
}

}  // namespace tapeline
