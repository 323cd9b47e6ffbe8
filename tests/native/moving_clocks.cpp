// Preloaded into a test's program, which can then shift the wall clock and the CPU's counter.
#include <dlfcn.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <ctime>

int64_t wall_shift_seconds, counter_shift;

// By the system call, since the usual way reads the counter.
extern "C" int clock_gettime(clockid_t clock, timespec* time) {
  const int result = syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec += wall_shift_seconds;
  return result;
}

#if defined(__x86_64__)
// The instruction is made to fault, so no thread may block that signal.
extern "C" int pthread_sigmask(int how, const sigset_t* wanted, sigset_t* previous) {
  static const auto real =
      reinterpret_cast<decltype(&pthread_sigmask)>(dlsym(RTLD_NEXT, "pthread_sigmask"));
  if (!wanted) return real(how, nullptr, previous);
  sigset_t allowed = *wanted;
  sigdelset(&allowed, SIGSEGV);
  return real(how, &allowed, previous);
}

namespace {

void emulate_rdtsc(int, siginfo_t*, void* context) {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const uint64_t count =
      (1ULL << 44) + counter_shift + 2 * (time.tv_sec * 1'000'000'000 + time.tv_nsec);
  auto& registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  registers[REG_RDX] = count >> 32;
  registers[REG_RAX] = static_cast<uint32_t>(count);
  registers[REG_RIP] += 2;
}

[[gnu::constructor]] void take_the_counter_over() {
  if (!std::getenv("EMULATE_COUNTER")) return;
  struct sigaction action{};
  action.sa_sigaction = emulate_rdtsc;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
}

}  // namespace
#endif
