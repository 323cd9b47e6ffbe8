// Slows whatever the calling thread computes, inside operators too, by a share of its CPU time.
// No line, shape or count of calls changes, so the slowdown looks just like a slower machine.

#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static volatile double share;
static volatile int rings;
static double since, signal_seconds;
static timer_t timer;

static double cpu_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void spin(int signal) {
  const double work_ended = cpu_seconds() - signal_seconds;
  const double until = work_ended + share * (work_ended - since);
  ++rings;
  do since = cpu_seconds();
  while (since < until);
}

void start_drag(double of_cpu_time) {
  share = of_cpu_time;
  since = cpu_seconds();
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = spin, .sa_flags = SA_RESTART}, 0);
  // To this thread alone: on another, `since` would be a time of the wrong clock.
  struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM};
  event._sigev_un._tid = gettid();
  timer_create(CLOCK_MONOTONIC, &event, &timer);
  const struct timespec period = {.tv_nsec = 3000000};
  timer_settime(timer, 0, &(struct itimerspec){period, period}, 0);
}

void stop_drag(void) {
  timer_delete(timer);
  spin(0);
}

static int ascending(const void* a, const void* b) { return *(double*)a < *(double*)b ? -1 : 1; }

// A signal itself costs tens of microseconds in a virtual machine, which is a part of the share.
__attribute__((constructor)) static void time_a_signal(void) {
  enum { kCount = 31 };
  double gaps[kCount] = {0};  // the longest between two readings, from one signal to the next
  start_drag(0);
  double last = cpu_seconds();
  for (int ring; (ring = rings) < kCount;) {
    const double now = cpu_seconds();
    if (now - last > gaps[ring]) gaps[ring] = now - last;
    last = now;
  }
  stop_drag();
  qsort(gaps, kCount, sizeof *gaps, ascending);
  signal_seconds = gaps[kCount / 2];
}
