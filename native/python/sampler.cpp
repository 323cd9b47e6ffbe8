#include "python/sampler.h"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <random>
#include <unordered_map>

#include "core/recorder.h"
#include "kernel/core_use.h"
#include "kernel/queueing.h"
#include "python/awaits.h"
#include "python/codes.h"
#include "python/lifetimes.h"
#include "python/objects.h"
#include "python/reasons.h"
#include "python/snapshot.h"
#include "python/stacks.h"
#include "python/thread_names.h"

namespace tapeline {
namespace {

using cpython::Frame;

constexpr int64_t kMillisecond = 1'000'000;
constexpr int64_t kLongestUnwrittenNs = 100 * kMillisecond;
constexpr int64_t kCoreUseIntervalNs = 500 * kMillisecond;

// Short runs need dense samples and long ones a small file. And while the program keeps every core
// busy, the sampler's time is taken from it, so then it keeps to a share of one core.
class Pace {
 public:
  // One that is meant to be left on begins where another gets to after 50 s.
  explicit Pace(bool is_left_on) : least_ns_((is_left_on ? 10 : 4) * kMillisecond) {}

  int64_t next_interval_ns(bool cores_are_full) {
    if (++rounds_ % kRoundsAveraged == 0) {
      const int64_t cpu_ns = os::thread_cpu_ns(os::thread_id());
      round_cost_ns_ = (cpu_ns - std::exchange(cpu_ns_, cpu_ns)) / kRoundsAveraged;
    }
    const int64_t by_age = std::min((os::monotonic_ns() - started_ns_) / 5000, 10 * kMillisecond);
    const int64_t by_cost = cores_are_full ? 125 * round_cost_ns_ : 0;
    return std::clamp(std::max(by_age, by_cost), least_ns_, 20 * kMillisecond);
  }

 private:
  static constexpr int64_t kRoundsAveraged = 8;
  const int64_t least_ns_, started_ns_ = os::monotonic_ns();
  int64_t rounds_ = 0, cpu_ns_ = 0, round_cost_ns_ = 0;
};

class Sampler {
 public:
  Sampler(bool stacks, bool resident_size, bool is_left_on)
      : stacks_(stacks),
        resident_size_(resident_size),
        is_left_on_(is_left_on),
        interpreter_(PyInterpreterState_Get()) {
    thread_.start([](void* self) -> void* { return static_cast<Sampler*>(self)->run(), nullptr; },
                  this);
  }

  ~Sampler() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

 private:
  struct Followed {
    explicit Followed(uint32_t tid) : files(tid) {}

    kernel::ThreadFiles files;
    kernel::Queueing queueing;
    SampleRecord sample{};     // its weight is the time that has not been written yet
    bool is_runnable = false;  // which it can have become since `sample`
    int64_t seen_ns = 0;
    int64_t cpu_ns = -1;
    uint64_t round = 0;
    uint64_t forgettings = 0;
  };

  struct Reading {
    uint32_t tid;
    const PyThreadState* thread;
    int64_t cpu_ns, time_ns;
  };

  void run() {
    // Each takes two descriptors, and some must be left for the tape's file.
    if (os::use_private_descriptors()) {
      threads_to_keep_open_ = std::min(os::most_descriptors() / 4, 64L);
    }
    // Else it tends to run when the program has just blocked or is about to wake, and sees a wait.
    os::ask_to_wake_on_time();
    os::QuietThread::accept_faults();
    sample_until_stopped();
    // Their descriptors are this thread's. On another, the same numbers are the program's.
    followed_.clear();
  }

  void sample_until_stopped() {
    Pace pace(is_left_on_);
    std::minstd_rand random;
    std::unique_lock lock(mutex_);
    while (Lane* lane = current_lane()) {
      if (stacks_ && !core_use_) contained(*lane, [&] { core_use_.emplace(); });
      if (resident_size_) contained(*lane, [&] { record_resident_size(*lane); });
      // The jitter keeps the sampler from falling into step with a loop.
      const int64_t mean_ns = pace.next_interval_ns(os::monotonic_ns() < cores_full_until_ns_);
      const std::chrono::nanoseconds pause(mean_ns / 2 + random() % mean_ns);
      const bool stopping = wake_.wait_for(lock, pause, [&] { return stopping_; });
      os::QuietThread::accept_faults();
      contained(*lane, [&] {
        if (stacks_ && !stopping) {
          sample_threads(*lane);
          record_busy_threads(*lane);
          awaits_.look(*lane);
        }
        if (stacks_) names_.write(*lane);
        if (core_use_) record_core_use(*lane, stopping);
        lane->keep_time(now());
        if (const auto poll = poll_for_frees.load()) poll();
      });
      if (!stopping) continue;
      for (auto& [tid, followed] : followed_) flush(*lane, followed);
      return;
    }
  }

