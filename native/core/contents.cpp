#include "core/contents.h"

#include <algorithm>

#include "core/clock.h"

namespace tapeline {

std::vector<const Chunk*> Contents::chunks(ChunkKind kind, Tick until) const {
  std::vector<const Chunk*> found;
  for (const auto& [chunk, since] : list_()) {
    if (chunk->head.kind == kind && since < until) found.push_back(chunk);
  }
  return found;
}

// Through the file where it is mapped, since its thread may unmap it at any time.
std::string_view Contents::read(const Chunk& chunk) {
  if (chunk.awaits_copying && chunk.updates == Updates::kNone) return chunk.records();
  if (chunk.awaits_copying) return buffer_ = chunk.copy().substr(sizeof(ChunkHeader));
  buffer_.resize(head_of(chunk).used);
  const uint64_t offset = chunk.offset + sizeof(ChunkHeader);
  return {buffer_.data(), file_.read(buffer_.data(), buffer_.size(), offset)};
}

ChunkHeader Contents::head_of(const Chunk& chunk) {
  if (const auto known = full_heads_.find(&chunk); known != full_heads_.end()) return known->second;
  ChunkHeader head = chunk.head;
  if (chunk.awaits_copying) {
    head.used = chunk.records().size();
  } else {
    const bool is_final = chunk.is_released;
    file_.read(&head, sizeof head, chunk.offset);
    head.used = std::min(head.used, chunk.head.bytes);
    if (is_final) full_heads_[&chunk] = head;
  }
  return head;
}

Tick Contents::start_after(Tick tick, size_t count) const {
  const size_t next = std::ranges::upper_bound(stretch_starts, tick) - stretch_starts.begin();
  return next + count <= stretch_starts.size() ? stretch_starts[next + count - 1] : now();
}

Tick Contents::resume_before(Tick tick) const {
  const auto next = std::ranges::upper_bound(resumes, tick);
  return next == resumes.begin() ? 0 : next[-1];
}

}  // namespace tapeline
