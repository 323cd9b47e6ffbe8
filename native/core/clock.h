// The recorder's clock: the CPU's counter where it is invariant, else the monotonic clock.
#pragma once

#include "core/format.h"
#include "core/os.h"

namespace tapeline {

extern const bool kClockIsCpuCounter;

inline Tick now() {
#if defined(__x86_64__)
  if (kClockIsCpuCounter) [[likely]] {
    return __builtin_ia32_rdtsc();
  }
#endif
  return os::monotonic_ns();
}

Anchor take_anchor();

// An anchor that is old enough to give the tick rate together with a new one.
Anchor calibration_anchor();

}  // namespace tapeline
