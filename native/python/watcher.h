// A thread that notices when a few files change, or the tape ends by itself, and tells Python.
//
// It takes the GIL only then. A Python thread would take it for every look, and the program would
// see it among its own.
#pragma once

#include "python/cpython.h"

namespace tapeline {

extern PyMethodDef watcher_functions[];

}  // namespace tapeline
