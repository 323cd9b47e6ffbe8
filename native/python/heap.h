// Finds the objects of some types among all that the garbage collector tracks.
#pragma once

#include "python/cpython.h"

namespace tapeline {

extern PyMethodDef heap_functions[];

}  // namespace tapeline
