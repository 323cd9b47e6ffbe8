// Spans for the interpreter's own work: every function call, and garbage collections.
#pragma once

#include "python/cpython.h"

namespace tapeline {

// trace_calls, untrace_calls and on_collection.
extern PyMethodDef call_functions[];

}  // namespace tapeline
