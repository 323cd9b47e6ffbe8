// A thread that reads every Python thread's stack a few hundred times a second.
//
// It never waits for the GIL, which would make it land where the GIL is released (in operators),
// and sends no signal, which would interrupt system calls. It reads through the kernel, so a frame
// that is freed under it gives an error and not a crash.
#pragma once

#include <atomic>

#include "core/lane.h"

namespace tapeline {

// Called in each round, while set.
inline std::atomic<void (*)()> poll_for_frees{nullptr};

// A number about the process, which its kind alone names.
void record_gauge(Lane& lane, LabelKind kind, double value);

// False when the system does not let a process read its own memory that way.
bool can_sample_stacks();
// Both need the GIL. The same thread records the process's resident size.
void start_sampler(bool stacks, bool resident_size, bool is_left_on);
void stop_sampler();

}  // namespace tapeline
