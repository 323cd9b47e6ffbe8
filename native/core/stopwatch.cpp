#include "core/stopwatch.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"

namespace tapeline {
namespace {

// Some tens of microseconds. Longer is an interruption or a new chunk, which is timed on its own.
constexpr Tick kLongestHook = 1 << 16;

uint64_t definitions() {
  const Lane* lane = current_lane();
  return lane ? lane->definitions() : 0;
}

}  // namespace

int Stopwatch::time(Chore chore, void (*body)(void*), void* argument) {
  const int others = std::exchange(hooks_until_next_, 0);
  const Stopwatch watch(chore);
  const int gap = std::exchange(hooks_until_next_, others);
  body(argument);
  return gap;
}

[[gnu::noinline]] void Stopwatch::start() {
  // A timing takes microseconds, so they grow rare. Uneven gaps keep out of step with a loop.
  widest_gap_ = std::min(widest_gap_ + 32, 8192);
  hooks_until_next_ = mix(now(), uint64_t{0}) % widest_gap_;
  definitions_ = definitions();
  const Tick before = now();
  start_ = now();
  clock_cost_ = start_ - before;
}

[[gnu::noinline]] void Stopwatch::stop(Tick ticks) {
  Lane* lane = current_lane();
  if (!lane || ticks > kLongestHook || clock_cost_ > kLongestHook) return;
  // A name or stack is defined in the first step alone, but a span's arguments may be new each
  // time.
  if (chore_ != Chore::kBeginSpan && lane->definitions() != definitions_) return;
  lane->tape().add_cost(chore_, {static_cast<int64_t>(ticks - clock_cost_), 1});
}

}  // namespace tapeline
