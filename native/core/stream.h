// A lane's records of one kind, appended through a series of chunks.
#pragma once

#include <cstring>
#include <vector>

#include "core/format.h"

namespace tapeline {

class Tape;

class Stream {
 public:
  // kKeep is for records that are updated in place after they were appended.
  enum class FullChunks { kUnmap, kKeep };

  Stream(Tape& tape, ChunkKind kind, uint32_t lane, FullChunks full = FullChunks::kUnmap)
      : tape_(tape), kind_(kind), lane_(lane), full_(full) {}
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Zeroed room for one record, or null when the tape has ended. Readers see it after commit().
  char* reserve(size_t bytes) {
    if (used_ + bytes > capacity_ && !grow(bytes)) [[unlikely]] {
      return nullptr;
    }
    return reinterpret_cast<char*>(chunk_ + 1) + used_;
  }

  void commit(size_t bytes) {
    used_ += bytes;
    __atomic_store_n(&chunk_->used, used_, __ATOMIC_RELEASE);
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

  ChunkHeader* chunk() const { return chunk_; }

 private:
  bool grow(size_t bytes);

  ChunkHeader* chunk_ = nullptr;
  uint32_t used_ = 0;
  uint32_t capacity_ = 0;
  Tape& tape_;
  const ChunkKind kind_;
  const uint32_t lane_;
  const FullChunks full_;
  size_t total_bytes_ = 0;
  std::vector<ChunkHeader*> mapped_;
};

}  // namespace tapeline
