#include "core/os.h"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <sstream>

namespace tapeline::os {
namespace {

int64_t clock_ns(clockid_t clock) {
  timespec time;
  if (clock_gettime(clock, &time) != 0) return -1;
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

std::string first_line(const std::string& path) {
  char text[1024];
  const std::string_view all(text, File(path, File::Mode::kRead).read(text, sizeof text));
  return std::string(all.substr(0, all.find('\n')));
}

std::string task_file(uint32_t tid, const char* name) {
  return first_line("/proc/self/task/" + std::to_string(tid) + "/" + name);
}

std::atomic<bool> has_fault_handler{false};
thread_local constinit std::atomic<bool> accepts_faults{false};  // only ever on a QuietThread

void mask_bus_errors(int how) {
  sigset_t bus;
  sigemptyset(&bus);
  sigaddset(&bus, SIGBUS);
  pthread_sigmask(how, &bus, nullptr);
}

}  // namespace

size_t page_bytes() {
  static const size_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

int64_t monotonic_ns() { return clock_ns(CLOCK_MONOTONIC); }

int64_t wall_ns() { return clock_ns(CLOCK_REALTIME); }

uint64_t time_namespace() { return status_of("/proc/self/ns/time").inode; }

std::string host_name() { return first_line("/proc/sys/kernel/hostname"); }

bool kernel_trusts_cpu_counter() {
  // The kernel withdraws "tsc" from this list when it finds the counter unstable or out of step.
  const std::string sources =
      first_line("/sys/devices/system/clocksource/clocksource0/available_clocksource");
  return (" " + sources + " ").find(" tsc ") != std::string::npos;
}

ProcessMark mark_of_process(uint64_t pid) {
  const std::string status = first_line("/proc/" + (pid ? std::to_string(pid) : "self") + "/stat");
  std::string boot = first_line("/proc/sys/kernel/random/boot_id");
  std::erase(boot, '-');
  // The name before these fields can hold anything.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string state, skipped;
  uint64_t started = 0;
  fields >> state;
  for (int field = 4; field < 22; ++field) fields >> skipped;
  if (!(fields >> started) || state == "Z") return {};
  return {std::strtoull(boot.substr(0, 16).c_str(), nullptr, 16),
          status_of("/proc/self/ns/pid").inode, std::strtoull(status.c_str(), nullptr, 10),
          started};
}

bool has_ended(const ProcessMark& process) {
  const std::string folder = "/proc/" + std::to_string(process.pid);
  if (const ProcessMark now = mark_of_process(process.pid); now.boot) return now != process;
  const std::string status = first_line(folder + "/stat");
  return status.empty() ? status_of(folder).error == ENOENT
                        : status.substr(status.rfind(')') + 1).starts_with(" Z");
}

uint32_t thread_id() { return syscall(SYS_gettid); }

int thread_count() { return count_files("/proc/self/task", ""); }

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

int64_t process_cpu_ns() { return clock_ns(CLOCK_PROCESS_CPUTIME_ID); }

std::vector<uint32_t> other_runnable_threads() {
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir("/proc/self/task"), closedir);
  const uint32_t own = thread_id();
  std::vector<uint32_t> runnable;
  while (const dirent* entry = threads ? readdir(threads.get()) : nullptr) {
    const uint32_t tid = std::atoi(entry->d_name);
    if (tid && tid != own && thread_is_runnable(tid)) runnable.push_back(tid);
  }
  return runnable;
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
    clockid_t clock;  // see thread_cpu_ns
    tid_ = pthread_getcpuclockid(thread, &clock) == 0 ? ~(clock >> 3) : 0;
    handle_ = static_cast<uintptr_t>(thread);
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return handle_.has_value();
}

void QuietThread::join() {
  if (!handle_) return;
  pthread_join(static_cast<pthread_t>(*handle_), nullptr);
  handle_.reset();
  const int64_t deadline_ns = monotonic_ns() + 100'000'000;  // a debugger can keep it for longer
  while (syscall(SYS_tgkill, getpid(), tid_, 0) == 0 && monotonic_ns() < deadline_ns) sched_yield();
}

void QuietThread::abandon() {
  if (handle_) pthread_detach(static_cast<pthread_t>(*handle_));
  handle_.reset();
}

void QuietThread::accept_faults() {
  if (accepts_faults || !has_fault_handler) return;
  sigset_t pending;
  if (sigpending(&pending) != 0 || sigismember(&pending, SIGBUS)) return;
  accepts_faults = true;
  mask_bus_errors(SIG_UNBLOCK);
}

void QuietThread::note_fault_handler() { has_fault_handler = true; }

bool QuietThread::hand_back(const siginfo_t& info, void* context) {
  sigset_t& mask_on_return = static_cast<ucontext_t*>(context)->uc_sigmask;
  // The mask comes first: a thread's first use of a thread-local allocates, which no handler may.
  if (info.si_code == SI_TKILL || !sigismember(&mask_on_return, SIGSEGV) || !accepts_faults) {
    return false;
  }
  mask_bus_errors(SIG_BLOCK);
  sigaddset(&mask_on_return, SIGBUS);
  accepts_faults = false;
  // This goes to the whole process. Only under its own id may a thread keep the sender's name.
  if (syscall(SYS_rt_sigqueueinfo, thread_id(), SIGBUS, &info) != 0) kill(getpid(), SIGBUS);
  return true;
}

void ask_to_wake_on_time() {
  prctl(PR_SET_TIMERSLACK, 1UL);
  struct {  // the kernel's sched_attr, which older headers lack
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t turn_ns, deadline_ns, period_ns;
  } scheduling{};
  if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) != 0) return;
  if (scheduling.policy != SCHED_OTHER) return;
  // From Linux 6.12 on, a thread with a shorter turn may interrupt others. This is the shortest.
  scheduling.turn_ns = 100'000;
  syscall(SYS_sched_setattr, 0, &scheduling, 0);
}

