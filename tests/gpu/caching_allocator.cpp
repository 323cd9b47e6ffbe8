// A stand-in for libc10_cuda's caching allocator, over the simulated device. It reports blocks as
// the real one does, and reserves a segment of 2 MiB or more whenever the blocks do not fit.
#include <c10/cuda/CUDACachingAllocator.h>

#include <map>

#include "streams.h"

namespace c10::cuda::CUDACachingAllocator {

std::atomic<CUDAAllocator*> allocator;

namespace {

constexpr size_t kSegment = 2 << 20, kFreeBytes = 12345;

struct Block {
  size_t bytes;
  int device;
};

std::mutex mutex;
auto& blocks = *new std::map<size_t, Block>;
auto& trackers = *new std::vector<AllocatorTraceTracker>;
size_t used[sim::kDevices], reserved[sim::kDevices];

void tell(TraceEntry::Action action, int device, size_t address, size_t bytes) {
  for (const auto& tracker : trackers) {
    tracker(TraceEntry(action, device, address, bytes, nullptr, {0, 0}, 0));
  }
}

void on_allocated(void* pointer, size_t bytes, int device) {
  const std::lock_guard lock(mutex);
  if (!pointer) return tell(TraceEntry::OOM, device, kFreeBytes, bytes);
  if ((used[device] += bytes) > reserved[device]) {
    const size_t segment = (bytes + kSegment - 1) / kSegment * kSegment;
    reserved[device] += segment;
    tell(TraceEntry::SEGMENT_ALLOC, device, 0, segment);
  }
  blocks[reinterpret_cast<size_t>(pointer)] = {bytes, device};
  tell(TraceEntry::ALLOC, device, reinterpret_cast<size_t>(pointer), bytes);
}

void on_freed(void* pointer) {
  const std::lock_guard lock(mutex);
  if (const auto block = blocks.extract(reinterpret_cast<size_t>(pointer))) {
    used[block.mapped().device] -= block.mapped().bytes;
    for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
      tell(action, block.mapped().device, block.key(), block.mapped().bytes);
    }
  }
}

void attach(CUDAAllocator*, AllocatorTraceTracker tracker) { trackers.push_back(tracker); }

SnapshotInfo snapshot() {
  const std::lock_guard lock(mutex);
  SnapshotInfo info;
  for (const auto& [address, block] : blocks) {
    // After a free block, so that whoever reads this has to add up the offsets.
    SegmentInfo& segment = info.segments.emplace_back();
    segment.device = block.device;
    segment.address = address - 512;
    segment.blocks = {{.size = 512},
                      {.size = block.bytes + 1, .requested_size = block.bytes, .allocated = true}};
  }
  for (int device = 0; device < sim::kDevices; ++device) {
    info.segments.push_back({.device = DeviceIndex(device), .total_size = reserved[device]});
  }
  return info;
}

// The interface has dozens of methods, which change with each torch and need CUDA to link. So this
// is a bare table of virtual functions, with only the two slots that tapeline calls.
template <class Method>
size_t slot_of(Method method) {
  return (reinterpret_cast<const size_t&>(method) & ~size_t{1}) / sizeof(void*);
}

const bool is_connected = [] {
  static void* table[256];
  static void** object = table;
  table[slot_of(&CUDAAllocator::attachAllocatorTraceTracker)] = reinterpret_cast<void*>(attach);
  table[slot_of(&CUDAAllocator::snapshot)] = reinterpret_cast<void*>(snapshot);
  allocator = reinterpret_cast<CUDAAllocator*>(&object);
  sim::runtime.allocated = on_allocated;
  sim::runtime.freed = on_freed;
  return true;
}();

}  // namespace

extern "C" size_t allocator_reserved(int device) { return reserved[device]; }

}  // namespace c10::cuda::CUDACachingAllocator
