// Reads back what a ring holds, for the thread that is dropping a stretch of it.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "core/chunk.h"
#include "core/file.h"

namespace tapeline {

class Contents {
 public:
  struct Entry {
    const Chunk* chunk;  // which only the dropping thread can take away
    Tick since;          // nothing in it was written earlier
  };

  Contents(const os::File& file, std::function<std::vector<Entry>()> list)
      : file_(file), list_(std::move(list)) {}

  // Those of this moment that may have what was written before `until`, oldest first.
  std::vector<const Chunk*> chunks(ChunkKind kind, Tick until = ~Tick{0}) const;
  // Its records. Valid until the next call.
  std::string_view read(const Chunk& chunk);
  // With its count of bytes, and its range of time if it states that.
  ChunkHeader head_of(const Chunk& chunk);

  // The start of the `count`th stretch after `tick`, or else the present.
  Tick start_after(Tick tick, size_t count) const;
  // The latest up to `tick`, or 0.
  Tick resume_before(Tick tick) const;

  std::vector<Tick> stretch_starts, resumes;

 private:
  const os::File& file_;
  const std::function<std::vector<Entry>()> list_;
  std::string buffer_;
  std::unordered_map<const Chunk*, ChunkHeader> full_heads_;
};

}  // namespace tapeline
