// Every call to the operating system. Functions that return int give 0 or an errno.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tapeline::os {

// Open only for a moment: a program may close descriptors that it does not know, and then reuse
// their numbers for files of its own.
class File {
 public:
  enum class Mode { kCreate, kUpdate, kRead };
  File(const std::string& path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int error() const { return error_; }
  uint64_t identity() const;
  bool on_network() const;
  // Tells readers that the writer lives. Lasts while any mapping made from this File does.
  void lock() const;
  // Fills [offset, offset + bytes) with `head` and then zeros, and maps it. Children do not
  // inherit the mapping.
  int extend(uint64_t offset, size_t bytes, std::string_view head, void** mapping) const;
  size_t read(void* into, size_t bytes, uint64_t offset = 0) const;
  void sync() const;

 private:
  int descriptor_;
  int error_;
};

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

void unmap(void* mapping, size_t bytes);
size_t page_bytes();
// Changes when the file is made, replaced, written or removed.
uint64_t version_of(const std::string& path);
std::optional<std::string> read_regular_file(const std::string& path, size_t most_bytes);

int64_t monotonic_ns();
int64_t wall_ns();
bool kernel_trusts_cpu_counter();

uint32_t thread_id();
std::string thread_name(uint32_t tid);
// Negative when the thread is gone.
int64_t thread_cpu_ns(uint32_t tid);
bool thread_is_runnable(uint32_t tid);
int other_runnable_threads();
int usable_cores();
// Calls `function(value)` when the calling thread ends. One function per process.
void at_thread_exit(void (*function)(void*), void* value);
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// A thread that takes no signals, so that the program's own threads get them all.
class QuietThread {
 public:
  bool start(void* (*function)(void*), void* argument);
  void join();

 private:
  std::optional<uintptr_t> handle_;
};

// Gives the calling thread an empty table of descriptors, where the kernel can. What it opens then
// takes no number from the program, and cannot be closed by it.
void use_private_descriptors();

// Copies this process's own memory, and fails where a plain read would crash.
bool read_memory(void* into, const void* from, size_t bytes);
int64_t resident_bytes();

// Null on failure, with the reason in `error`. The library is never unloaded.
void* load_symbol(const char* library, const char* symbol, std::string* error);

}  // namespace tapeline::os
