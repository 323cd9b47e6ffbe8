// Measures what the recorder costs the program, by timing a few of its hooks as they really run.
// A rehearsal in a loop would find every cache warm, and come out at a third of the truth.
#pragma once

#include "core/recorder.h"

namespace tapeline {

class Stopwatch {
 public:
  explicit Stopwatch(Chore chore) : chore_(chore) {
    if (--hooks_until_next_ < 0) [[unlikely]] {
      start();
    }
  }
  ~Stopwatch() {
    if (start_) [[unlikely]] {
      stop(now() - start_);  // read here, since that code is seldom in the cache
    }
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  // So that a short recording on this thread gets its timings too.
  static void start_over() { hooks_until_next_ = widest_gap_ = 0; }
  // For a caller that keeps its own count. Returns how many hooks to let pass before the next.
  static int time(Chore chore, void (*body)(void*), void* argument);

 private:
  void start();
  void stop(Tick ticks);

  static inline thread_local constinit int hooks_until_next_ = 0, widest_gap_ = 0;
  Tick start_ = 0;
  Tick clock_cost_;
  uint64_t definitions_;
  const Chore chore_;
};

}  // namespace tapeline
