// The bytes of one file: where a new chunk goes, within a limit. Safe to call from any thread.
//
// Readers go from one chunk's header to the next, so unused bytes are chunks too, and each write
// here leaves that chain whole.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "core/chunk.h"
#include "core/header.h"

namespace tapeline {

struct Extent {
  uint64_t offset, bytes;
};

struct ChunkRequest {
  size_t needed, wanted;  // in bytes of whole pages, with the header
  std::string_view records = {};
};

class Space {
 public:
  explicit Space(Header& header) : header_(header) {}

  // Writes the chunk, with a header that counts no records yet, and sets its place and size.
  // Returns 0 or an errno, which is ENOBUFS if it does not fit or would leave less than `spare`.
  int take(const os::File& file, Chunk& chunk, const ChunkRequest& request, uint64_t spare);
  int give_back(const os::File& file, const std::vector<Extent>& extents);
  // Waits for a `take` that is under way. Later ones fail.
  void close();

  uint64_t file_bytes() const { return file_bytes_; }
  uint64_t limit() const { return limit_; }
  void set_limit(uint64_t bytes) { limit_ = bytes / os::page_bytes() * os::page_bytes(); }
  uint64_t room() const { return unused_bytes_ + room_at_end(); }

 private:
  uint64_t room_at_end() const;

  Header& header_;
  std::atomic<uint64_t> limit_{0}, file_bytes_{os::page_bytes()}, unused_bytes_{0};
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> unused_;  // bytes, by offset
  bool is_closed_ = false;
};

}  // namespace tapeline
