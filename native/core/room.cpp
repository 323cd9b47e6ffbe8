#include "core/room.h"

#include <algorithm>
#include <cerrno>
#include <utility>

namespace tapeline {
namespace {

constexpr uint64_t kStretchesInRing = 16;
// A stretch is dropped in one go, with work and memory in proportion.
constexpr uint64_t kLargestStretch = 32 << 20;

// A process with one thread holds about ten chunks.
uint64_t smallest_grant() { return 16 * os::page_bytes(); }

uint64_t stretch_of(uint64_t ring_bytes) {
  return std::clamp<uint64_t>(ring_bytes / kStretchesInRing, os::page_bytes(), kLargestStretch);
}

}  // namespace

Room::Room(const TapeOptions& options, Header& header, void (*on_new_stretch)())
    : header_(header),
      // A guess, for the chunks that a remote file hands out before it has asked.
      likely_bytes_(options.limit_bytes ? options.limit_bytes : 64 << 20),
      budget_(options.limit, options.limit_bytes, options.ledger, options.path) {
  if (options.limit == Limit::kJobBound || options.limit == Limit::kRing) {
    ring_.emplace(header_, space_, on_new_stretch);
  }
}

int Room::enter() {
  const std::lock_guard lock(mutex_);
  grow(smallest_grant());
  if (space_.room()) return 0;
  budget_.leave(0);
  has_left_ = true;
  return ENOSPC;
}

// The next restatement must fit beside the last, and can be larger by a stretch.
uint64_t Room::spare() const {
  return ring_ ? ring_->restated_bytes() + stretch_of(space_.limit()) : 0;
}

int Room::place(const os::File& file, Chunk& chunk, const ChunkRequest& request) {
  is_tended_ = false;
  watch_disk(file);
  // As a last resort the newest stretches are ended early, so that they can go too. Once all have
  // gone, the history gives way.
  constexpr int kEndsOfAll = 4, kEndsWithShrinking = 4;
  int early_ends = ring_ && chunk.head.lane != kLastingLane ? kEndsOfAll + kEndsWithShrinking : 0;
  for (;;) {
    const uint64_t changes = changes_;
    int error = space_.take(file, chunk, request, spare());
    if (error != ENOBUFS) return error;
    const std::lock_guard lock(mutex_);
    if (changes != changes_) continue;
    error = make_room(file, request.wanted);
    if (error == ENOBUFS && early_ends-- > 0) {
      if (early_ends < kEndsWithShrinking) ring_->shrink_history();
      ring_->begin_stretch();
    } else if (error == ENOBUFS) {
      error = space_.take(file, chunk, {request.needed, request.needed, request.records}, 0);
      return error == ENOBUFS && is_nearly_full_ && chunk.head.lane != kLastingLane ? ENOSPC
                                                                                    : error;
    } else if (error || (chunk.awaits_copying && chunk.is_dropped)) {
      return error;
    }
  }
}

int Room::make_room(const os::File& file, uint64_t bytes) {
  if (has_left_) return ECANCELED;
  int error = 0;
  if (!grow(bytes)) error = ring_ && ring_->can_drop() ? ring_->drop_oldest(file) : ENOBUFS;
  changes_ += !error;
  return error;
}

Budget::Request Room::request_for(uint64_t bytes) {
  const uint64_t held = space_.limit();
  // In large steps, since each is a visit to the ledger; but what is granted is lost to the others.
  const uint64_t step = std::max({bytes, smallest_grant(), std::min(held, likely_bytes_ / 16)});
  return {held, held + os::whole_pages(step), ring_ ? ring_->oldest_event_ns() : 0};
}

bool Room::grow(uint64_t bytes) {
  const Budget::Request request = request_for(bytes);
  const Budget::Grant grant = budget_.ask(request);
  space_.set_limit(grant.bytes);
  likely_bytes_ = grant.likely_bytes;
  describe_job();
  return space_.limit() > request.held;
}

void Room::describe_job() {
  header_.change([&](FileHeader& header) {
    header.dropped_files = budget_.job().dropped_files;
    header.job_start_ns = budget_.job().start_ns;
  });
}

void Room::watch_disk(const os::File& file) {
  const bool is_nearly_full = budget_.is_nearly_full(file.free_bytes());
  if (is_nearly_full == is_nearly_full_) return;
  const std::lock_guard lock(mutex_);
  if (is_nearly_full_.exchange(is_nearly_full) || !is_nearly_full) return;
  header_.count(Loss::kDiskNearlyFull);
  // To drop its first stretch, a ring needs a little room for what it restates.
  const uint64_t bytes = space_.file_bytes();
  const uint64_t last = std::clamp<uint64_t>(bytes / kStretchesInRing, smallest_grant(), 8 << 20);
  space_.set_limit(std::min(space_.limit(), bytes + last));
  likely_bytes_ = space_.limit();
}

bool Room::wants_tending() const {
  return !is_tended_ && space_.room() < spare() + stretch_of(space_.limit()) / 2;
}

int Room::tend(const os::File& file) {
  const std::lock_guard lock(mutex_);
  if (!wants_tending()) return 0;
  is_tended_ = true;
  const int error = make_room(file, 0);
  return error == ENOBUFS || error == ECANCELED ? 0 : error;
}

bool Room::reserve_beside(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return !has_left_ && budget_.ask_beside(request_for(0), bytes);
}

void Room::leave() {
  const std::lock_guard lock(mutex_);
  space_.close();
  if (std::exchange(has_left_, true)) return;
  budget_.leave(space_.file_bytes());
  describe_job();
}

size_t Room::largest_chunk() const {
  // What threads hold cannot be dropped, so the more they hold, the smaller the chunks. A file that
  // ends at its limit has smaller ones towards it, so that little is left empty.
  const uint64_t likely = likely_bytes_;
  return ring_ ? likely / std::max<size_t>(256, 16 * ring_->held_chunks())
               : (likely - std::min(likely, file_bytes())) / 16;
}

void Room::hand_out(const std::shared_ptr<Chunk>& chunk) {
  if (ring_ && chunk->head.lane != kLastingLane) ring_->add(chunk, stretch_of(likely_bytes_));
}

void Room::take_back(const Chunk& chunk) {
  if (ring_ && chunk.head.lane != kLastingLane) ring_->release(chunk);
}

}  // namespace tapeline
