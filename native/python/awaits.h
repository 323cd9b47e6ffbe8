// Where the coroutines and generators that have a span open are suspended. They are on no thread's
// stack, so the sampler finds them through their spans.
#pragma once

#include <unordered_map>
#include <vector>

#include "core/lane.h"
#include "python/snapshot.h"

namespace tapeline {

void follow_slot(const Lane& lane, OpenSpan& slot);

// For each range that begins. A slot is followed from then on, whatever span it holds.
inline void follow_owner(const Lane& lane, OpenSpan* span) {
  if (span && span->owner && !span->is_followed) [[unlikely]] {
    follow_slot(lane, *span);
  }
}

// The sampler's.
class Awaits {
 public:
  // Does nothing until it is time for the next look.
  void look(Lane& lane);

 private:
  struct Seen {
    uint64_t position = 0;
    Tick since = 0;
    bool is_written = false;
    uint64_t forgettings = 0;
  };

  void look_at(Lane& lane, uint32_t its_lane, const OpenSpan& span, Seen& seen);
  AwaitState read_chain(const void* owner);
  Id define_chain(Lane& lane);

  std::unordered_map<const OpenSpan*, Seen> seen_;
  std::vector<FramePosition> chain_;  // outermost first
  int64_t next_look_ns_ = 0;
};

}  // namespace tapeline
