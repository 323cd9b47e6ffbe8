#include "kernel/descriptors.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <vector>

#include "kernel/text.h"

namespace tapeline::kernel {
namespace {

using enum SampleReason;

constexpr size_t kMostDescriptors = 32;  // each costs a look-up in /proc

SampleReason reason_of_socket(const std::string& path) {
  char name[32];
  const ssize_t bytes = getxattr(path.c_str(), "system.sockprotoname", name, sizeof name);
  const std::string_view protocol(name, std::max<ssize_t>(bytes, 0));
  if (protocol.starts_with("UNIX")) return kPipe;
  for (const std::string_view family : {"TCP", "UDP", "MPTCP", "SCTP"}) {
    if (protocol.starts_with(family)) return kNetwork;
  }
  return kUnknown;
}

SampleReason shared_reason(const ThreadFiles& thread, const std::vector<int>& descriptors) {
  if (descriptors.empty()) return kSleep;
  if (descriptors.size() > kMostDescriptors) return kUnknown;
  const SampleReason first = reason_of_descriptor(thread, descriptors.front());
  for (const int descriptor : std::span(descriptors).subspan(1)) {
    if (first == kUnknown || reason_of_descriptor(thread, descriptor) != first) return kUnknown;
  }
  return first;
}

bool read_argument(const ThreadFiles& thread, void* into, uint64_t address, size_t bytes) {
  return !bytes || thread.read_memory(into, reinterpret_cast<const void*>(address), bytes);
}

}  // namespace

SampleReason reason_of_descriptor(const ThreadFiles& thread, int descriptor) {
#ifndef STATX_TYPE  // before glibc 2.28, which conda's compilers still build for
  return kUnknown;
#else
  const std::string path = thread.path("fd/" + std::to_string(descriptor));
  // A plain stat would ask a remote filesystem's server, which may be what the thread waits for.
  struct statx status;
  if (statx(AT_FDCWD, path.c_str(), AT_STATX_DONT_SYNC, STATX_TYPE, &status) != 0) return kUnknown;
  switch (status.stx_mode & S_IFMT) {
    case S_IFREG:
      // An eventfd and its like pass for empty files of no filesystem's on some kernels.
      return status.stx_size || thread.is_uninterruptible() ? kDisk : kUnknown;
    case S_IFBLK:
      return kDisk;
    case S_IFIFO:
      return kPipe;
    case S_IFSOCK:
      return reason_of_socket(path);
    default:
      return kUnknown;
  }
#endif
}

SampleReason reason_of_poll(const ThreadFiles& thread, const SystemCall& call) {
  pollfd entries[kMostDescriptors];
  const uint32_t count = call.arguments[1];
  if (count > kMostDescriptors ||
      !read_argument(thread, entries, call.arguments[0], count * sizeof(pollfd))) {
    return kUnknown;
  }
  std::vector<int> descriptors;
  for (const pollfd& entry : std::span(entries, count)) {
    if (entry.fd >= 0) descriptors.push_back(entry.fd);
  }
  return shared_reason(thread, descriptors);
}

SampleReason reason_of_select(const ThreadFiles& thread, const SystemCall& call) {
  const uint32_t count = call.arguments[0];
  if (count > FD_SETSIZE) return kUnknown;
  std::vector<int> descriptors;
  for (const uint64_t address : std::span(call.arguments).subspan(1, 3)) {
    if (!address) continue;
    fd_set set{};
    if (!read_argument(thread, &set, address, (count + 7) / 8)) return kUnknown;
    for (uint32_t descriptor = 0; descriptor < count; ++descriptor) {
      if (FD_ISSET(descriptor, &set)) descriptors.push_back(descriptor);
    }
  }
  return shared_reason(thread, descriptors);
}

SampleReason reason_of_epoll(const ThreadFiles& thread, const SystemCall& call) {
  const int poller = call.arguments[0];
  const os::File file(thread.path("fdinfo/" + std::to_string(poller)), os::File::Mode::kRead);
  char buffer[4096];  // enough for more than kMostDescriptors
  std::vector<int> descriptors;
  for (std::string_view text(buffer, file.read(buffer, sizeof buffer)); !text.empty();) {
    std::string_view line = take_line(text);
    if (take_word(line) == "tfd:") descriptors.push_back(take_number<int>(line).value_or(-1));
  }
  // An event loop always listens to a pipe of its own, also while it waits for a timer.
  return shared_reason(thread, descriptors) == kNetwork ? kNetwork : kUnknown;
}

}  // namespace tapeline::kernel
