// A row for each step that a ring has dropped. When they outgrow their room, the oldest are merged
// into ranges, which grow wider as the run goes on.
#pragma once

#include <deque>
#include <functional>

#include "core/bundle.h"

namespace tapeline {

class StepRows {
 public:
  using StandsAlone = std::function<bool(const StepRecord&)>;

  void add(const std::vector<StepRecord>& steps);
  // Writes full blocks, and adds the rest to the index. `unused` gets the room that is free once
  // that holds. Returns 0 or an errno.
  int save(const os::File& file, Space& space, uint64_t most_bytes, const StandsAlone& stands_alone,
           Bundle& index, std::vector<Extent>& unused);
  void clear(std::vector<Extent>& unused);

  // Of the bundles that hold.
  int64_t first_block() const { return next_block_ - blocks_.size(); }
  int64_t next_block() const { return next_block_; }

 private:
  void merge(const StepRangeRecord& range, const StandsAlone& stands_alone);
  void merge_oldest_block(const os::File& file, const StandsAlone& stands_alone);

  std::map<uint16_t, std::vector<StepRangeRecord>> ranges_;  // by loop
  size_t range_count_ = 0;
  uint64_t width_ = 2;                      // the most steps in a range
  std::deque<std::vector<Extent>> blocks_;  // which are in the file only
  uint64_t block_bytes_ = 0;
  int64_t next_block_ = 1;
  ChunkHeader head_ = chunk_header(ChunkKind::kBundle, kRowsLane);
  std::deque<StepRecord> newest_;
};

}  // namespace tapeline
