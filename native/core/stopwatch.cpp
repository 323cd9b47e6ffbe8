#include "core/stopwatch.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"

namespace tapeline {
namespace {

using detail::thread_state;

// Some tens of microseconds. Longer is an interruption.
constexpr Tick kLongestHook = 1 << 16;

}  // namespace

int Stopwatch::time(RecorderTask task, void (*body)(void*), void* argument) {
  const int others = std::exchange(thread_state.hooks_until_timed, 0);
  const Stopwatch watch(task);
  const int gap = std::exchange(thread_state.hooks_until_timed, others);
  body(argument);
  return gap;
}

[[gnu::noinline]] void Stopwatch::start() {
  const Lane* lane = current_lane();
  definitions_ = lane ? lane->definitions() : 0;
  chunks_ = lane ? lane->tape().chunks_added() : 0;
  // A timing takes microseconds, so they grow rare. Uneven gaps keep out of step with a loop.
  thread_state.widest_gap = std::min(thread_state.widest_gap + 32, 8192);
  thread_state.hooks_until_timed = mix(now(), uint64_t{0}) % thread_state.widest_gap;
  // The least of a few, since the first may have to fetch this code.
  clock_cost_ = kLongestHook + 1;
  start_ = now();
  for (int round = 0; round < 3; ++round) {
    const Tick before = std::exchange(start_, now());
    clock_cost_ = std::min(clock_cost_, start_ - before);
  }
}

[[gnu::noinline]] void Stopwatch::stop(Tick ticks) {
  Lane* lane = current_lane();
  if (!lane || ticks > kLongestHook || clock_cost_ > kLongestHook) return;
  // A new chunk is timed on its own, and would outweigh hundreds of other timings here.
  if (lane->tape().chunks_added() != chunks_) return;
  // A name or stack is defined in the first step alone, but a span's arguments may be new each
  // time.
  if (task_ != RecorderTask::kBeginSpan && lane->definitions() != definitions_) return;
  lane->tape().add_cost(task_, {static_cast<int64_t>(ticks - clock_cost_), 1});
}

}  // namespace tapeline
