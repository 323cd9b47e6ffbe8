// Where in its frame an instruction finds the objects that it works on. Needs no GIL.
//
// A running frame does not say how deep its stack is. But at any one instruction the depth is
// always the same, so it is worked out from the code.
#pragma once

#include <optional>

#include "core/lane.h"
#include "python/cpython.h"

namespace tapeline {

inline constexpr uint32_t kMostOperands = 5;

struct Operands {
  bool is_call : 1;     // then the first of two that is not null is called, and arguments follow
  uint32_t count : 3;   // 0 where the interpreter does the work by itself
  uint32_t first : 27;  // among the frame's locals, which its stack follows
};

// Nothing where the code has died, or a tracer has replaced some of its instructions.
std::optional<Operands> operands_at(Lane& lane, const PyCodeObject* code, const void* instruction);

}  // namespace tapeline
