#include "kernel/waits.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include "kernel/descriptors.h"

namespace tapeline::kernel {
namespace {

using enum SampleReason;

constexpr int kAwaitOpenFileLock = 38;  // F_OFD_SETLKW, which older headers lack

// A fault can also wait for a lock of the kernel's, and a debugger can have stopped the thread.
bool is_paging_in(ThreadFiles& thread) {
  const std::string function = thread.kernel_function();
  for (const std::string_view start : {"folio_wait_bit", "__folio_lock", "wait_on_page_bit",
                                       "__lock_page", "io_schedule", "filemap_fault"}) {
    if (function.starts_with(start)) return true;
  }
  // A quick disk has answered by now.
  return function.empty() && thread.has_had_major_faults();
}

// Between a file and a socket, either can be the one that holds it up.
SampleReason reason_of_transfer(const ThreadFiles& thread, int other_than_file) {
  return thread.is_uninterruptible() ? kDisk : reason_of_descriptor(thread, other_than_file);
}

}  // namespace

const void* futex_of(const SystemCall& call) {
  return call.number == SYS_futex ? reinterpret_cast<const void*>(call.arguments[0]) : nullptr;
}

SampleReason reason_of_wait(ThreadFiles& thread, const SystemCall& call) {
  switch (call.number) {
    case SystemCall::kNone:
      return is_paging_in(thread) ? kDisk : kUnknown;

    case SYS_nanosleep:
    case SYS_clock_nanosleep:
      return kSleep;

    case SYS_futex:
    case SYS_flock:
    case SYS_semop:
    case SYS_semtimedop:
      return kLock;
    case SYS_fcntl: {
      const int command = call.arguments[1];
      return command == F_SETLKW || command == kAwaitOpenFileLock ? kLock : kUnknown;
    }

    case SYS_wait4:
    case SYS_waitid:
      return kChild;

    case SYS_read:
    case SYS_readv:
    case SYS_pread64:
    case SYS_preadv:
    case SYS_write:
    case SYS_writev:
    case SYS_pwrite64:
    case SYS_pwritev:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
    case SYS_accept:
    case SYS_accept4:
    case SYS_connect:
      return reason_of_descriptor(thread, call.arguments[0]);
    case SYS_sendfile:
      return reason_of_transfer(thread, call.arguments[0]);

    case SYS_ppoll:
      return reason_of_poll(thread, call);
    case SYS_pselect6:
      return reason_of_select(thread, call);
    case SYS_epoll_pwait:
      return reason_of_epoll(thread, call);

    case SYS_openat:  // which also waits for the other end of a named pipe
      return thread.is_uninterruptible() ? kDisk : kUnknown;
    case SYS_fsync:
    case SYS_fdatasync:
    case SYS_sync:
    case SYS_syncfs:
    case SYS_sync_file_range:
    case SYS_msync:
    case SYS_readahead:
    case SYS_fadvise64:
    case SYS_fallocate:
    case SYS_ftruncate:
    case SYS_io_getevents:
    case SYS_getdents64:
    case SYS_fstat:
    case SYS_newfstatat:
    case SYS_faccessat:
    case SYS_readlinkat:
    case SYS_mkdirat:
    case SYS_unlinkat:
    case SYS_renameat:
      return kDisk;

#ifdef SYS_statx  // the newest of these
    case SYS_preadv2:
    case SYS_pwritev2:
      return reason_of_descriptor(thread, call.arguments[0]);
    case SYS_copy_file_range:
    case SYS_renameat2:
    case SYS_statx:
      return kDisk;
#endif

#ifdef __x86_64__  // Newer processors have only the later forms of these.
    case SYS_poll:
      return reason_of_poll(thread, call);
    case SYS_select:
      return reason_of_select(thread, call);
    case SYS_epoll_wait:
      return reason_of_epoll(thread, call);
    case SYS_stat:
    case SYS_lstat:
    case SYS_access:
    case SYS_readlink:
    case SYS_mkdir:
    case SYS_rmdir:
    case SYS_unlink:
    case SYS_rename:
      return kDisk;
#endif

    default:
      return kUnknown;
  }
}

}  // namespace tapeline::kernel
