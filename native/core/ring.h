// Lets a file that may not grow reuse the room of its oldest chunks.
//
// Time is cut into stretches, each about a sixteenth of the file. When one begins, every lane
// forgets what it has defined, so its records need older notes only through the spans that were
// open then. When room runs out, the oldest stretch goes, and what is still needed of it is
// restated. Its steps go into the history.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "core/carryover.h"
#include "core/history.h"
#include "core/space.h"

namespace tapeline {

class Ring {
 public:
  Ring(Header& header, Space& space, void (*on_new_stretch)());

  // These are quick, never touch the file, and are safe to call from any thread.
  void add(const std::shared_ptr<Chunk>& chunk, uint64_t stretch_bytes);
  void release(const Chunk& chunk);  // before its memory goes
  void begin_stretch();
  void note_resume(Tick tick);
  bool still_defines(Id id);
  // The newest two stay, because threads may not have noticed yet that the older one has ended.
  bool can_drop();
  int64_t oldest_event_ns();
  Tick start_of_stretch();
  size_t held_chunks() const { return held_chunks_; }
  uint64_t restated_bytes() const { return restated_bytes_; }

  // One thread at a time. Returns 0 or an errno.
  int drop_oldest(const os::File& file);
  // When even the newest events find no room. It takes effect with the next drop.
  void shrink_history() { history_.shrink(); }

 private:
  static constexpr uint64_t kHeld = ~uint64_t{0};

  struct Member {
    std::shared_ptr<Chunk> chunk;
    uint64_t first_stretch;
    uint64_t last_stretch = kHeld;
  };

  struct Stretch {
    uint64_t number;
    Tick start;
    int64_t start_ns;
    std::vector<Id> open_ids;  // of the spans that were open at its start, and of counted lines
  };

  void begin_stretch_locked();
  int drop_oldest_stretch(const os::File& file);
  std::vector<Contents::Entry> entries();
  void remember_until(Contents& contents, uint64_t stretch, Tick horizon);
  template <class NextSize>
  int restate(const os::File& file, ChunkKind kind, Tick horizon, std::string_view records,
              NextSize next_size);

  Header& header_;
  Space& space_;
  void (*const on_new_stretch_)();
  std::atomic<size_t> held_chunks_{0};
  std::atomic<uint64_t> restated_bytes_{0};

  std::mutex mutex_;
  std::map<uint64_t, Member> members_;  // by sequence
  std::deque<Stretch> stretches_;
  uint64_t added_in_stretch_ = 0;
  std::deque<Tick> resumes_;  // from the last one before the horizon
  std::unordered_set<Id> restated_ids_;

  // The dropping thread's.
  Carryover carryover_;
  Tick horizon_ = 0;
  std::vector<Extent> restated_;
  uint64_t restatements_ = 0;
  History history_;
};

}  // namespace tapeline
