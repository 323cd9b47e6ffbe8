#include "gpu/events.h"

#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

#include "gpu/work.h"

namespace tapeline::gpu {
namespace {

constexpr int kWarmUpEvents = 8;
constexpr size_t kMostPending = 1 << 16;
constexpr int64_t kCollectEveryNs = 1'000'000;
// Elapsed time is a float of milliseconds, which is good to a tenth of a microsecond for this long.
constexpr int64_t kOldestAnchorNs = 1'000'000'000;

// A registered device's hooks may themselves run operators and open spans.
thread_local constinit bool is_in_timer = false;

}  // namespace

EventTimer::EventTimer(std::string type, std::unique_ptr<Device> device, Nesting nesting)
    : type_(std::move(type)), device_(std::move(device)), nesting_(nesting) {}

template <class Body>
void EventTimer::guarded(Body body) {
  if (is_abandoned_ || std::exchange(is_in_timer, true)) return;
  device_->wait_for(mutex_);
  try {
    body();
  } catch (const std::exception& error) {
    is_on_ = false;
    // The events may be in any state, so they are left alone.
    devices_.clear();
    pending_ = 0;
    report("no_device_time", 1, "Timing " + type_ + " ended early: " + error.what());
  }
  mutex_.unlock();
  is_in_timer = false;
}

EventTimer::Piece& EventTimer::open_piece() {
  thread_local std::map<const EventTimer*, Piece> pieces;
  return pieces[this];
}

void EventTimer::start(bool synchronize) {
  guarded([&] {
    if (is_on_ || !device_->enabled()) return;
    started_ns_ = os::monotonic_ns();
    if (synchronize && !captures) {
      for (const int device : device_->each_device()) take_start_event(device);
    }
    is_on_ = true;
  });
}

void EventTimer::take_start_event(int device) {
  const auto queue = device_->queue(device);
  if (!queue) return;
  DeviceState& state = warmed_up(*queue);
  device_->synchronize(device);
  if (state.anchor) state.pool.push_back(state.anchor);
  // The device is idle, so the event happens as it is recorded.
  state.anchor = record(state, *queue, state.anchor_ns);
  state.clock = {};
  device_->synchronize(device);
}

EventTimer::DeviceState& EventTimer::warmed_up(Queue queue) {
  const auto [found, is_new] = devices_.try_emplace(queue.device);
  if (is_new) {
    is_used_ = true;
    // The first few events on a device are slow, and must not count as an operator's time.
    found->second.pool.resize(kWarmUpEvents);
    for (DeviceEvent& event : found->second.pool) device_->record(event, queue);
  }
  return found->second;
}

DeviceEvent EventTimer::record(DeviceState& state, Queue queue, int64_t& recorded_ns) {
  DeviceEvent event = nullptr;
  if (!state.pool.empty()) {
    event = state.pool.back();
    state.pool.pop_back();
  }
  recorded_ns = os::monotonic_ns();
  device_->record(event, queue);
  return event;
}

void EventTimer::begin(std::string_view name, int device, Tick launcher_start) {
  if (!is_on() || is_in_timer) return;
  Piece& piece = open_piece();
  if (piece.first && nesting_ == Nesting::kOutermost) return;
  guarded([&] {
    if (const auto known = devices_.find(piece.queue.device); known != devices_.end()) {
      if (piece.first) known->second.pool.push_back(piece.first);
    }
    piece.first = nullptr;
    if (!is_on_ || captures) return;
    if (device == kCurrent) {
      device = device_->current();
      // Torch has a current device even where the program has never used it.
      if (nesting_ == Nesting::kOutermost && !devices_.contains(device)) return;
    }
    const auto queue = device_->queue(device);
    if (!queue) return;
    // Here, and not between the two events, where it would count as the device's time.
    if (os::monotonic_ns() >= next_collection_ns_) collect();
    if (pending_ == kMostPending) {
      ++dropped_;
      return;
    }
    piece.name = name;
    piece.launcher_start = launcher_start;
    if (!piece.tid) piece.tid = os::thread_id();
    piece.queue = *queue;
    piece.first = record(warmed_up(*queue), *queue, piece.first_recorded_ns);
  });
}

void EventTimer::end(Tick launcher_start) {
  if (is_in_timer) return;
  Piece& piece = open_piece();
  if (!piece.first || piece.launcher_start != launcher_start) return;
  guarded([&] {
    const auto known = devices_.find(piece.queue.device);
    if (known == devices_.end()) return;
    DeviceState& state = known->second;
    const bool is_wanted = is_on_ && piece.first_recorded_ns >= started_ns_;
    if (!is_wanted || captures || !device_->queue(piece.queue.device)) {
      return state.pool.push_back(piece.first);
    }
    piece.last = record(state, piece.queue, piece.last_recorded_ns);
    state.streams[piece.queue.stream].pending.push_back(piece);
    ++pending_;
  });
  piece.first = nullptr;
}

void EventTimer::collect() {
  for (auto& [device, state] : devices_) {
    for (auto& [number, stream] : state.streams) collect(device, state, number, stream);
  }
  report("device_records_dropped", std::exchange(dropped_, 0),
         "Operators were not timed on the device: 65,536 earlier ones were still queued.");
  next_collection_ns_ = os::monotonic_ns() + kCollectEveryNs;
}

void EventTimer::collect(int device, DeviceState& state, int64_t number, StreamState& stream) {
  const auto between = [&](DeviceEvent from, DeviceEvent to) {
    return std::llround(device_->elapsed_ms(from, to, device) * 1e6);
  };
  struct Times {
    int64_t start_ns, duration_ns;
  };
  std::vector<Times> finished;
  for (Piece& piece : stream.pending) {
    const int64_t asked_ns = os::monotonic_ns();
    if (!device_->is_finished(piece.last, device)) {
      piece.last_unfinished_ns = asked_ns;
      break;
    }
    const int64_t seen_ns = os::monotonic_ns();
    const int64_t start_ns = state.anchor ? state.anchor_ns + between(state.anchor, piece.first)
                                          : piece.first_recorded_ns;
    const int64_t duration_ns = std::max<int64_t>(between(piece.first, piece.last), 0);
    state.clock.not_before(start_ns, piece.first_recorded_ns);
    state.clock.not_before(start_ns + duration_ns,
                           std::max(piece.last_recorded_ns, piece.last_unfinished_ns));
    state.clock.not_after(start_ns + duration_ns, seen_ns);
    if (!state.anchor || start_ns - state.anchor_ns > kOldestAnchorNs) {
      std::swap(state.anchor, piece.first);
      state.anchor_ns = start_ns;
    }
    finished.push_back({start_ns, duration_ns});
  }
  Lane* lane = finished.empty() ? nullptr : current_lane();
  for (const Times& times : finished) {
    const Piece& piece = stream.pending.front();
    // A step of the clock must not make a stream's work overlap, or come before its launch.
    const int64_t start_ns = std::max(
        {state.clock.host_ns(times.start_ns), stream.busy_until_ns, piece.first_recorded_ns});
    stream.busy_until_ns = start_ns + times.duration_ns;
    if (lane) {
      lane->device_work.append(WorkRecord{start_ns, times.duration_ns, piece.launcher_start,
                                          piece.tid, plain_label(*lane, kBetweenEvents, piece.name),
                                          stream_id(*lane, type_, device, number)});
    }
    state.pool.insert(state.pool.end(), {piece.first, piece.last});
    stream.pending.pop_front();
    --pending_;
  }
}

void EventTimer::poll() {
  guarded([&] {
    if (is_on_ && pending_ && !captures) collect();
  });
}

void EventTimer::stop() {
  if (!is_on_.exchange(false)) return;
  guarded([&] {
    // By asking, and not by synchronising, which would never return from a kernel that hangs.
    const int64_t deadline_ns = os::monotonic_ns() + kLongestWaitNs;
    while (!captures) {
      collect();
      if (!pending_ || os::monotonic_ns() > deadline_ns) break;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    report_unfinished(std::exchange(pending_, 0));
    for (auto& [device, state] : devices_) state.streams.clear();
  });
}

void EventTimer::abandon_if_used() {
  if (!is_used_) return;
  is_abandoned_ = true;
  is_on_ = false;
}

}  // namespace tapeline::gpu
