#include "core/clock.h"

#include <cmath>
#include <mutex>

namespace tapeline {
namespace {

#if defined(__x86_64__)
bool has_cpu_counter() { return os::kernel_trusts_cpu_counter(); }
Tick read_counter() { return __builtin_ia32_rdtsc(); }
#else
bool has_cpu_counter() { return false; }
Tick read_counter() { return os::monotonic_ns(); }
#endif

// The tightest of a few tries: the thread can be preempted between two readings.
Anchor anchor_of(Tick (*read)()) {
  Anchor best{};
  Tick narrowest = ~Tick{0};
  for (int attempt = 0; attempt < 3; ++attempt) {
    const Tick before = read();
    const int64_t monotonic = os::monotonic_ns(), wall = os::wall_ns();
    const Tick width = read() - before;
    if (width < narrowest) {
      narrowest = width;
      best = {before + width / 2, monotonic, wall};
    }
  }
  return best;
}

}  // namespace

detail::Counter detail::cpu_counter{has_cpu_counter()};

namespace {

const Anchor kAtLoad =
    anchor_of(clock_is_cpu_counter() ? read_counter : +[]() -> Tick { return os::monotonic_ns(); });

// A forked child may find it held by a thread that it does not have.
std::mutex* comparison_mutex = [] {
  os::at_fork(nullptr, nullptr, [] { comparison_mutex = new std::mutex; });
  return new std::mutex;
}();
Anchor last_compared{};
std::atomic<uint64_t> jumps_seen{0};

// At once, since only a known rate shows a jump, and the machine may sleep before a recording.
[[maybe_unused]] const Tick kFirstComparison = [] {
  constexpr int64_t kShortestBaselineNs = 500'000;
  while (os::monotonic_ns() - kAtLoad.monotonic_ns < kShortestBaselineNs) {
  }
  return now();
}();

}  // namespace

Tick detail::compare_clocks() {
  const os::KeepErrno keep;
  const std::lock_guard lock(*comparison_mutex);
  Anchor anchor = anchor_of(read_counter);
  anchor.tick += cpu_counter.offset;
  if (const Anchor& last = last_compared; last.tick) {
    const double rate =
        double(last.tick - kAtLoad.tick) / (last.monotonic_ns - kAtLoad.monotonic_ns);
    const double elapsed = rate * (anchor.monotonic_ns - last.monotonic_ns);
    const auto jump = static_cast<int64_t>(anchor.tick - last.tick - static_cast<Tick>(elapsed));
    if (std::abs(double(jump)) > kTrustedTicks + elapsed / 10) {
      cpu_counter.offset -= jump;
      anchor.tick -= jump;
      ++jumps_seen;
    }
  }
  last_compared = anchor;
  cpu_counter.compared_at = anchor.tick;
  return read_counter() + cpu_counter.offset;
}

Anchor take_anchor() { return anchor_of(now); }

Anchor calibration_anchor() { return kAtLoad; }

uint64_t clock_jumps() { return jumps_seen; }

}  // namespace tapeline
