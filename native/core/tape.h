// One process's file: hands out chunks, and keeps the header. Safe to call from any thread.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "core/format.h"

namespace tapeline {

class Tape {
 public:
  // `leader` is the file of the process that this one was forked from, or empty: this tape ends
  // when that one is stopped. `on_end` is called, once, if the tape ends by itself.
  Tape(std::string path, std::string leader, void (*on_end)(const Tape*));
  ~Tape();

  int create();  // 0 or an errno
  // Null once the tape has ended. The caller unmaps the chunk.
  ChunkHeader* add_chunk(ChunkKind kind, uint32_t lane, size_t bytes);
  void close(FileState state);
  void count(Loss loss);
  // On a network filesystem, sends what was written to the server; at most once a second.
  void sync_if_due();

  Id next_id() { return ids_.fetch_add(1, std::memory_order_relaxed); }
  int error();

 private:
  bool leader_has_stopped() const;
  void close_locked(FileState state, int error);

  const std::string path_, leader_;
  void (*const on_end_)(const Tape*);
  std::atomic<Id> ids_{1};
  std::atomic<int64_t> next_sync_ns_{0};
  bool on_network_ = false;

  std::mutex mutex_;
  FileHeader* header_ = nullptr;  // null once closed
  uint64_t identity_ = 0;
  uint64_t size_ = 0;
  int error_ = 0;
};

}  // namespace tapeline
