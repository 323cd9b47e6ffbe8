// A lane's memory of what it has defined, from key to id. It forgets everything when it is full,
// which bounds its size and costs only a repeated note.
#pragma once

#include <vector>

#include "core/format.h"

namespace tapeline {

class InternCache {
 public:
  Id find(uint64_t key) const {
    for (size_t index = key & mask_;; index = (index + 1) & mask_) {
      const Entry& entry = entries_[index];
      if (entry.key == key || !entry.id) return entry.id;
    }
  }

  void insert(uint64_t key, Id id) {
    if (2 * count_ >= entries_.size()) make_room();
    size_t index = key & mask_;
    while (entries_[index].id) index = (index + 1) & mask_;
    entries_[index] = {key, id};
    ++count_;
  }

 private:
  struct Entry {
    uint64_t key;
    Id id;
  };
  static constexpr size_t kSmallest = 256, kLargest = 256 << 10;

  void make_room() {
    const bool forget = entries_.size() == kLargest;
    std::vector<Entry> old(forget ? kLargest : 2 * entries_.size());
    old.swap(entries_);
    mask_ = entries_.size() - 1;
    count_ = 0;
    if (forget) return;
    for (const Entry& entry : old) {
      if (entry.id) insert(entry.key, entry.id);
    }
  }

  std::vector<Entry> entries_{kSmallest};
  size_t mask_ = kSmallest - 1;
  size_t count_ = 0;
};

}  // namespace tapeline
