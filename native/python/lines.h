// Exact hits and time for each line: into the tape for `lines=True`, into memory for LineProfile.
#pragma once

#include "python/cpython.h"

namespace tapeline {

// trace_lines and untrace_lines.
extern PyMethodDef line_functions[];

}  // namespace tapeline
