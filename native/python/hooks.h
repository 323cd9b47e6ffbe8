// Puts a C profile or trace function on every thread, and takes it off again.
#pragma once

#include "python/cpython.h"

namespace tapeline {

enum class HookKind { kProfile, kTrace };

struct Hook {
  const HookKind kind;
  const Py_tracefunc function;
  // A Python callable that installs the hook on its caller's thread. New threads get it through
  // `threading`, and it is what sys.gettrace() returns, so saving and restoring that works.
  PyObject* installer = nullptr;

  // A new reference to the installer, or None if a debugger or another profiler has the slot.
  PyObject* install();
  // Whether the calling thread still had it.
  bool remove() const;
};

}  // namespace tapeline
