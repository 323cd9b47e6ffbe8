#include "core/keeper.h"

#include <utility>

namespace tapeline {

bool Keeper::start(std::shared_ptr<Work> work) {
  const std::lock_guard control(control_mutex_);
  const std::lock_guard lock(mutex_);
  is_wanted_ = true;
  if (work_) return true;
  thread_.abandon();
  if (thread_.start([](void* self) -> void* { return static_cast<Keeper*>(self)->run(), nullptr; },
                    this)) {
    work_ = std::move(work);
  }
  return work_ != nullptr;
}

void Keeper::run() {
  const bool has_private_descriptors = os::use_private_descriptors();
  std::shared_ptr<Work> work;  // outlives the lock, since it may be the last to keep this
  std::unique_lock lock(mutex_);
  work = work_;
  const auto without_lock = [&](auto function) {
    lock.unlock();
    os::QuietThread::accept_faults();
    function();
    lock.lock();
  };
  while (is_wanted_) {
    while (changed_.wait_for(lock, interval_, [&] { return is_hurried_ || !is_wanted_; }),
           is_wanted_) {
      is_hurried_ = false;
      ++rounds_begun_;
      without_lock([&] { work->do_round(has_private_descriptors); });
      ++rounds_done_;
      changed_.notify_all();
    }
    without_lock([&] { work->end_rounds(); });
  }
  work_ = nullptr;
  changed_.notify_all();
}

bool Keeper::stop(Duration patience) {
  const std::lock_guard control(control_mutex_);
  std::unique_lock lock(mutex_);
  is_wanted_ = false;
  changed_.notify_all();
  if (!changed_.wait_for(lock, patience, [&] { return !work_; })) return false;
  lock.unlock();
  thread_.join();
  return true;
}

uint64_t Keeper::hurry() {
  const std::lock_guard lock(mutex_);
  is_hurried_ = true;
  changed_.notify_all();
  return rounds_begun_ + 1;
}

bool Keeper::wait_for_round(uint64_t round, Duration patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return rounds_done_ >= round; });
}

}  // namespace tapeline
