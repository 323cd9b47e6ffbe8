// Slows whatever the calling thread computes, inside operators too, by a share of its CPU time.
// No line, shape or count of calls changes, so the slowdown looks just like a slower machine.

#define _GNU_SOURCE
#include <signal.h>
#include <time.h>
#include <unistd.h>

static volatile double share;
static double since;
static timer_t timer;

static double cpu_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void spin(int signal) {
  const double now = cpu_seconds(), until = now + share * (now - since);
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
  const struct timespec period = {.tv_nsec = 500000};
  timer_settime(timer, 0, &(struct itimerspec){period, period}, 0);
}

void stop_drag(void) {
  timer_delete(timer);
  spin(0);
}
