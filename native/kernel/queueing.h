// Shares out among a thread's samples the time that it has waited for a core.
//
// The kernel adds a wait to its total only when the wait ends. And a look at whether a thread is on
// a core would mislead, since the sampler may have just taken that core. So samples are called
// starved at the rate at which the total grows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace tapeline::kernel {

class Queueing {
 public:
  void update(std::optional<int64_t> total_ns) {
    if (total_ns && total_ns_) unshared_ns_ += *total_ns - *total_ns_;
    total_ns_ = total_ns;
  }
  bool is_known() const { return total_ns_.has_value(); }

  // How much of what is not shared out yet cannot have been in the last `off_core_ns`.
  int64_t beyond(int64_t off_core_ns) const { return unshared_ns_ - off_core_ns; }

  // The part of a sample's time off the cores for which the thread was queued.
  int64_t take(int64_t off_core_ns) {
    const int64_t taken_ns = std::max<int64_t>(std::min(unshared_ns_, off_core_ns), 0);
    // What was taken ahead and never came was a hypervisor's, which the kernel does not add.
    unshared_ns_ = std::clamp<int64_t>(unshared_ns_ - taken_ns, 0, kMostCarriedNs);
    return taken_ns;
  }

  // For a time that the thread is known to have spent queued, before the kernel has added it.
  int64_t take_ahead(int64_t queued_ns) {
    unshared_ns_ -= queued_ns;
    return queued_ns;
  }

  bool calls_starved(bool is_runnable, int64_t weight_ns, int64_t queued_ns) {
    uncalled_ns_ = std::min(uncalled_ns_, kMostCarriedNs) + queued_ns;
    if (!is_runnable || 2 * uncalled_ns_ <= weight_ns) return false;
    uncalled_ns_ -= weight_ns;
    return true;
  }

 private:
  // More would be charged to lines that ran long after the wait.
  static constexpr int64_t kMostCarriedNs = 30'000'000;

  std::optional<int64_t> total_ns_;
  int64_t unshared_ns_ = 0;  // of the kernel's total, and in no sample
  int64_t uncalled_ns_ = 0;  // in samples, and not matched by the weight of starved ones
};

}  // namespace tapeline::kernel
