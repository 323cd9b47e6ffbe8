// What the recorder knows of one chunk. It trusts nothing that it reads from the file.
#pragma once

#include <atomic>
#include <cstring>
#include <memory>
#include <string>

#include "core/format.h"
#include "core/mapping.h"

namespace tapeline {

// Whether records change after they were appended. Their chunks are then held even when full.
enum class Updates : bool { kNone, kInPlace };

struct Chunk {
  Chunk(ChunkHeader head, Updates updates) : head(head), updates(updates) {}

  ChunkHeader* head_in_memory() const { return reinterpret_cast<ChunkHeader*>(memory.data()); }

  // The records so far, while `memory` is there. Those that change in place need `copy`.
  std::string_view records() const {
    const size_t used = __atomic_load_n(&head_in_memory()->used, __ATOMIC_ACQUIRE);
    return {memory.data() + sizeof head, std::min(used, head.bytes - sizeof head)};
  }

  // The header and the records, word by word and in that order, while their thread goes on.
  [[gnu::no_sanitize("thread")]] std::string copy() const {
    const size_t bytes = sizeof head + records().size();
    std::string copy(bytes + sizeof(uint64_t), '\0');
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
      const uint64_t word = *reinterpret_cast<const volatile uint64_t*>(memory.data() + at);
      std::memcpy(&copy[at], &word, sizeof word);
    }
    copy.resize(bytes);
    return copy;
  }

  ChunkHeader head;  // as it began, with no records
  const Updates updates;
  Mapping memory;
  uint64_t offset = 0;                   // 0 until it has a place in the file
  bool awaits_copying = false;           // so that `memory` may have more than the file
  bool is_dropped = false;               // by a ring
  std::atomic<bool> is_released{false};  // by its stream
};

template <class Record, class Visit>
void each_record(std::string_view records, Visit visit) {
  for (Record record; records.size() >= sizeof record; records.remove_prefix(sizeof record)) {
    std::memcpy(&record, records.data(), sizeof record);
    visit(record);
  }
}

}  // namespace tapeline
