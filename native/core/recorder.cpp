#include "core/recorder.h"

#include <cerrno>
#include <mutex>
#include <vector>

#include "core/os.h"

namespace tapeline {
namespace {

using detail::changes;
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

void announce_change() { ++changes; }

void activate() {
  shared->active = shared->tape.get();
  ++generation;
  announce_change();
}

void deactivate(const Tape* tape) {
  if (!tape || !shared->active.compare_exchange_strong(tape, nullptr)) return;
  ++generation;
  announce_change();
}

void release_lane(void* = nullptr) {
  std::unique_ptr<Lane> lane(thread_state.lane);
  if (lane) lane->changes_seen = thread_state.changes;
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
  announce_change();
}

}  // namespace

int start_recording(TapeOptions options) {
  static std::once_flag fork_handler;
  std::call_once(fork_handler, os::at_fork, nullptr, nullptr, forget_parent);

  const std::lock_guard lock(shared->mutex);
  if (shared->tape) return EALREADY;
  auto tape = std::make_shared<Tape>(options, deactivate, announce_change);
  if (const int error = tape->create()) return error;
  shared->tape = std::move(tape);
  shared->lanes = 0;
  if (!options.is_paused) activate();
  shared->tape->start_keeper();
  return 0;
}

void pause_recording() {
  {
    const std::lock_guard lock(shared->mutex);
    if (!shared->active) return;
    deactivate(shared->tape.get());
    shared->tape->set_paused(true);
    shared->idle_lanes.clear();
  }
  release_lane();
}

bool resume_recording() {
  const std::lock_guard lock(shared->mutex);
  if (shared->tape && !shared->active && shared->tape->set_paused(false)) {
    shared->idle_lanes.clear();  // a stall leaves them
    activate();
  }
  return shared->active;
}

std::shared_ptr<Tape> current_tape() {
  const std::lock_guard lock(shared->mutex);
  return shared->tape;
}

int stop_recording(FileState state) {
  std::shared_ptr<Tape> tape;
  {
    const std::lock_guard lock(shared->mutex);
    tape = std::move(shared->tape);
    deactivate(tape.get());
    shared->idle_lanes.clear();
  }
  release_lane();
  return tape ? tape->close(state) : 0;
}

Lane* detail::change_lane() {
  // Read first, so that a change from here on is noticed at the next event.
  const uint64_t seen = changes;
  if (Lane* lane = thread_state.lane; lane && lane->generation() == generation) {
    lane->forget_definitions();
    thread_state.changes = seen;
    return lane;
  }
  if (lane_keepers) return nullptr;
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
        if (lane->changes_seen != seen) lane->forget_definitions();
      }
    }
    thread_state = {seen, lane.get()};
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
  // The handle's generation is the current one, so its lane lives and no other has its address.
  if (thread_state.lane == handle.lane) [[likely]] {
    return handle.lane->end(handle.span, tick);
  }
  const std::lock_guard lock(shared->mutex);
  if (handle.generation == generation) handle.lane->end_from_elsewhere(handle.span, tick);
}

}  // namespace tapeline
