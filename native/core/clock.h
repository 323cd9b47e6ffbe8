// The recorder's clock: the CPU's counter where it is invariant, else the monotonic clock.
//
// When a machine sleeps or moves, the counter may start again or run on while the monotonic clock
// stands. So a reading is trusted only for some milliseconds after the two were last compared, and
// an offset takes out any jump. Ticks therefore keep one rate against the monotonic clock.
#pragma once

#include <atomic>

#include "core/format.h"
#include "core/os.h"

namespace tapeline {

namespace detail {
struct alignas(64) Counter {
  const bool is_used;
  std::atomic<Tick> offset{0}, compared_at{0};
};
extern Counter cpu_counter;
inline constexpr Tick kTrustedTicks = 1 << 26;
Tick compare_clocks();
}  // namespace detail

inline bool clock_is_cpu_counter() { return detail::cpu_counter.is_used; }

inline Tick now() {
#if defined(__x86_64__)
  if (const detail::Counter& counter = detail::cpu_counter; counter.is_used) [[likely]] {
    const Tick tick = __builtin_ia32_rdtsc() + counter.offset.load(std::memory_order_relaxed);
    const Tick age = tick - counter.compared_at.load(std::memory_order_relaxed);
    return age < detail::kTrustedTicks ? tick : detail::compare_clocks();
  }
#endif
  return os::monotonic_ns();
}

Anchor take_anchor();

// An anchor that is old enough to give the tick rate together with a new one.
Anchor calibration_anchor();

uint64_t clock_jumps();

}  // namespace tapeline
