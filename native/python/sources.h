// Puts into the tape the text that ran, masked, and never another.
//
// A file is stored when an event first points at it, which can be hours after Python read it. So
// its text is taken for that of a code object only on one of three proofs:
//  - The file has not changed since the process began.
//  - The text was read as Python began to run that code, which an audit hook learns.
//  - It compiles to that code. This needs the GIL, so the code is only noted here as unchecked, and
//    record/sources.py checks it when the recording pauses or stops.
#pragma once

#include <string_view>

#include "core/lane.h"
#include "python/cpython.h"

namespace tapeline {

// For any thread, without the GIL. `code` is only an address, and null for TorchScript.
void store_source(Lane& lane, std::string_view file, std::string_view function,
                  const PyCodeObject* code);

extern PyMethodDef source_functions[];

}  // namespace tapeline
