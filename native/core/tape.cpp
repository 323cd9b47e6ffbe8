#include "core/tape.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/clock.h"
#include "core/hash.h"
#include "core/os.h"

namespace tapeline {
namespace {

// The recorder runs between a program's system call and its look at errno.
struct KeepErrno {
  const int saved = errno;
  ~KeepErrno() { errno = saved; }
};

size_t whole_pages(size_t bytes) {
  const size_t page = os::page_bytes();
  return (bytes + page - 1) / page * page;
}

uint64_t key_of_source(std::string_view file) { return mix(uint64_t(NoteKind::kSource), file); }

}  // namespace

Tape::Tape(TapeOptions options, void (*on_end)(const Tape*), void (*on_new_stretch)())
    : options_(std::move(options)),
      on_end_(on_end),
      on_new_stretch_(on_new_stretch),
      ids_(options_.first_id) {}

Tape::~Tape() { close(FileState::kStopped); }

int Tape::create() {
  if (options_.is_ring && options_.most_bytes < kSmallestRing) return EINVAL;
  const os::File file(options_.path, os::File::Mode::kCreate);
  if (file.error()) return file.error();
  file.lock();
  identity_ = file.identity();
  on_network_ = file.on_network();

  FileHeader header{};
  std::memcpy(header.magic, kFileMagic, sizeof header.magic);
  header.version = kFormatVersion;
  header.file_bytes = header.header_bytes = os::page_bytes();
  header.calibration = calibration_anchor();
  header.start = take_anchor();
  header.ring_bytes = options_.is_ring ? options_.most_bytes : 0;
  header.is_paused = options_.is_paused;
  void* mapping;
  if (const int error = file.extend(0, header.header_bytes, os::bytes_of(header), &mapping)) {
    return error;
  }
  header_ = static_cast<FileHeader*>(mapping);
  if (options_.is_ring) {
    // A label has four texts, and must fit in a chunk.
    const size_t chunk_bytes = ring_.emplace(*header_, on_new_stretch_).chunk_bytes();
    longest_text_ = std::min(kLongestText, chunk_bytes / 4 - 64);
  }
  if (options_.is_paused) note(NoteKind::kPause, {static_cast<int64_t>(header.start.tick)});
  return 0;
}

ChunkHeader* Tape::add_chunk(ChunkKind kind, uint32_t lane, size_t needed, size_t wanted) {
  const KeepErrno keep;
  const std::lock_guard lock(mutex_);
  if (!header_) return nullptr;
  const bool is_reused = ring_ && lane != kLastingLane;
  if (ring_) wanted = needed;
  if (ring_ &&
      !(is_reused ? needed <= ring_->chunk_bytes() : ring_->reserve_lasting(whole_pages(needed)))) {
    ++header_->losses[static_cast<size_t>(Loss::kNoRoomInRing)];
    return nullptr;
  }
  if (leader_has_stopped()) {
    close_locked(FileState::kStopped, 0);
  } else {
    const os::File file(options_.path, os::File::Mode::kUpdate);
    ChunkHeader* chunk = nullptr;
    int error = file.error();
    if (!error && file.identity() != identity_) error = ENOENT;
    if (!error && is_reused) {
      error = ring_->add_chunk(file, kind, lane, &chunk);
    } else if (!error) {
      error = append_chunk(file, chunk_header(kind, lane), needed, wanted, &chunk);
    }
    if (!error) return chunk;
    const bool is_full = error == ENOBUFS;
    close_locked(is_full ? FileState::kFull : FileState::kFailed, is_full ? 0 : error);
  }
  on_end_(this);
  return nullptr;
}

int Tape::append_chunk(const os::File& file, ChunkHeader head, size_t needed, size_t wanted,
                       ChunkHeader** chunk) {
  if (options_.most_bytes) {
    const uint64_t room = options_.most_bytes - std::min(header_->file_bytes, options_.most_bytes);
    if (whole_pages(needed) > room) return ENOBUFS;
    // Smaller chunks towards the limit, so that little of the file is left empty.
    wanted = std::min<uint64_t>(wanted, room / 16);
  }
  head.bytes = whole_pages(std::max(needed, wanted));
  const int error = file.extend(header_->file_bytes, head.bytes, os::bytes_of(head),
                                reinterpret_cast<void**>(chunk));
  if (!error) header_->file_bytes += head.bytes;
  return error;
}

void Tape::release(ChunkHeader* chunk) {
  const ChunkHeader head = *chunk;
  os::unmap(chunk, head.bytes);
  if (!ring_) return;
  const std::lock_guard lock(mutex_);
  ring_->release(head);
}

bool Tape::note(NoteKind kind, Numbers numbers, Texts texts) {
  uint64_t key = 0;
  if (kind == NoteKind::kSource) key = key_of_source(*texts.begin());
  if (kind == NoteKind::kHealth) {
    for (const std::string_view text : texts) key = mix(key, text);
  }
  const std::lock_guard lock(lasting_mutex_);
  const auto earlier = lasting_by_key_.find(key);
  if (earlier == lasting_by_key_.end()) {
    char* const written = write_note(lasting_, kind, 0, numbers, texts);
    // A source that found no room is remembered too, so that it is not read again and again.
    if (key && (written || kind == NoteKind::kSource)) lasting_by_key_[key] = written;
    return written;
  }
  if (kind == NoteKind::kHealth) {
    char* const place = earlier->second + sizeof(NoteHeader);
    int64_t count;
    std::memcpy(&count, place, sizeof count);
    count += *numbers.begin();
    std::memcpy(place, &count, sizeof count);
  }
  return true;
}

bool Tape::has_source(std::string_view file) {
  const std::lock_guard lock(lasting_mutex_);
  return lasting_by_key_.contains(key_of_source(file));
}

bool Tape::set_paused(bool paused) {
  const Tick tick = now();
  note(paused ? NoteKind::kPause : NoteKind::kResume, {static_cast<int64_t>(tick)});
  const std::lock_guard lock(mutex_);
  if (!header_) return false;
  header_->is_paused = paused;
  if (!paused) resumed_at_ = tick;
  if (!paused && ring_) ring_->note_resume(tick);
  return true;
}

Id Tape::next_id() {
  for (;;) {
    const uint64_t count = ids_.fetch_add(1, std::memory_order_relaxed);
    const Id id = count;
    if (id == count) [[likely]] {
      return id;
    }
    // A ring that runs for days uses all ids, and starts again with those that are free by now.
    const std::lock_guard lock(mutex_);
    if (id && !(ring_ && ring_->still_defines(id))) return id;
  }
}

bool Tape::leader_has_stopped() const {
  if (options_.leader.empty()) return false;
  FileHeader header{};
  os::File(options_.leader, os::File::Mode::kRead).read(&header, sizeof header);
  return header.state == FileState::kStopped;
}

void Tape::close(FileState state) {
  const std::lock_guard lock(mutex_);
  if (header_) close_locked(state, 0);
}

void Tape::close_locked(FileState state, int error) {
  header_->error = error_ = error;
  header_->end = take_anchor();
  __atomic_store(&header_->state, &state, __ATOMIC_RELEASE);
  os::unmap(header_, header_->header_bytes);
  header_ = nullptr;
}

void Tape::count(Loss loss) {
  const std::lock_guard lock(mutex_);
  if (header_) ++header_->losses[static_cast<size_t>(loss)];
}

void Tape::add_cost(Chore chore, Cost cost) {
  // One measurement is not worth waiting for another thread's chunk.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !header_) return;
  Cost& total = header_->costs[static_cast<size_t>(chore)];
  total = {total.ticks + cost.ticks, total.count + cost.count};
}

void Tape::sync_if_due() {
  if (!on_network_) return;
  const int64_t time = os::monotonic_ns();
  int64_t due = next_sync_ns_.load(std::memory_order_relaxed);
  if (time < due || !next_sync_ns_.compare_exchange_strong(due, time + 1'000'000'000)) return;
  const KeepErrno keep;
  os::File(options_.path, os::File::Mode::kUpdate).sync();
}

int Tape::error() {
  const std::lock_guard lock(mutex_);
  return error_;
}

}  // namespace tapeline
