// Hands the CUDA caching allocator's events to the host. It is a shim of its own because it needs
// CUDA's headers, and operators must be recorded even where those are missing.
#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <string>

#include "torch/host.h"

namespace tapeline {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using Entry = caching::TraceEntry;

constexpr int kMostDevices = 128;  // as many as c10::DeviceIndex can name
// A ring drops old records, so the reserved size is stated again now and then.
constexpr uint32_t kAllocationsPerRestatement = 1024;

std::atomic<const CudaMemoryHost*> host{nullptr};
std::atomic<int64_t> reserved[kMostDevices];
uint32_t allocations[kMostDevices];  // each under its device's lock

void on_entry(const Entry& entry) {
  const CudaMemoryHost* to = host.load(std::memory_order_relaxed);
  const int device = entry.device_;
  if (!to || device < 0) return;
  const auto* address = reinterpret_cast<const void*>(entry.addr_);
  const auto bytes = static_cast<int64_t>(entry.size_);
  switch (entry.action_) {
    case Entry::ALLOC:
      if (++allocations[device] % kAllocationsPerRestatement == 0) {
        to->reserved(reserved[device], device);
      }
      return to->allocated(address, bytes, device);
    case Entry::FREE_REQUESTED:
      return to->freed(address);
    case Entry::SEGMENT_ALLOC:
    case Entry::SEGMENT_MAP:
      return to->reserved(reserved[device] += bytes, device);
    case Entry::SEGMENT_FREE:
    case Entry::SEGMENT_UNMAP:
      return to->reserved(reserved[device] -= bytes, device);
    case Entry::OOM:
      return to->ran_out(bytes, /*free_bytes=*/entry.addr_, device);
    default:
      return;
  }
}

void state_what_is_there(const CudaMemoryHost& to) {
  int64_t totals[kMostDevices] = {};
  for (const auto& segment : caching::get()->snapshot().segments) {
    totals[segment.device] += segment.total_size;
    size_t address = segment.address;
    for (const auto& block : segment.blocks) {
      if (block.allocated) {
        to.found(reinterpret_cast<const void*>(address), block.requested_size, segment.device);
      }
      address += block.size;
    }
  }
  for (int device = 0; device < kMostDevices; ++device) {
    reserved[device] = totals[device];
    if (totals[device]) to.reserved(totals[device], device);
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const char* tapeline_watch_cuda_memory(
    const CudaMemoryHost* new_host) {
  static std::string error;
  static bool is_attached = false;
  host = nullptr;
  if (!new_host) return nullptr;
  try {
    // A tracker cannot be taken off again.
    if (!is_attached) caching::get()->attachAllocatorTraceTracker(on_entry);
    is_attached = true;
    state_what_is_there(*new_host);
    host = new_host;
    return nullptr;
  } catch (const std::exception& caught) {
    error = caught.what();
    error.resize(std::min(error.find('\n'), error.size()));
    return error.c_str();
  }
}

}  // namespace tapeline
