// A module's `training`, for a thread that need not hold the GIL.
#pragma once

#include <optional>

#include "python/cpython.h"

namespace tapeline {

// That of the model itself, where `module` wraps one. Takes the GIL for a wrapper or a
// script, and else only if the attribute may have changed since this thread last asked. Empty while
// the recording stops.
std::optional<bool> is_training(PyObject* module);

}  // namespace tapeline
