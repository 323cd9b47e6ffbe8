// What an outermost module is called with. `record/batches.py` has the same rules for a recording
// with no shim.
#pragma once

#include "core/lane.h"
#include "python/cpython.h"

namespace tapeline {

// Writes the kBatch point of a call that the calling thread is in. The objects are the locals of
// its Module.__call__, which no other thread can see. Takes the GIL only for what others can.
[[gnu::noinline]] void note_batch(Lane& lane, Id stack, PyObject* module, PyObject* args,
                                  PyObject* kwargs);

}  // namespace tapeline
