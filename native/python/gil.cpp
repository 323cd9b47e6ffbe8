// The interpreter's state is declared only to a file that says this before Python.h.
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#undef Py_BUILD_CORE
#include "python/gil.h"

#include "core/os.h"

#if TAPELINE_KNOWS_FRAMES
#define Py_BUILD_CORE 1
#undef HAVE_STD_ATOMIC  // C's, which C++ cannot parse
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif

namespace tapeline {

#if TAPELINE_KNOWS_FRAMES

std::optional<Gil> Gil::find() {
#if PY_VERSION_HEX >= 0x030c0000
  const Gil gil(PyInterpreterState_Get()->ceval.gil);
#else
  const Gil gil(&_PyRuntime.ceval.gil);
#endif
  return gil.is_held_by(PyThreadState_Get()) ? std::optional(gil) : std::nullopt;
}

bool Gil::contains(const void* address) const {
  return address >= state_ && address < state_ + sizeof(_gil_runtime_state);
}

bool Gil::is_held_by(const PyThreadState* thread) const {
  // Their types differ by version, but not their sizes.
  struct {
    const PyThreadState* last_holder;
    int locked;
  } state;
  constexpr size_t kOffset = offsetof(_gil_runtime_state, last_holder);
  static_assert(offsetof(_gil_runtime_state, locked) == kOffset + sizeof state.last_holder);
  return os::read_memory(&state, state_ + kOffset, sizeof state) && state.locked == 1 &&
         state.last_holder == thread;
}

#else

std::optional<Gil> Gil::find() { return std::nullopt; }
bool Gil::contains(const void*) const { return false; }
bool Gil::is_held_by(const PyThreadState*) const { return false; }

#endif

}  // namespace tapeline
