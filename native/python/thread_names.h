// Python's names for its threads, which the sampler writes down. A thread that wrote its own would
// need a lane for that alone, and a ring would drop the note.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/lane.h"

namespace tapeline {

void set_thread_name(uint32_t tid, std::string name);

// The sampler's.
class ThreadNames {
 public:
  // Those that are new, and all of them once a ring is going to drop the earlier notes.
  void write(Lane& lane);

 private:
  uint64_t forgettings_ = 0;
};

}  // namespace tapeline
