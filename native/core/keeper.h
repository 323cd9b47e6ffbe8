// A thread that does some work again and again, and that others can wait for with a time limit.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "core/os.h"

namespace tapeline {

class Keeper {
 public:
  using Duration = std::chrono::milliseconds;

  class Work {
   public:
    virtual void do_round(bool has_private_descriptors) = 0;
    virtual void end_rounds() = 0;

   protected:
    ~Work() = default;
  };

  explicit Keeper(Duration interval) : interval_(interval) {}

  // The thread keeps `work` alive, and `work` must keep this. Takes back a `stop` that timed out.
  bool start(std::shared_ptr<Work> work);
  // Both return false if the time ran out. The thread then carries on with what it was asked.
  bool stop(Duration patience);
  bool wait_for_round(uint64_t round, Duration patience);
  // Has a new round begin at once, and returns its number.
  uint64_t hurry();

 private:
  void run();

  const Duration interval_;
  std::mutex control_mutex_;  // for `thread_`; taken first
  os::QuietThread thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Work> work_;  // null unless the thread is going to do more rounds
  bool is_wanted_ = false, is_hurried_ = false;
  uint64_t rounds_begun_ = 0, rounds_done_ = 0;
};

}  // namespace tapeline
