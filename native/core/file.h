// Files. Functions that return int give 0 or an errno.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace tapeline::os {

// Open only for a moment, unless its thread has private descriptors: a program may close those
// that it does not know, and then reuse their numbers for files of its own.
class File {
 public:
  // A file that is created is its owner's alone.
  enum class Mode { kCreate, kUpdate, kUpdateOrCreate, kRead };
  File(const std::string& path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int error() const { return error_; }
  int descriptor() const { return descriptor_; }
  uint64_t size() const;
  // On its filesystem, for this user. All ones where that is not known.
  uint64_t free_bytes() const;

  bool is_in_memory() const;

  int try_lock() const;
  void unlock() const;
  // The parts one after another, and then zeros until `least_bytes` are written.
  int write(std::initializer_list<std::string_view> parts, uint64_t offset,
            size_t least_bytes = 0) const;
  size_t read(void* into, size_t bytes, uint64_t offset = 0) const;
  int sync() const;

 private:
  int descriptor_;
  int error_;
};

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Rises with every write of this process's, and so tells a slow server from one that hangs.
uint64_t writes_done();

struct Status {
  int error;
  uint64_t inode, bytes;
};
Status status_of(const std::string& path);
// Changes when the file is made, replaced, written or removed.
uint64_t version_of(const std::string& path);
std::optional<std::string> read_regular_file(const std::string& path, size_t most_bytes);
// One of the kernel's, which states no size. Empty if it cannot be read.
std::string read_generated_file(const std::string& path);
void remove(const std::string& path);
size_t count_files(const std::string& folder, std::string_view suffix);
// Whether the path is on a filesystem that is known to have no server behind it.
bool is_local(const std::string& path);

}  // namespace tapeline::os
