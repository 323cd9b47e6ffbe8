#include "core/clock.h"

namespace tapeline {

#if defined(__x86_64__)
const bool kClockIsCpuCounter = os::kernel_trusts_cpu_counter();
#else
const bool kClockIsCpuCounter = false;
#endif

Anchor take_anchor() {
  // The tightest of a few tries: the thread can be preempted between two readings.
  Anchor best{};
  Tick narrowest = ~Tick{0};
  for (int attempt = 0; attempt < 3; ++attempt) {
    const Tick before = now();
    const int64_t monotonic = os::monotonic_ns(), wall = os::wall_ns();
    const Tick width = now() - before;
    if (width < narrowest) {
      narrowest = width;
      best = {before + width / 2, monotonic, wall};
    }
  }
  return best;
}

namespace {
const Anchor kAtLoad = take_anchor();
}

Anchor calibration_anchor() {
  constexpr int64_t kShortestBaselineNs = 500'000;
  while (os::monotonic_ns() - kAtLoad.monotonic_ns < kShortestBaselineNs) {
  }
  return kAtLoad;
}

}  // namespace tapeline
