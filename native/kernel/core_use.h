// Who had the cores that this process runs on: its own threads, other processes or a hypervisor.
// And for how long its cgroup's quota kept it off them.
#pragma once

#include <sched.h>

#include <map>
#include <optional>
#include <span>
#include <string>

#include "core/format.h"

namespace tapeline::kernel {

class CoreUse {
 public:
  CoreUse();

  // Threads can be pinned apart, so the cores of those that are at work count too.
  void include_cores_of(std::span<const uint32_t> threads);
  // Since the last call.
  CoreUseRecord measure(Tick tick);
  // Of the tightest cgroup, or CoreUseRecord::kUnknown.
  static uint32_t quota_millicores() { return read_quota().millicores; }

 private:
  struct Core {
    int64_t busy_us, stolen_us;
  };
  struct Quota {
    std::string group;  // empty if none has a quota
    uint32_t millicores = CoreUseRecord::kUnknown;
    std::optional<int64_t> throttled_us;
  };
  struct Totals {
    int64_t time_ns, own_ns;
    std::map<int, Core> cores;
    Quota quota;
  };

  static std::map<int, Core> read_cores();
  static Quota read_quota();
  static Totals read_totals();

  Totals totals_;
  cpu_set_t included_{};
};

}  // namespace tapeline::kernel
