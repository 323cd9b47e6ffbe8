#include "core/ring.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/clock.h"
#include "core/notes.h"

namespace tapeline {
namespace {

template <class Record, class Visit>
void each_in_memory(const Chunk& chunk, Visit visit) {
  each_record<Record>(std::string_view(chunk.copy()).substr(sizeof(ChunkHeader)), visit);
}

}  // namespace

Ring::Ring(Header& header, Space& space, void (*on_new_stretch)())
    : header_(header),
      space_(space),
      on_new_stretch_(on_new_stretch),
      stretches_{{0, 0, os::monotonic_ns(), {}}},
      history_(header, space) {}

void Ring::add(const std::shared_ptr<Chunk>& chunk, uint64_t stretch_bytes) {
  const std::lock_guard lock(mutex_);
  if (added_in_stretch_ >= stretch_bytes) begin_stretch_locked();
  added_in_stretch_ += chunk->head.bytes;
  members_[chunk->head.sequence] = {chunk, stretches_.back().number};
  ++held_chunks_;
}

void Ring::release(const Chunk& chunk) {
  const std::lock_guard lock(mutex_);
  members_.at(chunk.head.sequence).last_stretch = stretches_.back().number;
  --held_chunks_;
}

void Ring::begin_stretch() {
  const std::lock_guard lock(mutex_);
  begin_stretch_locked();
}

void Ring::begin_stretch_locked() {
  added_in_stretch_ = 0;
  on_new_stretch_();
  Stretch stretch{stretches_.back().number + 1, now(), os::monotonic_ns(), {}};
  std::vector<Id>& ids = stretch.open_ids;
  for (const auto& [sequence, member] : members_) {
    if (member.last_stretch != kHeld) continue;
    if (member.chunk->head.kind == ChunkKind::kOpenSpans) {
      each_in_memory<OpenSpanRecord>(*member.chunk, [&](const OpenSpanRecord& slot) {
        if (slot.start) ids.insert(ids.end(), {slot.label, slot.stack});
      });
    } else if (member.chunk->head.kind == ChunkKind::kLineCounts) {
      each_in_memory<LineCountRecord>(
          *member.chunk, [&](const LineCountRecord& line) { ids.push_back(line.code); });
    }
  }
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  stretches_.push_back(std::move(stretch));
}

void Ring::note_resume(Tick tick) {
  const std::lock_guard lock(mutex_);
  resumes_.push_back(tick);
}

bool Ring::still_defines(Id id) {
  const std::lock_guard lock(mutex_);
  return restated_ids_.contains(id);
}

bool Ring::can_drop() {
  const std::lock_guard lock(mutex_);
  return stretches_.size() > 2;
}

int64_t Ring::oldest_event_ns() {
  const std::lock_guard lock(mutex_);
  return stretches_.front().start_ns;
}

Tick Ring::start_of_stretch() {
  const std::lock_guard lock(mutex_);
  return stretches_.back().start;
}

int Ring::drop_oldest(const os::File& file) {
  // A slow step that is larger than the spare room waits in memory, for a few more stretches to go.
  int error;
  do {
    error = drop_oldest_stretch(file);
  } while (!error && history_.lacks_room() && can_drop());
  history_.give_up_waiting();
  return error;
}

int Ring::drop_oldest_stretch(const os::File& file) {
  std::unique_lock lock(mutex_);
  stretches_.pop_front();
  const uint64_t oldest = stretches_.front().number;
  const Tick horizon = stretches_.front().start;
  Contents contents(file, [this] { return entries(); });
  for (const Stretch& stretch : stretches_) contents.stretch_starts.push_back(stretch.start);
  contents.resumes.assign(resumes_.begin(), resumes_.end());
  lock.unlock();
  history_.take_in(contents, carryover_, horizon_, horizon);
  remember_until(contents, oldest, horizon);

  std::vector<Extent> unused = std::exchange(restated_, {});
  restated_bytes_ = 0;
  const std::vector<AllocationRecord> alive = carryover_.allocations();
  const std::string_view alive_bytes(reinterpret_cast<const char*>(alive.data()),
                                     alive.size() * sizeof(AllocationRecord));
  int error = restate(file, ChunkKind::kNotes, horizon, carryover_.notes(),
                      [](std::string_view rest) { return NoteView{rest}.header().bytes; });
  if (!error) {
    error = restate(file, ChunkKind::kAllocations, horizon, alive_bytes,
                    [](std::string_view) { return sizeof(AllocationRecord); });
  }
  if (!error) error = history_.save(file, horizon, unused);
  if (error) return error;
  restated_bytes_ += history_.index_bytes();
  header_.change([&](FileHeader& header) {
    header.ring_bytes = std::max(header.ring_bytes, space_.limit());
    header.horizon = horizon_ = horizon;
  });
  if ((error = header_.save(file))) return error;

  lock.lock();
  restated_ids_ = carryover_.take_ids();
  history_.add_ids_to(restated_ids_);
  std::erase_if(members_, [&](const auto& entry) {
    // Notes stay for one more stretch: an event under way when it ended may have used them.
    Chunk& chunk = *entry.second.chunk;
    if (entry.second.last_stretch >= oldest - (chunk.head.kind == ChunkKind::kNotes)) return false;
    if (chunk.offset) unused.push_back({chunk.offset, chunk.head.bytes});
    return chunk.is_dropped = true;
  });
  lock.unlock();
  return space_.give_back(file, unused);
}

std::vector<Contents::Entry> Ring::entries() {
  const std::lock_guard lock(mutex_);
  const auto start_of = [&](uint64_t stretch) {
    const uint64_t first = stretches_.front().number;
    return stretch < first ? 0 : stretches_[stretch - first].start;
  };
  std::vector<Contents::Entry> all;
  for (const auto& [sequence, member] : members_) {
    // A record takes its tick before it asks for room, so it can be in the next stretch's chunk.
    const Tick since = member.first_stretch ? start_of(member.first_stretch - 1) : 0;
    all.push_back({member.chunk.get(), since});
  }
  return all;
}

void Ring::remember_until(Contents& contents, uint64_t stretch, Tick horizon) {
  std::vector<const Chunk*> older;
  std::unordered_set<uint32_t> lanes;
  std::vector<Id> ids;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [sequence, member] : members_) {
      lanes.insert(member.chunk->head.lane);
      // A record takes its tick before it asks for room, so it can be in the next stretch's chunk.
      if (member.first_stretch <= stretch) older.push_back(member.chunk.get());
    }
    for (const Stretch& kept : stretches_) {
      ids.insert(ids.end(), kept.open_ids.begin(), kept.open_ids.end());
    }
    while (resumes_.size() > 1 && resumes_[1] < horizon) resumes_.pop_front();
  }
  size_t note_bytes = carryover_.notes().size();
  for (const Chunk* chunk : older) {
    if (chunk->head.kind == ChunkKind::kNotes) note_bytes += chunk->head.bytes;
  }
  std::string notes;
  notes.reserve(note_bytes);
  notes += carryover_.notes();
  for (const Chunk* chunk : older) {
    if (chunk->head.kind == ChunkKind::kAllocations) {
      carryover_.add_allocations(contents.read(*chunk), horizon_, horizon);
    } else if (chunk->head.kind == ChunkKind::kFrees) {
      carryover_.add_frees(contents.read(*chunk), horizon_, horizon);
    } else if (chunk->head.kind == ChunkKind::kNotes) {
      notes += contents.read(*chunk);
    }
  }
  const size_t most_allocations = space_.limit() / 8 / sizeof(AllocationRecord);
  const Tick resumed = contents.resume_before(horizon - 1);
  header_.count(Loss::kNoRoomInRing, carryover_.settle(resumed, most_allocations));
  carryover_.keep_notes(notes, std::move(ids), lanes);
}

