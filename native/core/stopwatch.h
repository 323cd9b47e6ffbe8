// Measures what the recorder costs the program, by timing a few of its hooks as they really run.
// A rehearsal in a loop would find every cache warm, and come out too low.
#pragma once

#include "core/recorder.h"

namespace tapeline {

class Stopwatch {
 public:
  [[gnu::always_inline]] explicit Stopwatch(RecorderTask task) : task_(task) {
    if (--detail::thread_state.hooks_until_timed < 0) [[unlikely]] {
      start();
    }
  }
  [[gnu::always_inline]] ~Stopwatch() {
    if (start_) [[unlikely]] {
      stop(now() - start_);  // read here, since that code is seldom in the cache
    }
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  // For a caller that keeps its own count. Returns how many hooks to let pass before the next.
  static int time(RecorderTask task, void (*body)(void*), void* argument);

 private:
  void start();
  void stop(Tick ticks);

  Tick start_ = 0;
  Tick clock_cost_;
  uint64_t definitions_, chunks_;
  const RecorderTask task_;
};

}  // namespace tapeline
