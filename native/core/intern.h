// A lane's memory of what it has defined, from key to id. It forgets everything when it is full,
// which bounds its size and costs only a repeated note.
#pragma once

#include <utility>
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

  // For keys that come in the same order in every step. An operator pushes the table out of the
  // processor's cache, so the entry that followed this one last time is fetched ahead.
  enum Series { kLabels, kStacks };
  Id find_in_turn(uint64_t key, Series series) {
    size_t index = key & mask_;
    for (; entries_[index].key != key; index = (index + 1) & mask_) {
      if (!entries_[index].id) return 0;
    }
    entries_[std::exchange(previous_[series], index)].next = index;
    __builtin_prefetch(&entries_[entries_[index].next]);
    return entries_[index].id;
  }

  void insert(uint64_t key, Id id) {
    // Sparse while that is cheap: each extra probe is a branch that the processor guesses wrong.
    if ((entries_.size() < kLargest ? 4 : 2) * count_ >= entries_.size()) make_room();
    size_t index = key & mask_;
    while (entries_[index].id) index = (index + 1) & mask_;
    entries_[index] = {key, id, 0};
    ++count_;
  }

 private:
  struct Entry {
    uint64_t key;
    Id id;
    uint32_t next;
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
  uint32_t mask_ = kSmallest - 1;
  uint32_t previous_[2] = {};
  uint32_t count_ = 0;
};

}  // namespace tapeline
