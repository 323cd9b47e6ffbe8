// Times a device by recording an event before and after each piece of work.
//
// Nothing here waits for the device between start() and stop(). Finished events are collected on
// the threads that queue work: a thread of our own could ask about an event while another thread
// captures a graph, and CUDA then abandons the capture.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <string_view>

#include "core/format.h"
#include "gpu/device.h"

namespace tapeline::gpu {

// Ties a device's clock to the host's. An event happens after the call that records it and after
// any look that finds it unfinished, and before any look that finds it finished. The offset moves
// no further than these bounds force it to, which follows drift and needs no waiting.
class DeviceClock {
 public:
  void not_before(int64_t device_ns, int64_t host_ns) {
    offset_ns_ = std::max(offset_ns_, host_ns - device_ns);
  }
  void not_after(int64_t device_ns, int64_t host_ns) {
    offset_ns_ = std::min(offset_ns_, host_ns - device_ns);
  }
  int64_t host_ns(int64_t device_ns) const { return device_ns + offset_ns_; }

 private:
  int64_t offset_ns_ = 0;
};

// Never destroyed, so that its events serve the next recording and outlive the device's runtime.
class EventTimer {
 public:
  static constexpr int kCurrent = -1;             // as a device
  enum class Nesting { kOutermost, kInnermost };  // which of several nested pieces is timed

  EventTimer(std::string type, std::unique_ptr<Device> device, Nesting nesting);

  // With `synchronize`, waits for each device, so that its clock is exact from the first event on.
  void start(bool synchronize);
  void stop();
  // Collects what has finished, as begin() does.
  void poll();
  // In a forked child, which cannot use a device that its parent has used.
  void abandon_if_used();
  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  // `launcher_start` is that of the calling thread's span for this work, and names it for end().
  void begin(std::string_view name, int device, Tick launcher_start);
  void end(Tick launcher_start);

  // Graphs that any thread is capturing now.
  static inline std::atomic<int> captures{0};

 private:
  struct Piece {
    std::string name;
    Tick launcher_start = 0;
    uint32_t tid = 0;
    Queue queue{};
    DeviceEvent first = nullptr, last = nullptr;
    int64_t first_recorded_ns = 0, last_recorded_ns = 0;
    int64_t last_unfinished_ns = 0;  // when `last` was most recently found unfinished
  };
  struct StreamState {
    std::deque<Piece> pending;
    int64_t busy_until_ns = 0;
  };
  struct DeviceState {
    std::vector<DeviceEvent> pool;
    std::map<int64_t, StreamState> streams;
    DeviceEvent anchor = nullptr;  // a finished event, from which others are measured
    int64_t anchor_ns = 0;         // on the device's clock
    DeviceClock clock;
  };

  template <class Body>
  void guarded(Body body);
  Piece& open_piece();
  DeviceState& warmed_up(Queue queue);
  DeviceEvent record(DeviceState& state, Queue queue, int64_t& recorded_ns);
  void take_start_event(int device);
  void collect();
  void collect(int device, DeviceState& state, int64_t number, StreamState& stream);

  const std::string type_;
  const std::unique_ptr<Device> device_;
  const Nesting nesting_;
  std::atomic<bool> is_on_{false}, is_used_{false};
  bool is_abandoned_ = false;

  std::mutex mutex_;
  std::map<int, DeviceState> devices_;
  int64_t started_ns_ = 0, next_collection_ns_ = 0;
  size_t pending_ = 0, dropped_ = 0;
};

}  // namespace tapeline::gpu
