// Writes and parses notes. `format.h` lists their kinds.
#pragma once

#include <cstring>
#include <initializer_list>
#include <string_view>

#include "core/format.h"
#include "core/stream.h"

namespace tapeline {

using Numbers = std::initializer_list<int64_t>;
using Texts = std::initializer_list<std::string_view>;

inline constexpr size_t kLongestText = 64 << 10;  // but for source

// Whether such a note holds for the whole life of the process, and not for the events around it.
inline bool is_lasting(NoteKind kind) {
  return kind == NoteKind::kProcess || kind == NoteKind::kHealth || kind == NoteKind::kSource ||
         kind == NoteKind::kPause || kind == NoteKind::kResume;
}

// To a Stream, or to anything else with its `reserve` and `commit`. `id`, unless it is 0, goes
// before the numbers. Returns where the note is, or null.
template <class Output>
char* write_note(Output& stream, NoteKind kind, Id id, Numbers numbers, Texts texts) {
  const uint8_t number_count = numbers.size() + (id != 0);
  uint32_t bytes = sizeof(NoteHeader) + number_count * sizeof(int64_t);
  for (const std::string_view text : texts) bytes += sizeof(uint32_t) + text.size();
  char* const note = stream.reserve(bytes);
  if (!note) return nullptr;
  char* place = note;
  const auto put = [&](auto value) {
    std::memcpy(place, &value, sizeof value);
    place += sizeof value;
  };
  put(NoteHeader{bytes, kind, number_count, static_cast<uint8_t>(texts.size())});
  if (id) put(int64_t{id});
  for (const int64_t number : numbers) put(number);
  for (const std::string_view text : texts) {
    put(static_cast<uint32_t>(text.size()));
    place += text.copy(place, text.size());
  }
  stream.commit(bytes);
  return note;
}

struct NoteView {
  std::string_view bytes;

  // Takes the first note off `rest`. It is empty at the end.
  static NoteView take_from(std::string_view& rest) {
    const size_t size = rest.size() < sizeof(NoteHeader) ? 0 : NoteView{rest}.header().bytes;
    if (size < sizeof(NoteHeader) || size > rest.size()) return {};
    const NoteView note{rest.substr(0, size)};
    rest.remove_prefix(size);
    return note;
  }

  explicit operator bool() const { return !bytes.empty(); }
  NoteKind kind() const { return header().kind; }

  int64_t number(size_t index) const {
    int64_t value = 0;
    const size_t offset = sizeof(NoteHeader) + index * sizeof value;
    if (offset + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[offset], sizeof value);
    return value;
  }

  std::string_view first_text() const {
    const size_t offset = sizeof(NoteHeader) + header().numbers * sizeof(int64_t);
    uint32_t size = 0;
    if (offset + sizeof size > bytes.size()) return {};
    std::memcpy(&size, &bytes[offset], sizeof size);
    return bytes.substr(offset + sizeof size, size);
  }

  NoteHeader header() const {
    NoteHeader value;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }
};

template <class Visit>
void each_note(std::string_view notes, Visit visit) {
  while (const NoteView note = NoteView::take_from(notes)) visit(note);
}

}  // namespace tapeline