template <class NextSize>
int Ring::restate(const os::File& file, ChunkKind kind, Tick horizon, std::string_view records,
                  NextSize next_size) {
  const auto with_header = [](size_t bytes) {
    return os::whole_pages(sizeof(ChunkHeader) + bytes);
  };
  while (!records.empty()) {
    Chunk chunk(chunk_header(kind, kRestatedLane), Updates::kNone);
    chunk.head.latest = horizon;
    chunk.head.sequence = ++restatements_;
    const ChunkRequest request{with_header(next_size(records)), with_header(records.size())};
    int error =
        restated_bytes_ > space_.limit() / 4 ? ENOBUFS : space_.take(file, chunk, request, 0);
    if (error == ENOBUFS) return header_.count(Loss::kNoRoomInRing), 0;
    if (error) return error;
    restated_.push_back({chunk.offset, chunk.head.bytes});
    restated_bytes_ += chunk.head.bytes;

    const size_t room = chunk.head.bytes - sizeof(ChunkHeader);
    uint32_t& used = chunk.head.used;
    while (used < records.size() && used + next_size(records.substr(used)) <= room) {
      used += next_size(records.substr(used));
    }
    // No reader looks at it before the horizon moves.
    error = file.write({os::bytes_of(chunk.head), records.substr(0, used)}, chunk.offset);
    if (error) return error;
    records.remove_prefix(used);
  }
  return 0;
}

}  // namespace tapeline
