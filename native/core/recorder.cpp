#include "core/recorder.h"

#include <cerrno>
#include <mutex>
#include <vector>

#include "core/os.h"

namespace tapeline {
namespace {

using detail::generation;
using detail::thread_state;

struct Shared {
  std::mutex mutex;
  std::shared_ptr<Tape> tape;
  std::atomic<const Tape*> active{nullptr};
  std::vector<std::unique_ptr<Lane>> idle_lanes;  // of threads that have ended
  uint32_t lanes = 0;
};

// Never destroyed: other threads may still record while the process runs its exit handlers.
Shared* shared = new Shared;

void deactivate(const Tape* tape) {
  if (tape && shared->active.compare_exchange_strong(tape, nullptr)) ++generation;
}

void release_lane(void* = nullptr) {
  std::unique_ptr<Lane> lane(thread_state.lane);
  thread_state = {};
  if (!lane) return;
  // Under the lock, because another thread may be ending one of this lane's spans.
  const std::lock_guard lock(shared->mutex);
  if (lane->generation() == generation) shared->idle_lanes.push_back(std::move(lane));
  lane.reset();
}

// The child has none of the mappings, and a lock may be held by a thread that it does not have
// either. So it abandons the parent's objects without touching them.
void forget_parent() {
  shared = new Shared;
  thread_state = {};
  generation = (generation | 1) + 1;
}

}  // namespace

int start_recording(const std::string& path, const std::string& leader) {
  static std::once_flag fork_handler;
  std::call_once(fork_handler, os::at_fork, nullptr, nullptr, forget_parent);

  const std::lock_guard lock(shared->mutex);
  if (shared->tape) return EALREADY;
  auto tape = std::make_shared<Tape>(path, leader, deactivate);
  if (const int error = tape->create()) return error;
  shared->active = tape.get();
  shared->tape = std::move(tape);
  shared->lanes = 0;
  ++generation;
  return 0;
}

int stop_recording(FileState state) {
  int error = 0;
  {
    const std::lock_guard lock(shared->mutex);
    if (const auto tape = std::move(shared->tape)) {
      deactivate(tape.get());
      tape->close(state);
      error = tape->error();
    }
    shared->idle_lanes.clear();
  }
  release_lane();
  return error;
}

Lane* detail::change_lane() {
  release_lane();
  std::unique_ptr<Lane> lane;
  {
    const std::lock_guard lock(shared->mutex);
    const uint64_t current = generation;
    if (current & 1 && shared->tape) {
      if (shared->idle_lanes.empty()) {
        lane = std::make_unique<Lane>(shared->tape, shared->lanes++, current);
      } else {
        lane = std::move(shared->idle_lanes.back());
        shared->idle_lanes.pop_back();
      }
    }
    thread_state = {current, lane.get()};
  }
  if (!lane) return nullptr;
  os::at_thread_exit(release_lane, lane.get());
  lane.release()->give_to_calling_thread();
  return thread_state.lane;
}

void end_span(const SpanHandle& handle) {
  if (!handle.span) return;
  const Tick tick = now();
  if (handle.generation != generation.load(std::memory_order_relaxed)) return;
  const detail::ThreadState state = thread_state;
  if (state.lane == handle.lane && state.generation == handle.generation) [[likely]] {
    return handle.lane->end(handle.span, tick);
  }
  const std::lock_guard lock(shared->mutex);
  if (handle.generation == generation) handle.lane->end_from_elsewhere(handle.span, tick);
}

}  // namespace tapeline
