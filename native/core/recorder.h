// The process's one recording: starts and stops it, and gives each thread its lane.
//
// Every start and stop makes a new generation. Stopping waits for nobody: a thread notices at its
// next event that its lane is of an old generation, and unmaps it then.
#pragma once

#include <atomic>
#include <string>

#include "core/lane.h"

namespace tapeline {

// Both return 0 or an errno: why the file could not be created, or why it had ended early.
int start_recording(const std::string& path, const std::string& leader);
int stop_recording(FileState state);

namespace detail {
struct ThreadState {
  uint64_t generation;
  Lane* lane;
};
inline std::atomic<uint64_t> generation{0};  // odd while recording
inline thread_local constinit ThreadState thread_state{};
Lane* change_lane();
}  // namespace detail

inline bool is_recording() { return detail::generation.load(std::memory_order_relaxed) & 1; }

// Null when not recording. Valid until this thread calls it again.
inline Lane* current_lane() {
  const detail::ThreadState state = detail::thread_state;
  if (state.generation == detail::generation.load(std::memory_order_relaxed)) [[likely]] {
    return state.lane;
  }
  return detail::change_lane();
}

// A span that may end on any thread, or after its recording has stopped.
struct SpanHandle {
  OpenSpan* span = nullptr;
  Lane* lane = nullptr;
  uint64_t generation = 0;
};

inline SpanHandle handle_of(Lane& lane, OpenSpan* span) { return {span, &lane, lane.generation()}; }

void end_span(const SpanHandle& handle);

}  // namespace tapeline
