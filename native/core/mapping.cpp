#include "core/mapping.h"

#include <signal.h>
#include <sys/mman.h>

#include <array>
#include <cerrno>
#include <mutex>
#include <utility>

namespace tapeline {

struct Mapping::Guard {
  std::atomic<bool> is_taken{false};
  std::atomic<char*> data{nullptr};  // set last, and cleared first
  std::atomic<size_t> bytes{0};
  std::atomic<std::atomic<bool>*> has_faulted{nullptr};
};

namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// Never freed or locked, since a signal handler reads it.
struct GuardBlock {
  std::array<Mapping::Guard, 128> guards;
  GuardBlock* next = nullptr;
};
std::atomic<GuardBlock*> guard_blocks{nullptr};

Mapping::Guard& take_guard() {
  for (;;) {
    for (GuardBlock* block = guard_blocks; block; block = block->next) {
      for (Mapping::Guard& guard : block->guards) {
        if (!guard.is_taken && !guard.is_taken.exchange(true)) return guard;
      }
    }
    auto* block = new GuardBlock{{}, guard_blocks};
    while (!guard_blocks.compare_exchange_weak(block->next, block)) {
    }
  }
}

bool replace_mapping_at(const void* address) {
  for (GuardBlock* block = guard_blocks; block; block = block->next) {
    for (Mapping::Guard& guard : block->guards) {
      char* const data = guard.data;
      const size_t bytes = guard.bytes;
      if (!data || address < data || address >= data + bytes || data != guard.data) continue;
      *guard.has_faulted = true;
      return mmap(data, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data;
    }
  }
  return false;
}

// A handler that came after ours may pass the signal back to ours. So each time ours goes first
// again it is another function, with its own successor, and the chain cannot become a loop.
constexpr size_t kHandlers = 8;
struct sigaction successors[kHandlers];

template <size_t kIndex>
void on_bus_error(int number, siginfo_t* info, void* context) {
  const os::KeepErrno keep;
  const bool is_fault = info->si_code > 0;
  if (is_fault ? replace_mapping_at(info->si_addr) : os::QuietThread::hand_back(*info, context))
    return;
  const struct sigaction& next = successors[kIndex];
  if (next.sa_handler == SIG_DFL || (next.sa_handler == SIG_IGN && is_fault)) {
    signal(number, SIG_DFL);
    if (!is_fault) raise(number);  // a fault comes again by itself
  } else if (next.sa_handler != SIG_IGN) {
    next.sa_flags& SA_SIGINFO ? next.sa_sigaction(number, info, context) : next.sa_handler(number);
  }
}

constexpr auto kBusHandlers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{on_bus_error<kIndex>...};
}(std::make_index_sequence<kHandlers>());

std::atomic<bool> is_installing{false};

}  // namespace

void guard_mappings() {
  static std::once_flag fork_handler;
  std::call_once(fork_handler, os::at_fork, nullptr, nullptr, [] {
    for (GuardBlock* block = guard_blocks; block; block = block->next) {
      for (Mapping::Guard& guard : block->guards) guard.data = nullptr, guard.is_taken = false;
    }
    is_installing = false;
  });
  if (is_installing.exchange(true)) return;
  static size_t used = 0;
  struct sigaction current;
  sigaction(SIGBUS, nullptr, &current);
  size_t index = 0;
  while (index < used && current.sa_sigaction != kBusHandlers[index] &&
         current.sa_handler != successors[index].sa_handler) {
    ++index;
  }
  if (index < kHandlers && current.sa_sigaction != kBusHandlers[index]) {
    if (index == used) successors[used++] = current;
    current.sa_sigaction = kBusHandlers[index];
    current.sa_flags = (current.sa_flags & SA_RESTART) | SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    sigaction(SIGBUS, &current, nullptr);
    os::QuietThread::note_fault_handler();
  }
  is_installing = false;
}

int Mapping::map(const os::File& file, uint64_t offset, size_t bytes,
                 std::atomic<bool>& has_faulted) {
  Guard& guard = take_guard();
  guard_ = &guard;
  void* const data = mmap(nullptr, bytes, kReadWrite, MAP_SHARED, file.descriptor(), offset);
  if (data == MAP_FAILED) return errno;
  guard.has_faulted = &has_faulted;
  guard.bytes = bytes_ = bytes;
  guard.data = data_ = static_cast<char*>(data);
  madvise(data, bytes, MADV_DONTFORK);
  // One call instead of a fault per page. EFAULT says that touching the pages would raise SIGBUS.
  return madvise(data, bytes, kPopulateWrite) != 0 && errno == EFAULT ? ENOSPC : 0;
}

int Mapping::allocate(size_t bytes) {
  void* const data =
      mmap(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (data == MAP_FAILED) return errno;
  madvise(data, bytes, MADV_DONTFORK);
  data_ = static_cast<char*>(data);
  bytes_ = bytes;
  return 0;
}

void Mapping::reset() {
  if (Guard* guard = std::exchange(guard_, nullptr)) {
    guard->data = nullptr;
    guard->is_taken = false;
  }
  if (data_) munmap(std::exchange(data_, nullptr), bytes_);
}

}  // namespace tapeline
