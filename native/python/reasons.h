// A sample's reason, from what the kernel says of its thread and what its Python has called.
#pragma once

#include <string>
#include <unordered_set>

#include "kernel/thread_files.h"
#include "python/callees.h"
#include "python/gil.h"
#include "python/snapshot.h"

namespace tapeline {

// A thread whose stack has just been read.
struct Sighting {
  Lane& lane;
  const PyThreadState* thread;
  Snapshot& snapshot;
  const FramePosition& innermost;
};

struct Cause {
  SampleReason reason = SampleReason::kUnknown;
  std::string library = {};
};

// Made with the GIL, and used without.
class Reasons {
 public:
  Reasons();
  Cause of_running(const Sighting& sighting);
  Cause of_waiting(const Sighting& sighting, kernel::ThreadFiles& files,
                   const std::optional<kernel::SystemCall>& call);

 private:
  Callee callee_in(const Sighting& sighting);

  const std::optional<Gil> gil_ = Gil::find();
  Callees callees_;
  std::unordered_set<std::string> standard_modules_;
  std::optional<bool> shows_system_calls_;
};

}  // namespace tapeline
