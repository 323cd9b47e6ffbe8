// From 3.12 on, Python warns of a fork beside other threads. Ours must not be the cause, so they
// end before a fork, and start again once Python has counted.
#pragma once

#include "python/cpython.h"

namespace tapeline {

inline constexpr bool kForkWarnsOfThreads = PY_VERSION_HEX >= 0x030c0000;

extern PyMethodDef fork_functions[];

}  // namespace tapeline
