#include "core/stream.h"

#include <algorithm>
#include <span>

#include "core/tape.h"

namespace tapeline {
namespace {

template <class Record>
void state_range(ChunkHeader& head, uint32_t used) {
  const std::span records(reinterpret_cast<const Record*>(&head + 1), used / sizeof(Record));
  Tick first = ~Tick{0}, last = 0;
  for (const Record& record : records) {
    if constexpr (std::is_same_v<Record, SpanRecord>) {
      first = std::min(first, Tick{record.start});
      last = std::max(last, record.start + record.duration);
    } else {
      first = std::min(first, Tick{record.tick});
      last = std::max(last, Tick{record.tick});
    }
  }
  head.first_tick = first;
  __atomic_store_n(&head.last_tick, last, __ATOMIC_RELEASE);
}

// Once for a full chunk, while it is still in the cache, costs less than once for each record.
void state_range(ChunkKind kind, ChunkHeader& head, uint32_t used) {
  if (kind == ChunkKind::kSpans) state_range<SpanRecord>(head, used);
  if (kind == ChunkKind::kPoints) state_range<PointRecord>(head, used);
  if (kind == ChunkKind::kSamples) state_range<SampleRecord>(head, used);
  if (kind == ChunkKind::kAllocations) state_range<AllocationRecord>(head, used);
  if (kind == ChunkKind::kFrees) state_range<FreeRecord>(head, used);
  if (kind == ChunkKind::kCoreUse) state_range<CoreUseRecord>(head, used);
  if (kind == ChunkKind::kAwaits) state_range<AwaitRecord>(head, used);
}

}  // namespace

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
    state_range(kind_, *head_, used_);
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
