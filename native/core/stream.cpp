#include "core/stream.h"

#include <algorithm>

#include "core/tape.h"

namespace tapeline {
namespace {

template <class Record>
void state_range_of(ChunkHeader& head, std::string_view records) {
  Tick first = ~Tick{0}, last = 0;
  each_record<Record>(records, [&](const Record& record) {
    if constexpr (std::is_same_v<Record, SpanRecord>) {
      first = std::min(first, Tick{record.start});
      last = std::max(last, record.start + record.duration);
    } else {
      first = std::min(first, Tick{record.tick});
      last = std::max(last, Tick{record.tick});
    }
  });
  head.first_tick = first;
  __atomic_store_n(&head.last_tick, last, __ATOMIC_RELEASE);
}

}  // namespace

void state_range(ChunkHeader& head, ChunkKind kind, std::string_view records) {
  if (kind == ChunkKind::kSpans) state_range_of<SpanRecord>(head, records);
  if (kind == ChunkKind::kPoints) state_range_of<PointRecord>(head, records);
  if (kind == ChunkKind::kSamples) state_range_of<SampleRecord>(head, records);
  if (kind == ChunkKind::kAllocations) state_range_of<AllocationRecord>(head, records);
  if (kind == ChunkKind::kFrees) state_range_of<FreeRecord>(head, records);
  if (kind == ChunkKind::kCoreUse) state_range_of<CoreUseRecord>(head, records);
  if (kind == ChunkKind::kAwaits) state_range_of<AwaitRecord>(head, records);
}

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
    // Once for a full chunk, while it is still in the cache, costs less than once for each record.
    state_range(*head_, kind_, {reinterpret_cast<const char*>(head_ + 1), used_});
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
