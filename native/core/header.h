// A file's header. The true one is in private memory, and the file gets a copy. So a copy that
// differs shows that someone else has written the file. Safe to call from any thread.
#pragma once

#include <mutex>

#include "core/format.h"
#include "core/mapping.h"

namespace tapeline {

class Header {
 public:
  FileHeader get();

  template <class Change>
  void change(Change change) {
    const std::lock_guard lock(mutex_);
    check_mapping();
    change(value_);
    publish();
  }

  void count(Loss loss, uint64_t times = 1) {
    change([&](FileHeader& header) { header.losses[static_cast<size_t>(loss)] += times; });
  }

  // These return 0 or an errno.
  int write_page(const os::File& file);
  // From then on every change is in the file at once.
  int map(const os::File& file);
  // Writes the changes, unless it is mapped. One thread at a time.
  int save(const os::File& file);

  // Once the file is lost, nothing more is written to it. `file` is for a header that is not
  // mapped.
  bool is_lost(const os::File* file = nullptr);
  std::atomic<bool>& lost_flag() { return is_lost_; }

 private:
  void check_mapping();
  void publish();

  std::mutex mutex_;
  FileHeader value_{}, saved_{};
  std::atomic<bool> is_lost_{false};
  Mapping mapping_;
};

}  // namespace tapeline
