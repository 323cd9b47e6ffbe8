// What a ring keeps of the steps that it drops: their rows, and the slowest ones whole. For the
// dropping thread only. `format.h` says how it lies in the file.
#pragma once

#include <list>

#include "core/step_copy.h"
#include "core/step_finder.h"
#include "core/step_rows.h"

namespace tapeline {

class History {
 public:
  History(Header& header, Space& space) : header_(header), space_(space), finder_(header) {}

  // Before anything of [from, horizon) is dropped. `carryover` is that of `from`.
  void take_in(Contents& contents, const Carryover& carryover, Tick from, Tick horizon);
  // Writes what holds once the horizon has moved. `unused` gets the room that is free from then on.
  // Returns 0 or an errno.
  int save(const os::File& file, Tick horizon, std::vector<Extent>& unused);

  // Whether the index or the copy of a step could not be saved yet.
  bool lacks_room() const;
  void give_up_waiting();
  void shrink();  // by half, until the ring may grow

  uint64_t index_bytes() const { return bytes_in(index_); }
  void add_ids_to(std::unordered_set<Id>& ids) const;

 private:
  struct SlowStep {
    StepRecord step;
    uint64_t bytes = 0;  // 0 unless it is kept whole
    std::optional<Bundle> unsaved = {};
    int64_t bundle = 0;
    std::vector<Extent> extents = {};
    std::unordered_set<Id> ids = {};
  };

  uint64_t share(uint64_t divisor, uint64_t most_bytes) const;
  uint64_t room_for(const StepRecord& step) const;
  void let_go(SlowStep& slow);
  void trim();
  void note_anchors(Bundle& index);

  Header& header_;
  Space& space_;
  StepFinder finder_;
  StepRows rows_;
  std::list<SlowStep> slowest_;  // in the order of their claim to room
  int shrinkings_ = 0;
  uint64_t shrunk_at_ = 0;  // the size of the ring
  bool lacks_index_ = false;

  std::vector<Anchor> anchors_;  // ever further apart
  std::vector<Extent> index_, unused_;
  ChunkHeader index_head_ = chunk_header(ChunkKind::kBundle, kRestatedLane);
  ChunkHeader step_head_ = chunk_header(ChunkKind::kBundle, kSlowStepLane);
};

}  // namespace tapeline