bool use_private_descriptors() {
  constexpr long kCloseRange = 436, kUnshare = 2;  // which older headers lack
  return syscall(kCloseRange, 0U, ~0U, kUnshare) == 0;
}

long most_descriptors() { return sysconf(_SC_OPEN_MAX); }

bool read_memory(void* into, const void* from, size_t bytes) {
  return read_memory_of(getpid(), into, from, bytes);
}

bool read_memory_of(uint32_t pid, void* into, const void* from, size_t bytes) {
  const iovec local{into, bytes}, remote{const_cast<void*>(from), bytes};
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

int64_t resident_bytes() {
  const std::string pages = first_line("/proc/self/statm");
  const size_t gap = pages.find(' ');
  return gap == std::string::npos ? -1 : std::atoll(&pages[gap]) * page_bytes();
}

std::vector<std::string> cgroup_folders(const std::string& controller) {
  std::vector<std::string> folders;
  std::istringstream groups(read_generated_file("/proc/self/cgroup"));
  for (std::string line; std::getline(groups, line);) {
    const size_t names_at = line.find(':') + 1, group_at = line.find(':', names_at) + 1;
    const std::string names = "," + line.substr(names_at, group_at - names_at - 1) + ",";
    const bool is_unified = line.starts_with("0::");
    if (!is_unified && names.find("," + controller + ",") == names.npos) continue;
    std::string group = line.substr(group_at);
    if (!group.ends_with('/')) group += '/';
    for (size_t end; (end = group.rfind('/')) != group.npos;) {
      group.resize(end);
      folders.push_back("/sys/fs/cgroup" + (is_unified ? "" : "/" + controller) + group);
    }
  }
  return folders;
}

uint64_t most_memory_bytes() {
  uint64_t most = sysconf(_SC_PHYS_PAGES) * page_bytes();
  for (const std::string& folder : cgroup_folders("memory")) {
    for (const char* name : {"/memory.max", "/memory.limit_in_bytes"}) {
      const uint64_t bytes = std::strtoull(first_line(folder + name).c_str(), nullptr, 10);
      if (bytes) most = std::min(most, bytes);
    }
  }
  return most;
}

void* load_symbol(const char* library, const char* symbol, std::string* error) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* address = handle ? dlsym(handle, symbol) : nullptr;
  if (!address) *error = dlerror();
  return address;
}

}  // namespace tapeline::os
