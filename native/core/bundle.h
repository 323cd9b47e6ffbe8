// Records of several kinds and lanes that are written as one, and freed as one.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/notes.h"
#include "core/space.h"

namespace tapeline {

class Bundle {
 public:
  template <class Record>
  void add(ChunkKind kind, uint32_t lane, const Record& record) {
    Section& section = sections_[{kind, lane}];
    section.record_bytes = sizeof record;
    section.records += os::bytes_of(record);
    bytes_ += sizeof record;
  }

  // In order. They come after the records.
  void add_notes(std::string_view notes);
  void note(NoteKind kind, Numbers numbers);
  size_t bytes() const { return bytes_; }

  // Adds the room that it took to `extents`, also when it fails. `head` is that of its chunks, and
  // its `sequence` rises with each. Returns 0 or an errno, which is ENOBUFS for lack of room.
  int write(const os::File& file, Space& space, ChunkHeader& head,
            std::vector<Extent>& extents) const;

 private:
  struct Section {
    size_t record_bytes = 0;
    std::string records;
  };

  std::map<std::pair<ChunkKind, uint32_t>, Section> sections_;
  std::string notes_;
  size_t bytes_ = 0;
};

uint64_t bytes_in(const std::vector<Extent>& extents);

}  // namespace tapeline
