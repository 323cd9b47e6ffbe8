#include "core/stream.h"

#include <algorithm>

#include "core/tape.h"

namespace tapeline {

Stream::~Stream() {
  for (const auto& chunk : held_) tape_.release(*chunk);
}

bool Stream::grow(size_t bytes) {
  // Chunks grow with what was written, so a brief thread takes a page and a busy one few system
  // calls, and the unused end of the last chunk stays a small share of the file.
  constexpr size_t kSmall = 256 << 10, kLargest = 1 << 20;
  const size_t wanted = std::clamp(total_bytes_ / 16, std::min(3 * total_bytes_, kSmall), kLargest);
  const Tick start = now();
  const auto next = std::make_shared<Chunk>(chunk_header(kind_, lane_), updates_);
  if (!tape_.add_chunk(next, sizeof(ChunkHeader) + bytes, wanted)) return false;
  if (head_ && updates_ == Updates::kNone) {
    tape_.release(*held_.back());
    held_.clear();
  }
  held_.push_back(next);
  head_ = next->head_in_memory();
  used_ = 0;
  capacity_ = next->head.bytes - sizeof(ChunkHeader);
  total_bytes_ += next->head.bytes;
  tape_.add_cost(RecorderTask::kAddChunk, {static_cast<int64_t>(now() - start), next->head.bytes});
  return true;
}

}  // namespace tapeline