  void record_resident_size(Lane& lane) {
    if (os::monotonic_ns() < next_resident_ns_) return;
    next_resident_ns_ = os::monotonic_ns() + 20 * kMillisecond;
    const int64_t bytes = os::resident_bytes();
    if (bytes < 0 || std::abs(bytes - resident_bytes_) < 256 << 10) return;
    resident_bytes_ = bytes;
    record_gauge(lane, LabelKind::kResident, bytes);
  }

  void record_busy_threads(Lane& lane) {
    const int64_t before = os::monotonic_ns();
    if (before < next_census_ns_) return;
    const int64_t cpu_before = os::thread_cpu_ns(os::thread_id());
    const std::vector<uint32_t> runnable = os::other_runnable_threads();
    const int busy = runnable.size();
    if (core_use_) core_use_->include_cores_of(runnable);
    for (const uint32_t tid : runnable) {
      // One that was woken may get no core for a long time, and so use no CPU.
      if (const auto found = followed_.find(tid); found != followed_.end()) {
        found->second.is_runnable = true;
      }
    }
    record_gauge(lane, LabelKind::kBusyThreads, busy);
    if (busy >= cores_) cores_full_until_ns_ = before + 500 * kMillisecond;
    // A file is read for each thread, so a process with hundreds is counted less often.
    const int64_t cost = os::thread_cpu_ns(os::thread_id()) - cpu_before;
    next_census_ns_ = before + std::max(100 * kMillisecond, 1000 * cost);
  }

  void record_core_use(Lane& lane, bool is_last) {
    const int64_t before = os::monotonic_ns();
    // The kernel counts in steps of 10 ms, so the last moments of a recording would say nothing.
    if (before < core_use_ns_ + (is_last ? 100 * kMillisecond : core_use_interval_ns_)) return;
    const int64_t cpu_before = os::thread_cpu_ns(os::thread_id());
    lane.core_use.append(core_use_->measure(now()));
    // It costs more with each core that the machine has.
    const int64_t cost = os::thread_cpu_ns(os::thread_id()) - cpu_before;
    core_use_interval_ns_ = std::clamp(2000 * cost, kCoreUseIntervalNs, 20 * kCoreUseIntervalNs);
    core_use_ns_ = before;
  }

  void sample_threads(Lane& lane) {
    constexpr int kMostThreads = 1 << 16;  // a torn list could be a loop
    ++round_;
    const PyThreadState* address = PyInterpreterState_ThreadHead(interpreter_);
    PyThreadState thread;
    for (int count = 0; address && count < kMostThreads; ++count, address = thread.next) {
      if (!os::read_memory(&thread, address, sizeof thread) || thread.interp != interpreter_)
        return;
      if (thread.native_thread_id) sample_thread(lane, thread.native_thread_id, address);
    }
    for (auto& [tid, followed] : followed_) {
      if (followed.round == round_) continue;
      flush(lane, followed);
      close_files(followed);
    }
    std::erase_if(followed_, [&](const auto& entry) { return entry.second.round != round_; });
    previous_round_ns_ = os::monotonic_ns();
  }

  void sample_thread(Lane& lane, uint32_t tid, const PyThreadState* thread) {
    const int64_t cpu_ns = os::thread_cpu_ns(tid), time_ns = os::monotonic_ns();
    if (cpu_ns < 0) return;
    Followed& followed = followed_.try_emplace(tid, tid).first->second;
    if (std::exchange(followed.round, round_) == round_) return;
    if (!followed.seen_ns) followed.seen_ns = previous_round_ns_;
    SampleRecord& sample = followed.sample;

    // A thread that was waiting and has used no CPU since is where it was.
    const bool is_defined = followed.forgettings == lane.forgettings();
    if (cpu_ns != followed.cpu_ns || followed.is_runnable || !is_defined) {
      return take_sample(lane, followed, {tid, thread, cpu_ns, time_ns});
    }
    sample.tick = now();
    sample.weight_ns += time_ns - std::exchange(followed.seen_ns, time_ns);
    if (sample.weight_ns <= uint64_t{kLongestUnwrittenNs}) return;
    flush(lane, followed);
    close_files(followed);
  }

