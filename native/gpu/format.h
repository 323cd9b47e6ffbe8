// What devices add to the tape format. `src/tapeline/readers/tape/device.py` reads it.
//
// Work is written when it is known to be over, by whichever thread learns that, so records come
// late and in any order. A call into the device's runtime is an ordinary span, whose `link` is the
// correlation id that the work which it launched has too.
#pragma once

#include "core/format.h"

namespace tapeline::gpu {

inline constexpr auto kStreamNote = NoteKind{32};  // id, device's index, stream | device's type

inline constexpr auto kRuntimeCall = LabelKind{32};
inline constexpr auto kKernel = LabelKind{33};
inline constexpr auto kMemcpy = LabelKind{34};
inline constexpr auto kMemset = LabelKind{35};
inline constexpr auto kBetweenEvents = LabelKind{36};  // all the work of one operator or span

// In chunks of kind kDeviceWork.
#pragma pack(push, 4)
struct WorkRecord {
  int64_t start_ns;  // on the host's monotonic clock
  int64_t duration_ns;
  Tick launcher_start;  // of the span that queued it, or 0
  uint32_t launcher;    // that span's tid, or else a correlation id
  Id label;
  Id stream;
};
#pragma pack(pop)
static_assert(sizeof(WorkRecord) == 36);

// The top byte of an allocation's size is 1 + the index of its CUDA device.
inline constexpr int kDeviceShift = 56;

}  // namespace tapeline::gpu
