#include "core/stream.h"

#include <algorithm>

#include "core/tape.h"

namespace tapeline {

Stream::~Stream() {
  for (ChunkHeader* chunk : mapped_) tape_.release(chunk);
}

bool Stream::grow(size_t bytes) {
  // Chunks grow with what was written, so a brief thread takes a page and a busy one few system
  // calls, and the unused end of the last chunk stays a small share of the file.
  constexpr size_t kSmall = 256 << 10, kLargest = 1 << 20;
  const size_t wanted = std::clamp(total_bytes_ / 16, std::min(3 * total_bytes_, kSmall), kLargest);
  const Tick start = now();
  ChunkHeader* next = tape_.add_chunk(kind_, lane_, sizeof(ChunkHeader) + bytes, wanted);
  if (!next) return false;
  if (chunk_ && full_ == FullChunks::kUnmap) {
    tape_.release(chunk_);
    mapped_.clear();
  }
  mapped_.push_back(next);
  chunk_ = next;
  used_ = 0;
  capacity_ = next->bytes - sizeof(ChunkHeader);
  total_bytes_ += next->bytes;
  tape_.add_cost(Chore::kAddChunk, {static_cast<int64_t>(now() - start), next->bytes});
  return true;
}

}  // namespace tapeline
