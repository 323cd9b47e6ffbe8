// What /proc says of a thread. Each answer is empty where it does not say.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/file.h"

namespace tapeline::kernel {

struct SystemCall {
  static constexpr long kNone = -1;  // blocked outside one, as in a page fault
  long number;
  std::array<uint64_t, 6> arguments;
};

struct ThreadState {
  bool is_runnable;
  std::optional<SystemCall> blocked_in;
};

class ThreadFiles {
 public:
  // With no `pid`, one of this process's.
  explicit ThreadFiles(uint32_t tid, uint32_t pid = 0) : tid_(tid), pid_(pid) {}

  // Opening a file costs more than reading it. Only for a caller with private descriptors.
  void keep_open();
  void close();
  bool is_kept_open() const { return is_kept_open_; }

  ThreadState state() const;
  // All that it has waited for a core. A wait is added when it ends.
  std::optional<int64_t> queued_ns() const;
  // Whether no signal could end its wait, as when it waits for storage.
  bool is_uninterruptible() const;
  // Since this was last asked.
  bool has_had_major_faults();
  // The function in which it waits.
  std::string kernel_function() const;

  std::string path(std::string_view name) const;
  bool read_memory(void* into, const void* from, size_t bytes) const;

 private:
  std::string_view read(const char* name, std::span<char> into,
                        const std::optional<os::File>& kept = std::nullopt) const;

  const uint32_t tid_, pid_;
  bool is_kept_open_ = false;
  std::optional<os::File> syscall_, schedstat_;
  std::optional<uint64_t> major_faults_;
};

// False under an emulator, where /proc has the numbers of another processor's calls.
bool shows_system_calls();

}  // namespace tapeline::kernel
