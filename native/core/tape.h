// One process's file: hands out chunks, and says how the recording ended. Safe to call from any
// thread. Functions that return int give 0 or an errno.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "core/clock.h"
#include "core/keeper.h"
#include "core/notes.h"
#include "core/sink.h"

namespace tapeline {

class Tape final : public Keeper::Work, public std::enable_shared_from_this<Tape> {
 public:
  // `on_halt` is called when the tape ends or stalls by itself. Neither function may take a lock.
  Tape(TapeOptions options, void (*on_halt)(const Tape*), void (*on_new_stretch)());

  int create();
  // The keeper is the tape's own thread. It looks after the file, and writes a remote one.
  void start_keeper();
  // Waits a moment at most. `start_keeper` must follow.
  void stop_keeper();
  // Waits until the file has all that was recorded, for as long as its server makes progress.
  int flush();
  // Returns why the tape had ended early, if it had.
  int close(FileState state);
  // Around an exec, which leaves no time to close the tape, and may fail.
  void expect_exit(bool is_expected);

  // Gives the chunk at least `needed` bytes of memory. The caller releases it.
  bool add_chunk(const std::shared_ptr<Chunk>& chunk, size_t needed, size_t wanted);
  void release(Chunk& chunk);
  void count(Loss loss);
  uint64_t chunks_added() const { return chunks_; }
  void add_cost(RecorderTask task, Cost cost);
  // Whether the job has room for a file of this size beside this one. If so, it is booked.
  bool reserve_beside(uint64_t bytes);

  // For lasting notes, which are written while paused too. A repeated one takes no more room.
  bool note(NoteKind kind, Numbers numbers, Texts texts = {});
  bool has_source(std::string_view file);

  bool set_paused(bool paused);  // false once the tape has ended, and while it stalls
  // A tape that cannot be written for now pauses, so that no thread waits and no event is missing
  // outside a gap that readers know of. This rises then, and again when it can be resumed.
  uint64_t changes_of_stall() const { return changes_of_stall_; }
  // For an allocation that was there before the start or the resume.
  Tick tick_of_found();

  Id next_id();
  size_t longest_text() const;

 private:
  void do_round(bool has_private_descriptors) override;
  void end_rounds() override { sink_->let_go(); }

  void meet(int error);
  void stall();
  void end(FileState state, int error);
  void finish();
  bool has_room_for_source(size_t bytes);
  bool leader_has_stopped() const;

  const TapeOptions options_;
  void (*const on_halt_)(const Tape*);
  std::atomic<uint64_t> ids_, chunks_{0}, changes_of_stall_{0};
  std::atomic<Tick> resumed_at_{0};
  std::atomic<bool> has_ended_{false}, is_stalled_{false};
  std::atomic<int> error_{0};

  Header header_;
  Room room_;
  const std::unique_ptr<Sink> sink_;

  std::mutex ending_mutex_;
  std::optional<Sink::Ending> ending_;  // until it is written

  Keeper keeper_;
  int64_t next_heartbeat_ns_ = 0, next_look_at_leader_ns_ = 0;  // the keeper's
  uint64_t clock_jumps_ = clock_jumps();

  std::mutex lasting_mutex_;
  std::unordered_map<uint64_t, char*> lasting_by_key_;
  uint64_t source_bytes_ = 0;
  Stream lasting_{*this, ChunkKind::kNotes, kLastingLane};
  Stream health_{*this, ChunkKind::kNotes, kLastingLane, Updates::kInPlace};
};

}  // namespace tapeline
