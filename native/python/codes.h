// From code objects to functions and lines in the tape. Needs no GIL: everything that it
// reads is immutable, and it reads through copies.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/lane.h"
#include "python/cpython.h"

namespace tapeline {

// A thread's own frames keep their code alive. Another thread's can die while being read.
using ReadMemory = bool (*)(void* into, const void* from, size_t bytes);
bool read_live_memory(void* into, const void* from, size_t bytes);
// Comes before another thread's frames are read. Code that dies after it gets no name or line.
void begin_reading_frames();

// Each fails unless it finds an object of that type. Of code, only the part before its
// instructions.
bool copy_code(PyCodeObject& copy, const PyCodeObject* code, ReadMemory read);
std::optional<std::string> copy_text(const PyObject* text, ReadMemory read);
std::optional<std::string> copy_bytes(const PyObject* object, ReadMemory read);

struct CodeSettings {
  std::vector<std::pair<std::string, CodeOrigin>> prefixes;  // the longest match decides
  bool store_source = false;
};
// Both need the GIL.
void configure_codes(CodeSettings settings);
void watch_code_deaths();

// Where the part of a path begins that an installer chose. 0 if the file was not installed.
size_t start_of_package(std::string_view file);
CodeOrigin origin_of(std::string_view file);
bool stores_source();

struct Code {
  Id id;
  CodeOrigin origin;
};
// Source is stored for the user's files, and for a library's when they run inside a model.
std::optional<Code> define_code(Lane& lane, const PyCodeObject* code, bool in_model,
                                ReadMemory read = read_live_memory);
Code define_code(Lane& lane, std::string_view file, std::string_view function, int first_line,
                 bool in_model, const PyCodeObject* code = nullptr);

// 0 where the frame is not running a line of its own; nothing where the two do not fit together.
std::optional<int> line_of(Lane& lane, const PyCodeObject* code, const void* instruction,
                           ReadMemory read = read_live_memory);

Id define_frame(Lane& lane, Id caller, Id code, int line, Id module);

}  // namespace tapeline
