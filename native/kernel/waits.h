// From the system call that a thread is blocked in to what it waits for.
#pragma once

#include "core/format.h"
#include "kernel/thread_files.h"

namespace tapeline::kernel {

// The word of memory that the call waits on, if it is a futex. Every kind of lock is one.
const void* futex_of(const SystemCall& call);

SampleReason reason_of_wait(ThreadFiles& thread, const SystemCall& call);

}  // namespace tapeline::kernel
