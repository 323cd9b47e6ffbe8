// The process's one recording: starts and stops it, and gives each thread its lane.
//
// Every start, stop, pause and resume makes a new generation. Stopping waits for nobody: a thread
// notices at its next event that its lane is of an old generation, and unmaps it then.
#pragma once

#include <atomic>
#include <string>

#include "core/lane.h"

namespace tapeline {

// Both return 0 or an errno: why the file could not be created, or why it had ended early.
int start_recording(TapeOptions options);
int stop_recording(FileState state);
void pause_recording();
bool resume_recording();  // false once the tape has ended, and while it stalls
// The tape, also while paused or after it has ended by itself. Null when stopped.
std::shared_ptr<Tape> current_tape();

namespace detail {
struct ThreadState {
  uint64_t changes;
  Lane* lane;
  // The stopwatch's. They are here because each thread-local variable costs a call to find.
  int hooks_until_timed = 0, widest_gap = 0;
};
inline std::atomic<uint64_t> generation{0};  // odd while recording
inline std::atomic<uint64_t> changes{0};     // of the generation, and of a ring's stretch
inline std::atomic<bool> in_full{true};
inline thread_local constinit ThreadState thread_state{};
inline thread_local constinit int lane_keepers = 0;
Lane* change_lane();
}  // namespace detail

inline bool is_recording() { return detail::generation.load(std::memory_order_relaxed) & 1; }

// Between the steps that `every` chooses, no span begins and no allocation is noted. That makes no
// new generation: what is open ends as usual, and the lanes keep what they have defined.
inline bool is_in_full() { return detail::in_full.load(std::memory_order_relaxed); }
// Returns whether that is a change.
inline bool set_in_full(bool in_full) { return detail::in_full.exchange(in_full) != in_full; }

// Null when not recording. Valid until this thread calls it again.
[[gnu::always_inline]] inline Lane* current_lane() {
  const detail::ThreadState& state = detail::thread_state;
  if (state.changes == detail::changes.load(std::memory_order_relaxed)) [[likely]] {
    return state.lane;
  }
  return detail::change_lane();
}

// While one exists, the thread's lane stays valid, although `current_lane` may become null.
struct KeepLane {
  KeepLane() { ++detail::lane_keepers; }
  ~KeepLane() { --detail::lane_keepers; }
};

// A span that may end on any thread, or after its recording has stopped.
struct SpanHandle {
  OpenSpan* span = nullptr;
  Lane* lane = nullptr;
  uint64_t generation = 0;
};

inline SpanHandle handle_of(Lane& lane, OpenSpan* span) { return {span, &lane, lane.generation()}; }

void end_span(const SpanHandle& handle);

}  // namespace tapeline
