// What tapeline needs of a kind of device. Torch's devices implement it, and so do the hooks of
// `tapeline.register_device`. Any method may throw, which ends the use of that device.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace tapeline::gpu {

struct Queue {
  int device;
  int64_t stream;
};

using DeviceEvent = void*;  // null until it is first recorded

class Device {
 public:
  virtual ~Device() = default;

  virtual bool enabled() = 0;
  // The devices that the program has begun to use. Touching another one would initialise it.
  virtual std::vector<int> each_device() = 0;
  virtual int current() = 0;
  // Where the calling thread's work goes now. Nothing while that stream is capturing a graph.
  virtual std::optional<Queue> queue(int device) = 0;
  virtual void record(DeviceEvent& event, Queue queue) = 0;
  virtual bool is_finished(DeviceEvent event, int device) = 0;
  virtual double elapsed_ms(DeviceEvent from, DeviceEvent to, int device) = 0;
  virtual void synchronize(int device) = 0;
  // Locks a mutex whose holder may be inside one of the methods above.
  virtual void wait_for(std::mutex& mutex) { mutex.lock(); }
};

// Where ranges and marks go for another tool to show: NVTX, or a registered device's own.
class Annotator {
 public:
  virtual ~Annotator() = default;
  virtual void mark(const std::string& text) = 0;
  virtual void push(const std::string& text) = 0;
  virtual void pop() = 0;
};

}  // namespace tapeline::gpu
