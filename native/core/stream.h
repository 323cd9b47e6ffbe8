// A lane's records of one kind, appended through a series of chunks.
#pragma once

#include <cstring>
#include <vector>

#include "core/chunk.h"

namespace tapeline {

class Tape;

// Sets `first_tick` and `last_tick`, for the kinds of record that have a tick.
void state_range(ChunkHeader& head, ChunkKind kind, std::string_view records);

class Stream {
 public:
  Stream(Tape& tape, ChunkKind kind, uint32_t lane, Updates updates = Updates::kNone)
      : tape_(tape), kind_(kind), lane_(lane), updates_(updates) {}
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Zeroed room for one record, or null if the tape takes none. Readers see it after commit().
  char* reserve(size_t bytes) {
    if (used_ + bytes > capacity_ && !grow(bytes)) [[unlikely]] {
      return nullptr;
    }
    return reinterpret_cast<char*>(head_ + 1) + used_;
  }

  void commit(size_t bytes) {
    used_ += bytes;
    __atomic_store_n(&head_->used, used_, __ATOMIC_RELEASE);
  }

  template <class Record>
  [[gnu::always_inline]] Record* append(const Record& record) {
    auto* place = reinterpret_cast<Record*>(reserve(sizeof record));
    if (place) [[likely]] {
      *place = record;
      __builtin_prefetch(reinterpret_cast<char*>(place) + 128, /*for writing*/ 1);
      commit(sizeof record);
    }
    return place;
  }

  ChunkHeader* head() const { return head_; }

 private:
  bool grow(size_t bytes);

  ChunkHeader* head_ = nullptr;
  uint32_t used_ = 0;
  uint32_t capacity_ = 0;
  Tape& tape_;
  const ChunkKind kind_;
  const uint32_t lane_;
  const Updates updates_;
  size_t total_bytes_ = 0;
  std::vector<std::shared_ptr<Chunk>> held_;
};

}  // namespace tapeline
