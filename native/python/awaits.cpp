#include "python/awaits.h"

#include <algorithm>
#include <mutex>

#include "core/hash.h"
#include "python/codes.h"

namespace tapeline {
namespace {

constexpr int64_t kShortestIntervalNs = 100'000'000;
constexpr size_t kLongestChain = 64;

struct Slot {
  const OpenSpan* span;
  uint32_t lane;
};

// Lanes, and so their slots, last for as long as their generation.
struct Followed {
  std::mutex mutex;
  uint64_t generation = 0;
  std::vector<Slot> slots;
};

Followed& followed() {
  // A forked child abandons its parent's, whose lock another thread may have held.
  static Followed* all = (os::at_fork(nullptr, nullptr, [] { all = new Followed; }), new Followed);
  return *all;
}

std::vector<Slot> slots_of(uint64_t generation) {
  Followed& all = followed();
  const std::lock_guard lock(all.mutex);
  return all.generation == generation ? all.slots : std::vector<Slot>{};
}

}  // namespace

void follow_slot(const Lane& lane, OpenSpan& slot) {
  Followed& all = followed();
  const std::lock_guard lock(all.mutex);
  slot.is_followed = true;
  if (lane.generation() < all.generation) return;
  if (std::exchange(all.generation, lane.generation()) != lane.generation()) all.slots.clear();
  all.slots.push_back({&slot, lane.number()});
}

void Awaits::look(Lane& lane) {
  const int64_t before = os::monotonic_ns();
  if (before < next_look_ns_) return;
  const int64_t cpu_before = os::thread_cpu_ns(os::thread_id());
  for (const Slot& slot : slots_of(lane.generation())) {
    // As a copy, since its thread changes it, and frees it when the recording ends.
    OpenSpan span;
    if (os::read_memory(&span, slot.span, sizeof span) && span.start && span.owner) {
      look_at(lane, slot.lane, span, seen_[slot.span]);
    }
  }
  // Thousands of coroutines are looked at less often.
  const int64_t cost = os::thread_cpu_ns(os::thread_id()) - cpu_before;
  next_look_ns_ = before + std::max(kShortestIntervalNs, 200 * cost);
}

// Only what has not moved between two looks is written, so a server's quick requests take no room.
void Awaits::look_at(Lane& lane, uint32_t its_lane, const OpenSpan& span, Seen& seen) {
  begin_reading_frames();
  const AwaitState state = read_chain(span.owner);
  uint64_t position = mix(span.start, static_cast<uint64_t>(state));
  for (const FramePosition& frame : chain_) {
    position = mix(position, reinterpret_cast<uintptr_t>(frame.instruction));
  }
  AwaitRecord record{now(), span.start, seen.since, its_lane, 0, AwaitState::kUnknown, 0};
  if (position != seen.position) {
    if (seen.is_written) lane.awaits.append(record);
    seen = {position, record.tick};
  } else if (!seen.is_written || seen.forgettings != lane.forgettings()) {
    record.stack = define_chain(lane);
    record.state = state;
    if (state != AwaitState::kRunning && !record.stack) return;
    seen.is_written = lane.awaits.append(record);
    seen.forgettings = lane.forgettings();
  }
}

AwaitState Awaits::read_chain(const void* owner) {
  chain_.clear();
  const auto* address = static_cast<const cpython::Frame*>(owner);
  bool only_awaits = false;
  while (address && chain_.size() < kLongestChain) {
    const auto found = cpython::read_resumable(address, os::read_memory);
    if (found && found->is_running && chain_.empty()) return AwaitState::kRunning;
    if (!found || !found->is_suspended) break;
    const cpython::Frame& frame = found->frame;
    chain_.push_back({address, cpython::code_of(frame), cpython::instruction_of(frame), nullptr});
    // What a plain generator has at hand may be any that it iterates over.
    only_awaits |= !found->is_generator;
    address = only_awaits ? cpython::frame_awaited_by(frame, address, os::read_memory) : nullptr;
  }
  if (chain_.empty()) return AwaitState::kUnknown;
  return only_awaits ? AwaitState::kAwaiting : AwaitState::kYielded;
}

Id Awaits::define_chain(Lane& lane) {
  Id stack = 0;
  for (const FramePosition& position : chain_) {
    const auto line = line_of(lane, position.code, position.instruction, os::read_memory);
    const auto code =
        line ? define_code(lane, position.code, false, os::read_memory) : std::nullopt;
    if (!code) return 0;
    if (*line && code->origin != CodeOrigin::kTapeline) {
      stack = define_frame(lane, stack, code->id, *line, 0);
    }
  }
  return stack;
}

}  // namespace tapeline
