// What a ring must remember of the records that it drops: the allocations that are still alive,
// and the notes that they, the open spans and the living threads refer to.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/format.h"

namespace tapeline {

class Carryover {
 public:
  // Takes in the records of [from, to), in any order. `settle` follows.
  void add_allocations(std::string_view records, Tick from, Tick to);
  void add_frees(std::string_view records, Tick from, Tick to);
  // What was allocated before `resumed` may have been freed unseen. Keeps the `most` largest, and
  // returns how many it had to forget.
  size_t settle(Tick resumed, size_t most);

  // Of `notes`, which begin with a copy of those kept last time, keeps what `ids`, `lanes` and the
  // allocations need.
  void keep_notes(std::string_view notes, std::vector<Id> ids,
                  const std::unordered_set<uint32_t>& lanes);

  std::vector<AllocationRecord> allocations() const;
  const std::string& notes() const { return notes_; }  // each after those that it refers to
  std::unordered_set<Id> take_ids() { return std::move(ids_); }  // that those notes define

 private:
  struct Block {
    AllocationRecord record;  // only its tick, for a free
    bool is_alive;
  };

  std::unordered_map<uint64_t, Block> blocks_;  // the latest event at each address
  std::string notes_;
  std::unordered_set<Id> ids_;
};

}  // namespace tapeline
