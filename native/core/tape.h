// One process's file: hands out chunks, and keeps the header. Safe to call from any thread.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "core/clock.h"
#include "core/format.h"
#include "core/notes.h"
#include "core/ring.h"

namespace tapeline {

struct TapeOptions {
  std::string path;
  // The file of the process that this one was forked from. This tape ends when that one is stopped.
  std::string leader = {};
  uint64_t most_bytes = 0;  // 0 for no limit
  bool is_ring = false;     // what to do at the limit: drop the oldest events, or end
  bool is_paused = false;
  Id first_id = 1;
};

class Tape {
 public:
  static constexpr uint64_t kSmallestRing = 1'000'000;

  // `on_end` is called, once, if the tape ends by itself. Neither function may take a lock.
  Tape(TapeOptions options, void (*on_end)(const Tape*), void (*on_new_stretch)());
  ~Tape();

  int create();  // 0 or an errno
  // A chunk of at least `needed` bytes, or null. The caller releases it.
  ChunkHeader* add_chunk(ChunkKind kind, uint32_t lane, size_t needed, size_t wanted);
  void release(ChunkHeader* chunk);
  void close(FileState state);
  void count(Loss loss);
  void add_cost(Chore chore, Cost cost);
  // On a network filesystem, sends what was written to the server; at most once a second.
  void sync_if_due();

  // For lasting notes, which are written while paused too. A repeated one takes no more room.
  bool note(NoteKind kind, Numbers numbers, Texts texts = {});
  bool has_source(std::string_view file);

  bool set_paused(bool paused);  // false once the tape has ended
  // For an allocation that was there before the start or the resume. A ring needs rising ticks.
  Tick tick_of_found() const { return options_.is_ring ? now() : resumed_at_.load(); }

  Id next_id();
  size_t longest_text() const { return longest_text_; }
  int error();

 private:
  int append_chunk(const os::File& file, ChunkHeader head, size_t needed, size_t wanted,
                   ChunkHeader** chunk);
  bool leader_has_stopped() const;
  void close_locked(FileState state, int error);

  const TapeOptions options_;
  void (*const on_end_)(const Tape*);
  void (*const on_new_stretch_)();
  std::atomic<uint64_t> ids_;
  std::atomic<int64_t> next_sync_ns_{0};
  std::atomic<Tick> resumed_at_{0};
  bool on_network_ = false;
  size_t longest_text_ = kLongestText;

  std::mutex mutex_;
  FileHeader* header_ = nullptr;  // null once closed
  uint64_t identity_ = 0;
  int error_ = 0;
  std::optional<Ring> ring_;

  std::mutex lasting_mutex_;  // taken before `mutex_`
  std::unordered_map<uint64_t, char*> lasting_by_key_;
  Stream lasting_{*this, ChunkKind::kNotes, kLastingLane, Stream::FullChunks::kKeep};
};

}  // namespace tapeline
