// Calls to the operating system, but for those about files and mappings.
#pragma once

#include <signal.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/file.h"
#include "core/format.h"

namespace tapeline::os {

// The recorder runs between a program's system call and its look at errno.
struct KeepErrno {
  const int saved = errno;
  ~KeepErrno() { errno = saved; }
};

size_t page_bytes();
inline size_t whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) & -page_bytes(); }

int64_t monotonic_ns();
int64_t wall_ns();
uint64_t time_namespace();
std::string host_name();
bool kernel_trusts_cpu_counter();

// Of this process by default. Zero if there is no such process, or only its zombie.
ProcessMark mark_of_process(uint64_t pid = 0);
// False also when that cannot be found out.
bool has_ended(const ProcessMark& process);

uint32_t thread_id();
int thread_count();
std::string thread_name(uint32_t tid);
// Negative when the thread is gone.
int64_t thread_cpu_ns(uint32_t tid);
bool thread_is_runnable(uint32_t tid);
int64_t process_cpu_ns();
std::vector<uint32_t> other_runnable_threads();
int usable_cores();
// Asks that the calling thread wake on time, and not when another's timer ends or another gives up
// the core. It gets no larger share of the core for that.
void ask_to_wake_on_time();
// Calls `function(value)` when the calling thread ends. One function per process.
void at_thread_exit(void (*function)(void*), void* value);
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// A thread that starts with every signal blocked, so that the program's threads get them.
class QuietThread {
 public:
  bool start(void* (*function)(void*), void* argument);
  // Until the kernel no longer counts it, since Python warns of a fork beside other threads.
  void join();
  // Lets it end in its own time.
  void abandon();
  ~QuietThread() { abandon(); }

  // A blocked fault ends the process, whatever its handler. So such a thread calls this before each
  // round of work on a mapped file. It unblocks SIGBUS, unless one is waiting for the program.
  static void accept_faults();
  // Says that SIGBUS has a handler which calls `hand_back`. Until then, no thread accepts faults.
  static void note_fault_handler();
  // If such a thread has caught a SIGBUS that was sent to the process, sends it there again, and
  // blocks it on this thread until the program has taken it. The arguments are the handler's.
  static bool hand_back(const siginfo_t& info, void* context);

 private:
  std::optional<uintptr_t> handle_;
  uint32_t tid_ = 0;
};

// Gives the calling thread an empty table of descriptors, where the kernel can. What it opens then
// takes no number from the program, and cannot be closed by it.
bool use_private_descriptors();
long most_descriptors();

// Runs `work`, which returns an errno. If the program has used up its descriptors, runs it again on
// a thread that has its own.
template <class Work>
int with_descriptors(Work work) {
  struct Call {
    Work& work;
    int error;
  } call{work, work()};
  const auto again = [](void* argument) -> void* {
    Call& call = *static_cast<Call*>(argument);
    QuietThread::accept_faults();
    try {
      if (use_private_descriptors()) call.error = call.work();
    } catch (const std::bad_alloc&) {
      call.error = ENOMEM;
    }
    return nullptr;
  };
  if (QuietThread thread; call.error == EMFILE && thread.start(again, &call)) thread.join();
  return call.error;
}

// Copies this process's own memory, and fails where a plain read would crash.
bool read_memory(void* into, const void* from, size_t bytes);
bool read_memory_of(uint32_t pid, void* into, const void* from, size_t bytes);
int64_t resident_bytes();
// Those of this process's cgroup and of the ones above it, in both versions. Some may not exist.
std::vector<std::string> cgroup_folders(const std::string& controller);
// The machine's memory, or the limit of this process's cgroup or of one above it.
uint64_t most_memory_bytes();

// Null on failure, with the reason in `error`. The library is never unloaded.
void* load_symbol(const char* library, const char* symbol, std::string* error);

}  // namespace tapeline::os
