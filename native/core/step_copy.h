// Copies one step out of a ring, with all that it takes to read it once the rest has gone.
#pragma once

#include <optional>

#include "core/bundle.h"
#include "core/carryover.h"
#include "core/contents.h"

namespace tapeline {

struct StepCopy {
  // The events of every thread, the allocations that were alive at its start in kRestatedLane, and
  // the notes that those need.
  Bundle bundle;
  std::unordered_set<Id> ids;  // that it defines
};

// `carryover` is that of `horizon`, which is no later than the step's start. Nothing if the copy
// would take more than `most_bytes`.
std::optional<StepCopy> copy_step(const StepRecord& step, Contents& contents,
                                  const Carryover& carryover, Tick horizon, size_t most_bytes);

}  // namespace tapeline
