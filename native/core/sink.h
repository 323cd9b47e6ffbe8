// How records reach a process's file. Functions that return int give 0 or an errno.
#pragma once

#include "core/room.h"

namespace tapeline {

class Sink {
 public:
  virtual ~Sink() = default;

  // For the program's threads.
  virtual int create() = 0;
  // Gives the chunk its size and its memory.
  virtual int open(const std::shared_ptr<Chunk>& chunk, const ChunkRequest& request) = 0;
  virtual void release(Chunk& chunk) = 0;
  // Of records that have yet to reach the file.
  virtual uint64_t waiting_bytes() const = 0;

  // For the keeper's thread. `may_hold_file` says that the program cannot see its descriptors.
  virtual int tend(bool may_hold_file) = 0;
  virtual void let_go() = 0;  // of the file, before that thread ends

  // Writes what is left, and then the header with this ending.
  struct Ending {
    FileState state;
    int error;
    Anchor time;

    void operator()(FileHeader& header) const {
      header.state = state, header.error = error, header.end = time;
    }
  };
  virtual int finish(const Ending& ending) = 0;
};

// For a local filesystem. Chunks are mappings of the file, so a kill loses nothing.
std::unique_ptr<Sink> mapped_sink(const std::string& path, Header& header, Room& room);

// For any other, where even a store into a mapping can wait for a server. Chunks are plain memory,
// and only the keeper touches the file. It must be the one to call `finish` too.
std::unique_ptr<Sink> copying_sink(const std::string& path, Header& header, Room& room);

}  // namespace tapeline
