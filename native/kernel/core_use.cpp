#include "kernel/core_use.h"

#include <unistd.h>

#include <utility>

#include "core/os.h"
#include "kernel/text.h"

namespace tapeline::kernel {
namespace {

uint32_t field(int64_t value) { return std::clamp<int64_t>(value, 0, CoreUseRecord::kUnknown - 1); }

std::optional<uint32_t> millicores_of(const std::string& group) {
  std::string limit = os::read_generated_file(group + "/cpu.max");
  if (limit.empty()) {
    limit = os::read_generated_file(group + "/cpu.cfs_quota_us") + " " +
            os::read_generated_file(group + "/cpu.cfs_period_us");
  }
  std::string_view text = limit;
  const auto quota_us = take_number(text), period_us = take_number(text);  // or "max", or -1
  if (!quota_us || !period_us.value_or(0)) return std::nullopt;
  return field(*quota_us * 1000 / *period_us);
}

std::optional<int64_t> throttled_us_of(const std::string& group) {
  const std::string all = os::read_generated_file(group + "/cpu.stat");
  for (std::string_view text = all; !text.empty();) {
    std::string_view line = take_line(text);
    const std::string_view name = take_word(line);
    const auto value = take_number<int64_t>(line);
    if (name == "throttled_usec") return value;
    if (name == "throttled_time" && value) return *value / 1000;
  }
  return std::nullopt;
}

}  // namespace

CoreUse::CoreUse() : totals_(read_totals()) {}

void CoreUse::include_cores_of(std::span<const uint32_t> threads) {
  for (const uint32_t tid : threads) {
    cpu_set_t allowed;
    if (sched_getaffinity(tid, sizeof allowed, &allowed) == 0) {
      CPU_OR(&included_, &included_, &allowed);
    }
  }
}

CoreUseRecord CoreUse::measure(Tick tick) {
  const uint32_t main_thread[] = {static_cast<uint32_t>(getpid())};
  include_cores_of(main_thread);
  const cpu_set_t included = std::exchange(included_, {});
  const Totals before = std::exchange(totals_, read_totals());

  CoreUseRecord record{.tick = tick,
                       .interval_us = field((totals_.time_ns - before.time_ns) / 1000),
                       .cores = field(CPU_COUNT(&included)),
                       .own_us = field((totals_.own_ns - before.own_ns) / 1000),
                       .quota_millicores = totals_.quota.millicores};
  Core sum{};
  uint32_t listed = 0;
  for (const auto& [number, core] : totals_.cores) {
    const auto earlier = before.cores.find(number);
    if (earlier == before.cores.end() || !CPU_ISSET(number, &included)) continue;
    sum.busy_us += core.busy_us - earlier->second.busy_us;
    sum.stolen_us += core.stolen_us - earlier->second.stolen_us;
    ++listed;
  }
  if (listed && listed == record.cores) {
    record.busy_us = field(sum.busy_us);
    record.stolen_us = field(sum.stolen_us);
  }
  const Quota& quota = totals_.quota;
  if (quota.group == before.quota.group && quota.throttled_us && before.quota.throttled_us) {
    record.throttled_us = field(*quota.throttled_us - *before.quota.throttled_us);
  }
  return record;
}

std::map<int, CoreUse::Core> CoreUse::read_cores() {
  const int64_t tick_us = 1'000'000 / sysconf(_SC_CLK_TCK);
  std::map<int, Core> cores;
  const std::string all = os::read_generated_file("/proc/stat");
  std::string_view text = all;
  take_line(text);  // the sum of all
  while (text.starts_with("cpu")) {
    std::string_view line = take_line(text).substr(3);
    const auto number = take_number<int>(line);
    const auto next = [&] { return take_number<int64_t>(line).value_or(0) * tick_us; };
    const int64_t user = next(), nice = next(), system = next(), idle = next(), io_wait = next(),
                  interrupts = next(), soft_interrupts = next(), stolen = next();
    const int64_t busy = user + nice + system + interrupts + soft_interrupts;
    // A sandbox prints zeros.
    if (number && busy + idle + io_wait) cores[*number] = {busy, stolen};
  }
  return cores;
}

CoreUse::Quota CoreUse::read_quota() {
  Quota tightest;
  for (const std::string& group : os::cgroup_folders("cpu")) {
    const auto millicores = millicores_of(group);
    if (millicores && *millicores < tightest.millicores) tightest = {group, *millicores, {}};
  }
  if (!tightest.group.empty()) tightest.throttled_us = throttled_us_of(tightest.group);
  return tightest;
}

CoreUse::Totals CoreUse::read_totals() {
  return {os::monotonic_ns(), os::process_cpu_ns(), read_cores(), read_quota()};
}

}  // namespace tapeline::kernel
