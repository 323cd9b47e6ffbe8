// The extension's side of the torch shim: loads it, and turns its events into records.
#pragma once

#include "python/cpython.h"

namespace tapeline {

// attach_torch, detach_torch and adopt_tensor.
extern PyMethodDef torch_host_functions[];

}  // namespace tapeline