  void take_sample(Lane& lane, Followed& followed, const Reading& reading) {
    const int64_t weight_ns = reading.time_ns - followed.seen_ns;
    const int64_t used_ns = followed.cpu_ns < 0 ? 0 : reading.cpu_ns - followed.cpu_ns;
    const bool has_stood_still = followed.is_runnable && reading.cpu_ns == followed.cpu_ns;
    // Once it runs, the kernel will say how much of the unwritten sample it was queued for.
    if (has_stood_still && followed.sample.weight_ns && weight_ns < kLongestUnwrittenNs) return;
    if (followed.cpu_ns >= 0) keep_files_open(followed);
    kernel::Queueing& queueing = followed.queueing;
    queueing.update(followed.files.queued_ns());
    flush_with_late_queueing(lane, followed, weight_ns - used_ns);

    std::optional<Id> stack;
    for (int attempt = 0; !stack && attempt < 8; ++attempt) {
      stack = read_stack(lane, reading.thread);
    }
    // Its time goes to this thread's next sample.
    if (!stack) return lane.tape().count(Loss::kTornSample);
    // Asking the kernel is the dearest part of a sample, and a thread that never paused runs.
    const bool never_paused = used_ns * 105 >= weight_ns * 100;
    const kernel::ThreadState state =
        never_paused ? kernel::ThreadState{true, {}} : followed.files.state();
    Cause cause;
    if (!positions_.empty()) {
      const Sighting sighting{lane, reading.thread, snapshot_, positions_.front()};
      cause = state.is_runnable ? reasons_.of_running(sighting)
                                : reasons_.of_waiting(sighting, followed.files, state.blocked_in);
    }

    const bool had_no_core = has_stood_still && state.is_runnable && queueing.is_known();
    const int64_t queued_ns =
        had_no_core ? queueing.take_ahead(weight_ns) : queueing.take(weight_ns - used_ns);
    if (queueing.calls_starved(state.is_runnable, weight_ns, queued_ns) || had_no_core) {
      cause.reason = SampleReason::kStarved;
    }
    followed.sample = {.tick = read_tick_,
                       .weight_ns = static_cast<uint64_t>(weight_ns),
                       .tid = reading.tid,
                       .stack = *stack,
                       .running = state.is_runnable,
                       .reason = cause.reason,
                       .knows_queued = queueing.is_known(),
                       .cpu_us = static_cast<uint32_t>(used_ns / 1000),
                       .queued_us = static_cast<uint32_t>(queued_ns / 1000),
                       .library = label_of_library(lane, cause.library)};
    followed.cpu_ns = reading.cpu_ns;
    followed.seen_ns = reading.time_ns;
    followed.forgettings = lane.forgettings();
    followed.is_runnable = state.is_runnable;
    // A quota stops the sampler too, and it often gets a core first, before the wait is counted.
    const bool may_be_queued = state.is_runnable && cause.reason != SampleReason::kStarved &&
                               unexplained_ns(followed.sample) > 15 * kMillisecond;
    if (!may_be_queued) flush(lane, followed);
  }

  // The end of the unwritten sample may turn out to have been a wait for a core. So it is when a
  // thread was woken, since it uses no CPU until it gets one.
  static void flush_with_late_queueing(Lane& lane, Followed& followed, int64_t off_core_since_ns) {
    SampleRecord& sample = followed.sample;
    const int64_t queued_ns =
        std::min(followed.queueing.beyond(off_core_since_ns), unexplained_ns(sample));
    if (queued_ns < kMillisecond) return flush(lane, followed);
    SampleRecord queued = sample;
    sample.weight_ns -= queued_ns;
    flush(lane, followed);
    queued.weight_ns = followed.queueing.take_ahead(queued_ns);
    queued.cpu_us = 0;
    queued.queued_us = queued_ns / 1000;
    queued.reason = SampleReason::kStarved;
    if (queued.stack) lane.samples.append(queued);
  }

  static int64_t unexplained_ns(const SampleRecord& sample) {
    return static_cast<int64_t>(sample.weight_ns) -
           1000 * (int64_t{sample.cpu_us} + sample.queued_us);
  }

  static Id label_of_library(Lane& lane, std::string_view name) {
    if (name.empty()) return 0;
    const uint64_t key = key_of(Key::kLibrary, name);
    const Id label = lane.find(key);
    return label ? label : lane.define_label(key, LabelKind::kLibrary, name);
  }

