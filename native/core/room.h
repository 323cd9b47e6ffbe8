// Finds room for a file's chunks: in what it has, else from the budget, else by dropping its oldest
// events. Safe to call from any thread. Functions that return int give 0 or an errno.
#pragma once

#include <optional>

#include "core/budget.h"
#include "core/options.h"
#include "core/ring.h"

namespace tapeline {

class Room {
 public:
  Room(const TapeOptions& options, Header& header, void (*on_new_stretch)());

  // Before the file is made. ENOSPC if there is no room even for its header.
  int enter();
  // ENOBUFS if nothing makes room for it. A ring may drop the chunk itself, if it has events.
  int place(const os::File& file, Chunk& chunk, const ChunkRequest& request);
  // So that `place` seldom has to, on a thread of the program.
  bool wants_tending() const;
  int tend(const os::File& file);
  bool reserve_beside(uint64_t bytes);
  void leave();

  // The rest never touches the file.
  size_t largest_chunk() const;
  uint64_t likely_bytes() const { return likely_bytes_; }
  uint64_t file_bytes() const { return space_.file_bytes(); }
  void hand_out(const std::shared_ptr<Chunk>& chunk);
  void take_back(const Chunk& chunk);
  Ring* ring() { return ring_ ? &*ring_ : nullptr; }

 private:
  uint64_t spare() const;
  Budget::Request request_for(uint64_t bytes);
  bool grow(uint64_t bytes);
  int make_room(const os::File& file, uint64_t bytes);
  void describe_job();
  void watch_disk(const os::File& file);

  Header& header_;
  Space space_{header_};
  std::optional<Ring> ring_;
  std::atomic<uint64_t> likely_bytes_, changes_{0};
  std::atomic<bool> is_nearly_full_{false}, is_tended_{false};

  std::mutex mutex_;  // held while room is made, which the chunks that fit do not wait for
  Budget budget_;
  bool has_left_ = false;
};

}  // namespace tapeline
