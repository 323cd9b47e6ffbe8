#include "core/ring.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "core/clock.h"
#include "core/notes.h"

namespace tapeline {
namespace {

// Each thread holds about five chunks, so they are small enough for hundreds of threads.
size_t chunk_bytes_for(uint64_t ring_bytes) {
  return std::clamp<size_t>(std::bit_ceil(ring_bytes / 4096), os::page_bytes(), 256 << 10);
}

}  // namespace

Ring::Ring(FileHeader& header, void (*on_new_stretch)())
    : header_(header),
      on_new_stretch_(on_new_stretch),
      chunk_bytes_(chunk_bytes_for(header.ring_bytes)),
      lasting_room_(std::clamp<size_t>(header.ring_bytes / 16, 256 << 10, 64 << 20)),
      most_chunks_((header.ring_bytes - header.header_bytes - lasting_room_) / chunk_bytes_),
      // Dropping a stretch holds up the thread that needs the room, for longer the larger it is.
      chunks_per_stretch_(std::clamp<size_t>(most_chunks_ / 16, 1, (32 << 20) / chunk_bytes_)),
      unmade_(most_chunks_) {}

bool Ring::reserve_lasting(size_t bytes) {
  if (bytes > lasting_room_) return false;
  lasting_room_ -= bytes;
  return true;
}

int Ring::add_chunk(const os::File& file, ChunkKind kind, uint32_t lane, ChunkHeader** chunk) {
  if (++added_in_stretch_ > chunks_per_stretch_) begin_stretch(file);
  // The next restatement must fit beside the last, and can be larger by a stretch. The newest two
  // stretches stay, because threads may not have noticed yet that the older one has ended.
  while (spare_chunks() <= restated_.size() + chunks_per_stretch_ + 2 && stretches_.size() > 2) {
    if (const int error = drop_oldest_stretch(file)) return error;
  }
  uint64_t offset;
  if (const int error = place(file, chunk_header(kind, lane), &offset, chunk)) return error;
  chunks_[sequence_] = {offset, kind, lane, stretches_.back().number};
  return 0;
}

void Ring::release(const ChunkHeader& chunk) {
  const auto found = chunks_.find(chunk.sequence);
  if (found != chunks_.end()) found->second.last_stretch = stretches_.back().number;
}

int Ring::place(const os::File& file, ChunkHeader head, uint64_t* offset, ChunkHeader** chunk) {
  if (!spare_chunks()) return ENOBUFS;
  head.bytes = chunk_bytes_;
  head.sequence = ++sequence_;
  *offset = unmade_ ? header_.file_bytes : free_.front();
  const int error =
      file.extend(*offset, chunk_bytes_, os::bytes_of(head), reinterpret_cast<void**>(chunk));
  if (error) return error;
  if (unmade_) {
    --unmade_;
    header_.file_bytes += chunk_bytes_;
  } else {
    free_.pop_front();
  }
  return 0;
}

// Through the file, since its writer may unmap it at any time. Valid until the next call.
std::string_view Ring::read(const os::File& file, const Chunk& chunk) {
  ChunkHeader head{};
  file.read(&head, sizeof head, chunk.offset);
  buffer_.resize(chunk_bytes_);
  const size_t used = std::min<size_t>(head.used, chunk_bytes_);
  return {buffer_.data(), file.read(buffer_.data(), used, chunk.offset + sizeof head)};
}

void Ring::begin_stretch(const os::File& file) {
  added_in_stretch_ = 1;
  on_new_stretch_();
  Stretch stretch{stretches_.back().number + 1, now(), {}};
  for (const auto& [sequence, chunk] : chunks_) {
    if (chunk.kind != ChunkKind::kOpenSpans) continue;
    std::string_view slots = read(file, chunk);
    for (OpenSpan slot; slots.size() >= sizeof slot; slots.remove_prefix(sizeof slot)) {
      std::memcpy(&slot, slots.data(), sizeof slot);
      if (slot.start) stretch.open_ids.insert(stretch.open_ids.end(), {slot.label, slot.stack});
    }
  }
  std::ranges::sort(stretch.open_ids);
  stretch.open_ids.erase(std::ranges::unique(stretch.open_ids).begin(), stretch.open_ids.end());
  stretches_.push_back(std::move(stretch));
}

int Ring::drop_oldest_stretch(const os::File& file) {
  stretches_.pop_front();
  const Stretch& oldest = stretches_.front();
  remember_until(file, oldest);

  const std::vector<uint64_t> superseded = std::exchange(restated_, {});
  const std::vector<AllocationRecord> alive = past_.allocations();
  const std::string_view alive_bytes(reinterpret_cast<const char*>(alive.data()),
                                     alive.size() * sizeof(AllocationRecord));
  int error = restate(file, ChunkKind::kNotes, past_.notes(),
                      [](std::string_view rest) { return NoteView{rest}.header().bytes; });
  if (!error) {
    error = restate(file, ChunkKind::kAllocations, alive_bytes,
                    [](std::string_view) { return sizeof(AllocationRecord); });
  }
  if (error) return error;
  __atomic_store_n(&header_.horizon, oldest.start, __ATOMIC_RELEASE);

  free_.insert(free_.end(), superseded.begin(), superseded.end());
  std::erase_if(chunks_, [&](const auto& entry) {
    // Notes stay for one more stretch: an event under way when it ended may have used them.
    const Chunk& chunk = entry.second;
    if (chunk.last_stretch >= oldest.number - (chunk.kind == ChunkKind::kNotes)) return false;
    free_.push_back(chunk.offset);
    return true;
  });
  return 0;
}

void Ring::remember_until(const os::File& file, const Stretch& oldest_kept) {
  std::string notes;
  std::unordered_set<uint32_t> lanes;
  for (const auto& [sequence, chunk] : chunks_) {
    lanes.insert(chunk.lane);
    // A record takes its tick before it asks for room, so it can be in the next stretch's chunk.
    if (chunk.first_stretch > oldest_kept.number) continue;
    if (chunk.kind == ChunkKind::kAllocations) {
      past_.add_allocations(read(file, chunk), header_.horizon, oldest_kept.start);
    } else if (chunk.kind == ChunkKind::kFrees) {
      past_.add_frees(read(file, chunk), header_.horizon, oldest_kept.start);
    } else if (chunk.kind == ChunkKind::kNotes) {
      notes += read(file, chunk);
    }
  }
  Tick resumed = 0;
  for (; !resumes_.empty() && resumes_.front() < oldest_kept.start; resumes_.pop_front()) {
    resumed = resumes_.front();
  }
  const size_t most_allocations = most_chunks_ / 8 * chunk_bytes_ / sizeof(AllocationRecord);
  header_.losses[size_t(Loss::kNoRoomInRing)] += past_.settle(resumed, most_allocations);

  std::vector<Id> ids;
  for (const Stretch& stretch : stretches_) {
    ids.insert(ids.end(), stretch.open_ids.begin(), stretch.open_ids.end());
  }
  past_.keep_notes(std::move(notes), std::move(ids), lanes);
}

template <class NextSize>
int Ring::restate(const os::File& file, ChunkKind kind, std::string_view records,
                  NextSize next_size) {
  const size_t room = chunk_bytes_ - sizeof(ChunkHeader);
  while (!records.empty()) {
    if (!spare_chunks() || restated_.size() > most_chunks_ / 4) {
      ++header_.losses[size_t(Loss::kNoRoomInRing)];
      break;
    }
    size_t used = 0;
    while (used < records.size() && used + next_size(records.substr(used)) <= room) {
      used += next_size(records.substr(used));
    }
    ChunkHeader head = chunk_header(kind, kRestatedLane);
    head.latest = stretches_[0].start;
    ChunkHeader* chunk;
    if (const int error = place(file, head, &restated_.emplace_back(), &chunk)) return error;
    records.remove_prefix(records.copy(reinterpret_cast<char*>(chunk + 1), used));
    chunk->used = used;
    os::unmap(chunk, chunk_bytes_);
  }
  return 0;
}

}  // namespace tapeline
