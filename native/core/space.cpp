#include "core/space.h"

#include <algorithm>
#include <cerrno>
#include <set>

namespace tapeline {
namespace {

int mark_unused(const os::File& file, Extent extent) {
  ChunkHeader head = chunk_header(ChunkKind::kUnused, 0);
  head.bytes = extent.bytes;
  return file.write({os::bytes_of(head)}, extent.offset);
}

}  // namespace

uint64_t Space::room_at_end() const {
  const uint64_t limit = limit_;
  return limit - std::min<uint64_t>(file_bytes_, limit);
}

int Space::take(const os::File& file, Chunk& chunk, const ChunkRequest& request, uint64_t spare) {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return ECANCELED;
  const auto reused =
      std::ranges::find_if(unused_, [&](const auto& one) { return one.second >= request.needed; });
  const bool is_reused = reused != unused_.end();
  const Extent from =
      is_reused ? Extent{reused->first, reused->second} : Extent{file_bytes_, room_at_end()};
  const uint64_t bytes = std::min<uint64_t>(request.wanted, from.bytes);
  if (bytes < request.needed || bytes + spare > room()) return ENOBUFS;

  const Extent rest{from.offset + bytes, from.bytes - bytes};
  if (is_reused && rest.bytes) {
    if (const int error = mark_unused(file, rest)) return error;
  }
  ChunkHeader head = chunk.head;
  head.bytes = bytes;
  // Every byte is written, so the disk is reserved: a store into a hole on a full one would fault.
  if (const int error = file.write({os::bytes_of(head), request.records}, from.offset, bytes)) {
    return error;
  }
  if (chunk.head.bytes != bytes) chunk.head.bytes = bytes;
  chunk.offset = from.offset;
  if (is_reused) {
    unused_.erase(reused);
    if (rest.bytes) unused_.emplace(rest.offset, rest.bytes);
    unused_bytes_ -= bytes;
  } else {
    header_.change([&](FileHeader& header) { header.file_bytes = file_bytes_ += bytes; });
  }
  return 0;
}

int Space::give_back(const os::File& file, const std::vector<Extent>& extents) {
  constexpr uint64_t kLargest = 1 << 30;  // a chunk's size has 32 bits
  const std::lock_guard lock(mutex_);
  std::set<uint64_t> changed;
  for (const Extent& extent : extents) {
    unused_.emplace(extent.offset, extent.bytes);
    unused_bytes_ += extent.bytes;
    changed.insert(extent.offset);
  }
  for (auto run = unused_.begin(); run != unused_.end(); ++run) {
    auto& [offset, bytes] = *run;
    bool is_changed = changed.contains(offset);
    for (auto next = std::next(run);
         next != unused_.end() && next->first == offset + bytes && bytes + next->second < kLargest;
         next = unused_.erase(next)) {
      bytes += next->second;
      is_changed = true;
    }
    if (const int error = is_changed ? mark_unused(file, {offset, bytes}) : 0) return error;
  }
  return 0;
}

void Space::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
}

}  // namespace tapeline
