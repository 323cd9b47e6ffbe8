// Writes what a device did, and what went wrong, into the calling thread's lane.
#pragma once

#include "core/hash.h"
#include "core/recorder.h"
#include "gpu/format.h"

namespace tapeline::gpu {

inline uint64_t label_key(LabelKind kind, std::string_view name) {
  return mix(static_cast<uint64_t>(kind), name);
}

inline Id plain_label(Lane& lane, LabelKind kind, std::string_view name) {
  const uint64_t key = label_key(kind, name);
  const Id known = lane.find(key);
  return known ? known : lane.define_label(key, kind, name);
}

inline Id stream_id(Lane& lane, std::string_view type, int device, int64_t stream) {
  constexpr uint64_t kSeed = 200;  // beyond those of labels, and of python/lifetimes.h
  const uint64_t key =
      mix(mix(mix(kSeed, type), static_cast<uint64_t>(device)), static_cast<uint64_t>(stream));
  const Id known = lane.find(key);
  return known ? known : lane.define(key, kStreamNote, {device, stream}, {type});
}

// Adds to a row of the `health` table.
inline void report(std::string_view code, size_t count, std::string_view message) {
  if (Lane* lane = count ? current_lane() : nullptr) {
    lane->note(NoteKind::kHealth, {static_cast<int64_t>(count)}, {code, message});
  }
}

// How long stopping waits for work that is queued. A kernel can hang, and the exit must not.
inline constexpr int64_t kLongestWaitNs = 10'000'000'000;

inline void report_unfinished(size_t count) {
  report("device_work_unfinished", count,
         "Device work is missing: it had not finished when recording stopped, or the device could "
         "not time it.");
}

}  // namespace tapeline::gpu
