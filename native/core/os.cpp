#include "core/os.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <vector>

namespace tapeline::os {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

int open_flags(File::Mode mode) {
  switch (mode) {
    case File::Mode::kCreate:
      return O_RDWR | O_CREAT | O_EXCL;
    case File::Mode::kUpdate:
      return O_RDWR;
    default:
      return O_RDONLY | O_NONBLOCK;
  }
}

int64_t clock_ns(clockid_t clock) {
  timespec time;
  if (clock_gettime(clock, &time) != 0) return -1;
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

std::string first_line(const std::string& path) {
  char text[256];
  const std::string_view all(text, File(path, File::Mode::kRead).read(text, sizeof text));
  return std::string(all.substr(0, all.find('\n')));
}

std::string task_file(uint32_t tid, const char* name) {
  return first_line("/proc/self/task/" + std::to_string(tid) + "/" + name);
}

}  // namespace

File::File(const std::string& path, Mode mode)
    : descriptor_(open(path.c_str(), open_flags(mode) | O_CLOEXEC, 0666)),
      error_(descriptor_ < 0 ? errno : 0) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

uint64_t File::identity() const {
  struct stat status;
  return fstat(descriptor_, &status) == 0 ? status.st_ino : 0;
}

bool File::on_network() const {
  // NFS, SMB, SMB2, CIFS, Lustre, GPFS, Ceph, BeeGFS, 9P and FUSE.
  static constexpr uint32_t kTypes[] = {0x6969,     0x517b,     0xfe534d42, 0xff534d42, 0x0bd00bd0,
                                        0x47504653, 0x00c36400, 0x19830326, 0x01021997, 0x65735546};
  struct statfs status;
  return fstatfs(descriptor_, &status) == 0 &&
         std::count(std::begin(kTypes), std::end(kTypes), static_cast<uint32_t>(status.f_type));
}

void File::lock() const { flock(descriptor_, LOCK_EX | LOCK_NB); }

int File::extend(uint64_t offset, size_t bytes, std::string_view head, void** mapping) const {
  // Writing past the limit raises SIGXFSZ, which would end the program.
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) return EFBIG;

  // Reserve before mapping: writing to a hole on a full disk raises SIGBUS in the user's thread.
  static char zeros[16 << 10];
  for (size_t done = 0; done < bytes;) {
    std::vector<iovec> parts;
    size_t planned = std::max(done, head.size());
    if (done < head.size()) parts.push_back({const_cast<char*>(&head[done]), head.size() - done});
    for (; planned < bytes && parts.size() < 256; planned += parts.back().iov_len) {
      parts.push_back({zeros, std::min(sizeof zeros, bytes - planned)});
    }
    const ssize_t written = pwritev(descriptor_, parts.data(), parts.size(), offset + done);
    if (written < 0 && errno != EINTR) return errno;
    done += std::max<ssize_t>(written, 0);
  }
  *mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset);
  if (*mapping == MAP_FAILED) return errno;
  madvise(*mapping, bytes, MADV_DONTFORK);
  // One call instead of a fault per page. EFAULT says that touching the pages would raise SIGBUS.
  if (madvise(*mapping, bytes, kPopulateWrite) != 0 && errno == EFAULT) {
    unmap(*mapping, bytes);
    return ENOSPC;
  }
  return 0;
}

size_t File::read(void* into, size_t bytes, uint64_t offset) const {
  return std::max<ssize_t>(pread(descriptor_, into, bytes, offset), 0);
}

void File::sync() const { fdatasync(descriptor_); }

void unmap(void* mapping, size_t bytes) { munmap(mapping, bytes); }

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

uint64_t version_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return 0;
  const uint64_t written_ns = status.st_mtim.tv_sec * 1'000'000'000ULL + status.st_mtim.tv_nsec;
  return written_ns + (status.st_ino << 32) + status.st_size;
}

std::optional<std::string> read_regular_file(const std::string& path, size_t most_bytes) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  if (static_cast<size_t>(status.st_size) > most_bytes) return std::nullopt;
  std::string text(status.st_size, '\0');
  if (File(path, File::Mode::kRead).read(text.data(), text.size()) != text.size()) {
    return std::nullopt;
  }
  return text;
}

int64_t monotonic_ns() { return clock_ns(CLOCK_MONOTONIC); }

int64_t wall_ns() { return clock_ns(CLOCK_REALTIME); }

bool kernel_trusts_cpu_counter() {
  // The kernel withdraws "tsc" from this list when it finds the counter unstable or out of step.
  const std::string sources =
      first_line("/sys/devices/system/clocksource/clocksource0/available_clocksource");
  return (" " + sources + " ").find(" tsc ") != std::string::npos;
}

uint32_t thread_id() { return syscall(SYS_gettid); }

std::string thread_name(uint32_t tid) { return task_file(tid, "comm"); }

int64_t thread_cpu_ns(uint32_t tid) {
  // The kernel's id for a thread's CPU clock. pthread_getcpuclockid would crash on a dead thread.
  return clock_ns(static_cast<clockid_t>(~tid << 3 | 6));
}

bool thread_is_runnable(uint32_t tid) {
  const std::string status = task_file(tid, "stat");
  const size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status[name_end + 2] == 'R';
}

int other_runnable_threads() {
  DIR* threads = opendir("/proc/self/task");
  if (!threads) return 0;
  int count = 0;
  while (const dirent* entry = readdir(threads)) {
    const uint32_t tid = std::atoi(entry->d_name);
    count += tid && tid != thread_id() && thread_is_runnable(tid);
  }
  closedir(threads);
  return count;
}

int usable_cores() {
  cpu_set_t allowed;
  const bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return is_known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
}

void at_thread_exit(void (*function)(void*), void* value) {
  static const pthread_key_t key = [&] {
    pthread_key_t created;
    pthread_key_create(&created, function);
    return created;
  }();
  pthread_setspecific(key, value);
}

void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

bool QuietThread::start(void* (*function)(void*), void* argument) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread;
  if (pthread_create(&thread, nullptr, function, argument) == 0) {
    pthread_setname_np(thread, "tapeline");
    handle_ = static_cast<uintptr_t>(thread);
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return handle_.has_value();
}

void QuietThread::join() {
  if (handle_) pthread_join(static_cast<pthread_t>(*handle_), nullptr);
  handle_.reset();
}

void use_private_descriptors() {
  constexpr long kCloseRange = 436, kUnshare = 2;  // which older headers lack
  syscall(kCloseRange, 0U, ~0U, kUnshare);
}

bool read_memory(void* into, const void* from, size_t bytes) {
  const iovec local{into, bytes}, remote{const_cast<void*>(from), bytes};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

int64_t resident_bytes() {
  const std::string pages = first_line("/proc/self/statm");
  const size_t gap = pages.find(' ');
  return gap == std::string::npos ? -1 : std::atoll(&pages[gap]) * page_bytes();
}

void* load_symbol(const char* library, const char* symbol, std::string* error) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* address = handle ? dlsym(handle, symbol) : nullptr;
  if (!address) *error = dlerror();
  return address;
}

}  // namespace tapeline::os
