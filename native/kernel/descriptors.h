// What a thread that waits on some of the program's descriptors is waiting for. They are looked at
// through /proc, so the caller need not share them, and none is opened or read.
#pragma once

#include <cstdint>

#include "core/format.h"
#include "kernel/thread_files.h"

namespace tapeline::kernel {

SampleReason reason_of_descriptor(const ThreadFiles& thread, int descriptor);

// A wait on several has a reason only if all of them have the same one. On none, it is a sleep.
SampleReason reason_of_poll(const ThreadFiles& thread, const SystemCall& call);
SampleReason reason_of_select(const ThreadFiles& thread, const SystemCall& call);
SampleReason reason_of_epoll(const ThreadFiles& thread, const SystemCall& call);

}  // namespace tapeline::kernel
