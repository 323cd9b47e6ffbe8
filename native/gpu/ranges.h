// Sends ranges and marks to NVTX, and to the annotators of registered devices.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "gpu/device.h"

namespace tapeline::gpu::ranges {

extern const bool kHasNvtx;  // whether NVIDIA's headers were there when this was built

inline std::atomic<bool> is_on{false};

// The annotators must live for ever: a range can end after stop().
void start(std::vector<Annotator*> annotators);
inline void stop() { is_on = false; }

// A range that `nests` is pushed on its thread's stack, which is what tools draw best. Any other
// may end in any order and on any thread.
uint64_t begin(const std::string& text, bool nests);
void end(uint64_t range);
void mark(const std::string& text);

}  // namespace tapeline::gpu::ranges
