#include "core/tape.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/hash.h"
#include "core/os.h"

namespace tapeline {
namespace {

using namespace std::chrono_literals;

// As in docs/limits.md.
constexpr Keeper::Duration kCopyingInterval = 20ms, kPatienceWithServer = 10s;
constexpr uint64_t kMostWaitingBytes = 64 << 20;

constexpr Keeper::Duration kTendingInterval = 100ms;

uint64_t key_of_source(std::string_view file) { return mix(uint64_t(NoteKind::kSource), file); }

}  // namespace

Tape::Tape(TapeOptions options, void (*on_halt)(const Tape*), void (*on_new_stretch)())
    : options_(std::move(options)),
      on_halt_(on_halt),
      ids_(options_.first_id),
      room_(options_, header_, on_new_stretch),
      sink_((options_.is_remote ? copying_sink : mapped_sink)(options_.path, header_, room_)),
      keeper_(options_.is_remote ? kCopyingInterval : kTendingInterval) {}

int Tape::create() {
  header_.change([&](FileHeader& header) {
    std::memcpy(header.magic, kFileMagic, sizeof header.magic);
    header.version = kFormatVersion;
    header.file_bytes = header.header_bytes = os::page_bytes();
    header.calibration = calibration_anchor();
    header.start = take_anchor();
    header.ring_bytes = options_.limit == Limit::kRing ? options_.limit_bytes : 0;
    header.is_paused = options_.is_paused;
    header.writer = os::mark_of_process();
    header.alive_wall_ns = header.start.wall_ns;
    if (const uint64_t boot = header.writer.boot) {
      // With the host's name, since machines that were cloned from a snapshot share a boot id.
      header.clock = mix(mix(boot, os::time_namespace()), os::host_name());
    }
  });
  if (const int error = sink_->create()) return error;
  if (options_.is_paused) note(NoteKind::kPause, {static_cast<int64_t>(header_.get().start.tick)});
  return 0;
}

void Tape::start_keeper() {
  // A local file does without, when the program may start no more threads.
  if (!keeper_.start(shared_from_this()) && options_.is_remote) end(FileState::kFailed, EAGAIN);
}

void Tape::stop_keeper() { keeper_.stop(options_.is_remote ? 100ms : kPatienceWithServer); }

void Tape::do_round(bool has_private_descriptors) {
  if (!options_.is_remote) guard_mappings();
  if (has_ended_) return finish();

  const int64_t time_ns = take_anchor().monotonic_ns;  // which looks for a jump of the clock too
  if (time_ns >= next_heartbeat_ns_) {
    next_heartbeat_ns_ = time_ns + 1'000'000'000;
    header_.change([](FileHeader& header) { header.alive_wall_ns = os::wall_ns(); });
  }
  if (const uint64_t jumps = clock_jumps(); jumps != clock_jumps_) {
    header_.count(Loss::kClockJump, jumps - std::exchange(clock_jumps_, jumps));
  }
  if (time_ns >= next_look_at_leader_ns_) {
    next_look_at_leader_ns_ = time_ns + 50'000'000;
    if (leader_has_stopped()) return end(FileState::kStopped, 0);
  }
  try {
    if (const int error = sink_->tend(has_private_descriptors)) return meet(error);
  } catch (const std::bad_alloc&) {
    return end(FileState::kFailed, ENOMEM);
  }
  if (is_stalled_ && header_.get().is_paused && sink_->waiting_bytes() < kMostWaitingBytes / 4) {
    is_stalled_ = false;
    ++changes_of_stall_;
  }
}

int Tape::flush() {
  if (!options_.is_remote) return 0;
  start_keeper();  // a fork's hook or a signal handler can get here while it is held
  const uint64_t round = keeper_.hurry();
  for (uint64_t writes = os::writes_done(); !keeper_.wait_for_round(round, kPatienceWithServer);) {
    if (std::exchange(writes, os::writes_done()) == os::writes_done()) return ETIMEDOUT;
  }
  return error_;
}

int Tape::close(FileState state) {
  end(state, 0);
  const int error = flush();
  keeper_.stop(error == ETIMEDOUT ? 0ms : kPatienceWithServer);
  return error ? error : error_.load();
}

void Tape::expect_exit(bool is_expected) {
  if (has_ended_) return;
  header_.change(is_expected ? Sink::Ending{FileState::kExited, 0, take_anchor()} : Sink::Ending{});
  if (is_expected) flush();
}

bool Tape::add_chunk(const std::shared_ptr<Chunk>& chunk, size_t needed, size_t wanted) {
  const os::KeepErrno keep;
  if (!options_.is_remote && leader_has_stopped()) end(FileState::kStopped, 0);
  if (has_ended_) return false;
  chunk->head.sequence = ++chunks_;
  needed = os::whole_pages(needed);
  wanted = std::max(needed, os::whole_pages(std::min(wanted, room_.largest_chunk())));
  const int error = sink_->open(chunk, {needed, wanted});
  if (chunk->head.lane != kLastingLane) {
    if (error) meet(error);
    if (sink_->waiting_bytes() > kMostWaitingBytes) stall();
  } else if (error == ENOBUFS) {
    count(Loss::kNoRoomInRing);
  } else if (error) {
    count(Loss::kInternalError);  // a stall writes a lasting note itself, so the next chunk decides
  }
  return !error;
}

void Tape::release(Chunk& chunk) {
  room_.take_back(chunk);
  sink_->release(chunk);
}

void Tape::meet(int error) {
  if (error == EMFILE || error == ENFILE || error == ENOMEM) return stall();
  error == ENOBUFS ? end(FileState::kFull, 0) : end(FileState::kFailed, error);
}

void Tape::stall() {
  if (is_stalled_.exchange(true)) return;
  on_halt_(this);
  count(Loss::kStall);
  set_paused(true);
  ++changes_of_stall_;
}

void Tape::end(FileState state, int error) {
  {
    const std::lock_guard lock(ending_mutex_);
    if (!has_ended_) {
      ending_ = {state, error, take_anchor()};
      error_ = error;
      has_ended_ = true;
    }
  }
  on_halt_(this);
  if (!options_.is_remote) finish();
}

void Tape::finish() {
  std::unique_lock lock(ending_mutex_);
  const std::optional<Sink::Ending> ending = std::exchange(ending_, std::nullopt);
  if (options_.is_remote) lock.unlock();
  const int error = ending ? sink_->finish(*ending) : 0;
  if (!error_ && error != ENOBUFS) error_ = error;
}

bool Tape::reserve_beside(uint64_t bytes) { return !flush() && room_.reserve_beside(bytes); }

bool Tape::note(NoteKind kind, Numbers numbers, Texts texts) {
  uint64_t key = 0;
  if (kind == NoteKind::kSource) key = key_of_source(*texts.begin());
  if (kind == NoteKind::kHealth) {
    for (const std::string_view text : texts) key = mix(key, text);
  }
  const std::lock_guard lock(lasting_mutex_);
  const auto earlier = lasting_by_key_.find(key);
  if (earlier == lasting_by_key_.end()) {
    const bool fits = kind != NoteKind::kSource || has_room_for_source(texts.end()[-1].size());
    Stream& stream = kind == NoteKind::kHealth ? health_ : lasting_;
    char* const written = fits ? write_note(stream, kind, 0, numbers, texts) : nullptr;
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

// A ring never drops source, so that may take only a part of it.
bool Tape::has_room_for_source(size_t bytes) {
  const uint64_t likely = room_.likely_bytes();
  const uint64_t most = std::max(likely / 16, std::min<uint64_t>(likely / 4, 256 << 10));
  if (room_.ring() && source_bytes_ + bytes > most) return count(Loss::kNoRoomInRing), false;
  source_bytes_ += bytes;
  return true;
}

bool Tape::has_source(std::string_view file) {
  const std::lock_guard lock(lasting_mutex_);
  return lasting_by_key_.contains(key_of_source(file));
}

bool Tape::set_paused(bool paused) {
  if (has_ended_ || (!paused && is_stalled_)) return false;
  const Tick tick = now();
  note(paused ? NoteKind::kPause : NoteKind::kResume, {static_cast<int64_t>(tick)});
  header_.change([&](FileHeader& header) { header.is_paused = paused; });
  if (!paused) resumed_at_ = tick;
  if (!paused && room_.ring()) room_.ring()->note_resume(tick);
  return true;
}

Tick Tape::tick_of_found() {
  // A ring finds a record by the stretch that its tick lies in.
  const Tick resumed = resumed_at_;
  return room_.ring() && room_.ring()->start_of_stretch() > resumed ? now() : resumed;
}

Id Tape::next_id() {
  for (;;) {
    const uint64_t count = ids_.fetch_add(1, std::memory_order_relaxed);
    const Id id = count;
    if (id == count) [[likely]] {
      return id;
    }
    // A ring that runs for days uses all ids, and starts again with those that are free by now.
    if (id && !(room_.ring() && room_.ring()->still_defines(id))) return id;
  }
}

size_t Tape::longest_text() const {
  return std::clamp<uint64_t>(room_.likely_bytes() / 256, 1024, kLongestText);
}

bool Tape::leader_has_stopped() const {
  if (options_.leader.empty()) return false;
  FileHeader header{};
  os::File(options_.leader, os::File::Mode::kRead).read(&header, sizeof header);
  return header.state == FileState::kStopped;
}

void Tape::count(Loss loss) { header_.count(loss); }

void Tape::add_cost(RecorderTask task, Cost cost) {
  if (has_ended_) return;
  header_.change([&](FileHeader& header) {
    Cost& total = header.costs[static_cast<size_t>(task)];
    total = {total.ticks + cost.ticks, total.count + cost.count};
  });
}

}  // namespace tapeline