  void keep_files_open(Followed& followed) {
    if (followed.files.is_kept_open() || !threads_to_keep_open_) return;
    --threads_to_keep_open_;
    followed.files.keep_open();
  }

  void close_files(Followed& followed) {
    threads_to_keep_open_ += followed.files.is_kept_open();
    followed.files.close();
  }

  static void flush(Lane& lane, Followed& followed) {
    SampleRecord& sample = followed.sample;
    if (sample.weight_ns && sample.stack) lane.samples.append(sample);
    sample.weight_ns = sample.cpu_us = sample.queued_us = 0;
  }

  std::optional<Id> read_stack(Lane& lane, const PyThreadState* address) {
    snapshot_.clear();
    positions_.clear();
    begin_reading_frames();
    PyThreadState thread;
    const Frame* next = nullptr;
    if (!os::read_memory(&thread, address, sizeof thread) ||
        !os::read_memory(&next, cpython::current_frame_slot(thread), sizeof next)) {
      return std::nullopt;
    }
    read_tick_ = now();
    Frame frame;
    const Frame* passed = nullptr;
    for (size_t steps = 0; next && steps < 2 * kDeepestStack; ++steps, next = frame.previous) {
      // Frames that are reused during the reading can form a loop.
      if (next == passed || !snapshot_.read(frame, next)) return std::nullopt;
      if (cpython::is_overwritten(frame)) return std::nullopt;
      if (std::has_single_bit(steps)) passed = next;
      if (cpython::is_placeholder(frame)) continue;
      positions_.push_back({next, cpython::code_of(frame), cpython::instruction_of(frame),
                            cpython::local_of(frame, 0)});
    }
    if (next) lane.tape().count(Loss::kStackCut);
    if (!next && !positions_.empty() && !cpython::can_be_outermost(frame)) return std::nullopt;

    Id stack = 0, module = 0;
    uint64_t chain = 0;
    for (auto position = positions_.rbegin(); position != positions_.rend(); ++position) {
      const auto [frame_address, code, instruction, first_local] = *position;
      if (code == stack_settings.module_call) {
        chain = extend_chain(chain, first_local);
        if (const Id named = published_module(chain)) module = named;
      }
      const auto line = line_of(lane, code, instruction, os::read_memory);
      const auto defined =
          line ? define_code(lane, code, chain != 0, os::read_memory) : std::nullopt;
      if (!defined) return std::nullopt;
      if (*line && defined->origin != CodeOrigin::kTapeline) {
        stack = define_frame(lane, stack, defined->id, *line, module);
      }
    }
    return stack;
  }

  const bool stacks_, resident_size_, is_left_on_;
  PyInterpreterState* const interpreter_;
  std::unordered_map<uint32_t, Followed> followed_;
  std::vector<FramePosition> positions_;
  Snapshot snapshot_;
  Reasons reasons_;
  Awaits awaits_;
  ThreadNames names_;
  std::optional<kernel::CoreUse> core_use_;
  int threads_to_keep_open_ = 0;
  int64_t core_use_ns_ = os::monotonic_ns(), core_use_interval_ns_ = kCoreUseIntervalNs;
  Tick read_tick_ = 0;
  uint64_t round_ = 0;
  int64_t previous_round_ns_ = os::monotonic_ns();
  int64_t resident_bytes_ = 0;
  int64_t next_resident_ns_ = 0, next_census_ns_ = 0, cores_full_until_ns_ = 0;
  const int cores_ = os::usable_cores();

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  os::QuietThread thread_;
};

Sampler* sampler = nullptr;

}  // namespace

void record_gauge(Lane& lane, LabelKind kind, double value) {
  const uint64_t key = key_of(Key::kAnnotation, static_cast<uint64_t>(kind));
  const Id label = lane.find(key);
  lane.point(label ? label : lane.define_label(key, kind, ""), 0, value);
}

bool can_sample_stacks() {
  const char probe = 0;
  char copy;
  return cpython::kKnowsFrames && os::read_memory(&copy, &probe, 1);
}

void start_sampler(bool stacks, bool resident_size, bool is_left_on) {
  static std::once_flag fork_handler;
  // A fork that bypasses Python's hooks leaves the child an object with no thread behind it.
  std::call_once(fork_handler, os::at_fork, nullptr, nullptr, [] { sampler = nullptr; });
  if (!sampler && (stacks || resident_size))
    sampler = new Sampler(stacks, resident_size, is_left_on);
}

void stop_sampler() { delete std::exchange(sampler, nullptr); }

}  // namespace tapeline
