// A simulated device's streams. Each is a worker thread that does its work in order.
//
// A stream keeps its own timetable, and its thread sleeps until each entry is due. So work really
// runs after its launch has returned, and yet a busy machine changes no planted time.
#pragma once

#include <time.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace sim {

inline int64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

// Never destroyed.
class Stream {
 public:
  using OnDone = std::function<void(int64_t start_ns, int64_t end_ns)>;

  void queue(int64_t duration_ns, OnDone on_done = nullptr, int64_t not_before_ns = 0) {
    const std::lock_guard lock(mutex_);
    std::call_once(started_, [&] { std::thread(&Stream::run, this).detach(); });
    const int64_t start_ns = std::max({now_ns(), busy_until_ns_, not_before_ns});
    busy_until_ns_ = start_ns + duration_ns;
    entries_.push_back({start_ns, busy_until_ns_, std::move(on_done)});
    changed_.notify_all();
  }

  int64_t busy_until_ns() {
    const std::lock_guard lock(mutex_);
    return busy_until_ns_;
  }

  void synchronize() {
    std::unique_lock lock(mutex_);
    const size_t target = done_ + entries_.size();
    changed_.wait(lock, [&] { return done_ >= target; });
  }

 private:
  struct Entry {
    int64_t start_ns, end_ns;
    OnDone on_done;
  };

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !entries_.empty(); });
      const Entry entry = entries_.front();
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::nanoseconds(entry.end_ns - now_ns()));
      if (entry.on_done) entry.on_done(entry.start_ns, entry.end_ns);
      lock.lock();
      entries_.pop_front();
      ++done_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::once_flag started_;
  std::deque<Entry> entries_;
  size_t done_ = 0;
  int64_t busy_until_ns_ = 0;
};

inline constexpr int kDevices = 2, kStreams = 4;

// How the device tells the stand-ins for CUDA's libraries what it does. Without them, these only
// queue and wait.
struct Runtime {
  void (*launch)(Stream&, int device, int stream, const char* kernel, int64_t duration_ns) =
      [](Stream& on, int, int, const char*, int64_t duration_ns) { on.queue(duration_ns); };
  void (*copy)(Stream&, int device, int stream, bool from_host, bool to_host,
               size_t bytes) = [](Stream& on, int, int, bool, bool, size_t) { on.queue(5'000); };
  void (*synchronize)(Stream&) = [](Stream& on) { on.synchronize(); };
  void (*allocated)(void* address, size_t bytes, int device) = [](void*, size_t, int) {};
  void (*freed)(void* address) = [](void*) {};
};

extern Runtime runtime;
Stream& stream_of(int device, int stream);

}  // namespace sim
