// Keeps a file within a size by reusing its oldest chunks. The tape's lock guards everything here.
//
// Time is cut into stretches, each a sixteenth of the ring. When one begins, every lane forgets
// what it has defined, so its records need older notes only through the spans that were open then.
// When room runs out, the oldest stretch goes, and what is still needed of it is restated.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "core/format.h"
#include "core/os.h"
#include "core/past.h"

namespace tapeline {

class Ring {
 public:
  // `header` must stay mapped for as long as chunks are added.
  Ring(FileHeader& header, void (*on_new_stretch)());

  // Returns 0 or an errno, which is ENOBUFS when threads hold every chunk.
  int add_chunk(const os::File& file, ChunkKind kind, uint32_t lane, ChunkHeader** chunk);
  void release(const ChunkHeader& chunk);
  // Whether the share of the file that is set aside for lasting notes has this much left.
  bool reserve_lasting(size_t bytes);

  void note_resume(Tick tick) { resumes_.push_back(tick); }
  bool still_defines(Id id) const { return past_.defines(id); }
  size_t chunk_bytes() const { return chunk_bytes_; }

 private:
  static constexpr uint64_t kHeld = ~uint64_t{0};

  struct Chunk {
    uint64_t offset;
    ChunkKind kind;
    uint32_t lane;
    uint64_t first_stretch;
    uint64_t last_stretch = kHeld;
  };

  struct Stretch {
    uint64_t number;
    Tick start;
    std::vector<Id> open_ids;  // the labels and stacks of the spans that were open at its start
  };

  size_t spare_chunks() const { return free_.size() + unmade_; }
  int place(const os::File& file, ChunkHeader head, uint64_t* offset, ChunkHeader** chunk);
  std::string_view read(const os::File& file, const Chunk& chunk);
  void begin_stretch(const os::File& file);
  int drop_oldest_stretch(const os::File& file);
  void remember_until(const os::File& file, const Stretch& oldest_kept);
  template <class NextSize>
  int restate(const os::File& file, ChunkKind kind, std::string_view records, NextSize next_size);

  FileHeader& header_;
  void (*const on_new_stretch_)();
  const size_t chunk_bytes_;
  size_t lasting_room_;
  const size_t most_chunks_, chunks_per_stretch_;
  size_t unmade_, added_in_stretch_ = 0;
  uint64_t sequence_ = 0;

  std::map<uint64_t, Chunk> chunks_;  // by sequence
  std::deque<uint64_t> free_;         // offsets, oldest first: a reader may still be copying them
  std::vector<uint64_t> restated_;    // offsets
  std::deque<Stretch> stretches_{{0, 0, {}}};
  std::deque<Tick> resumes_;
  Past past_;
  std::string buffer_;
};

}  // namespace tapeline
