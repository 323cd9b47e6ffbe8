// Counts steps that are only timed, for as long as nothing else is due.
//
// Python's code for a step's end runs once in a step, and so finds none of itself in the caches.
// That would be most of what such a step costs.
#pragma once

#include "python/cpython.h"

namespace tapeline {

extern PyMethodDef coasting_functions[];

}  // namespace tapeline
