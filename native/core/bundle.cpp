#include "core/bundle.h"

#include <algorithm>

#include "core/os.h"

namespace tapeline {
namespace {

constexpr size_t kLargestBundleChunk = 1 << 20;

struct Piece {
  ChunkKind kind;
  uint32_t lane;
  size_t record_bytes;  // 0 for notes
  std::string_view rest;

  size_t next_bytes(size_t at = 0) const {
    return record_bytes ? record_bytes : NoteView{rest.substr(at)}.header().bytes;
  }

  std::string_view take_at_most(size_t bytes) {
    size_t taken = 0;
    while (taken < rest.size() && taken + next_bytes(taken) <= bytes) taken += next_bytes(taken);
    const std::string_view records = rest.substr(0, taken);
    rest.remove_prefix(taken);
    return records;
  }
};

}  // namespace

void Bundle::add_notes(std::string_view notes) {
  notes_ += notes;
  bytes_ += notes.size();
}

void Bundle::note(NoteKind kind, Numbers numbers) {
  struct {
    std::string bytes;
    char* reserve(size_t count) { return bytes.resize(count), bytes.data(); }
    void commit(size_t) {}
  } note;
  write_note(note, kind, 0, numbers, {});
  add_notes(note.bytes);
}

int Bundle::write(const os::File& file, Space& space, ChunkHeader& head,
                  std::vector<Extent>& extents) const {
  constexpr size_t kHead = sizeof(ChunkHeader);
  std::vector<Piece> pieces;
  for (const auto& [key, section] : sections_) {
    pieces.push_back({key.first, key.second, section.record_bytes, section.records});
  }
  if (!notes_.empty()) pieces.push_back({ChunkKind::kNotes, head.lane, 0, notes_});

  size_t left = bytes_;
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    ++head.sequence;
    Chunk chunk(head, Updates::kNone);
    const size_t all = left + kHead * (pieces.end() - piece + 1);
    const size_t needed = os::whole_pages(2 * kHead + piece->next_bytes());
    const size_t wanted = std::max(needed, os::whole_pages(std::min(all, kLargestBundleChunk)));
    if (const int error = space.take(file, chunk, {needed, wanted}, 0)) return error;
    extents.push_back({chunk.offset, chunk.head.bytes});

    std::string sections;
    const size_t room = chunk.head.bytes - kHead;
    while (piece != pieces.end() && sections.size() + kHead + piece->next_bytes() <= room) {
      const std::string_view records = piece->take_at_most(room - sections.size() - kHead);
      ChunkHeader section = chunk_header(piece->kind, piece->lane);
      section.used = records.size();
      section.bytes = kHead + section.used;
      state_range(section, piece->kind, records);
      sections.append(os::bytes_of(section)).append(records);
      left -= records.size();
      if (piece->rest.empty()) ++piece;
    }
    // The header last, or a reader of the live file might keep a copy of half of the sections.
    chunk.head.used = sections.size();
    int error = file.write({sections}, chunk.offset + kHead);
    if (!error) error = file.write({os::bytes_of(chunk.head)}, chunk.offset);
    if (error) return error;
  }
  return 0;
}

uint64_t bytes_in(const std::vector<Extent>& extents) {
  uint64_t bytes = 0;
  for (const Extent& extent : extents) bytes += extent.bytes;
  return bytes;
}

}  // namespace tapeline
