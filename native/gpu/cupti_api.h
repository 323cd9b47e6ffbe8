// The little of CUPTI's and the CUDA driver's interfaces that tapeline uses, so that it builds and
// installs without them. Each record stops after its last field that is needed here, and newer
// versions only add to the end. `tests/gpu/layouts.cpp` holds all this against NVIDIA's headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tapeline::gpu::cupti {

using Result = int;
inline constexpr Result kSuccess = 0, kEndOfBuffer = 12, kTakenByAnother = 39;
inline constexpr uint32_t kOldestVersion = 18, kFirstUnknownVersion = 140000;
inline constexpr uint32_t kForced = 1;

enum class Activity : uint32_t { kMemcpy = 1, kMemset = 2, kKernel = 10, kPeerMemcpy = 22 };
enum class Domain : uint32_t { kDriver = 1, kRuntime = 2 };

struct Kernel {
  Activity kind;
  uint32_t unused[3];
  uint64_t start, end, completed;
  uint32_t device, context, stream;
  int32_t grid[3], block[3];
  uint32_t memory[4];
  uint32_t correlation;
  int64_t grid_id;
  const char* name;
};

struct Memcpy {
  Activity kind;
  uint8_t direction, from, to, flags;
  uint64_t bytes, start, end;
  uint32_t device, context, stream, correlation;
};

struct PeerMemcpy {
  Activity kind;
  uint8_t direction, from, to, flags;
  uint64_t bytes, start, end;
  uint32_t device, context, stream, peers[4], correlation;
};

struct Memset {
  Activity kind;
  uint32_t value;
  uint64_t bytes, start, end;
  uint32_t device, context, stream, correlation;
  uint16_t flags, memory;
};

struct Call {
  uint32_t is_exit;
  const void* unused[5];
  uint32_t context;
  uint64_t* shared;
  uint32_t correlation;
};

using OnCall = void (*)(void* argument, Domain, uint32_t id, const Call*);
using OnBufferWanted = void (*)(uint8_t** buffer, size_t* bytes, size_t* most_records);
using OnBufferFilled = void (*)(void* context, uint32_t stream, uint8_t* buffer, size_t bytes,
                                size_t used);

// Each has the name of its symbol.
struct Functions {
  Result (*cuptiGetVersion)(uint32_t*);
  Result (*cuptiGetResultString)(Result, const char**);
  Result (*cuptiGetTimestamp)(uint64_t*);
  Result (*cuptiGetCallbackName)(Domain, uint32_t id, const char**);
  Result (*cuptiSubscribe)(void** subscriber, OnCall, void* argument);
  Result (*cuptiUnsubscribe)(void* subscriber);
  Result (*cuptiEnableCallback)(uint32_t enable, void* subscriber, Domain, uint32_t id);
  Result (*cuptiActivityRegisterCallbacks)(OnBufferWanted, OnBufferFilled);
  Result (*cuptiActivityEnable)(Activity);
  Result (*cuptiActivityDisable)(Activity);
  Result (*cuptiActivityFlushAll)(uint32_t flags);
  Result (*cuptiActivityGetNextRecord)(uint8_t* buffer, size_t used, Activity** record);
  Result (*cuptiActivityGetNumDroppedRecords)(void* context, uint32_t stream, size_t*);
  Result (*cuptiFinalize)();

  Result (*cuDriverGetVersion)(int*);
  Result (*cuDeviceGetCount)(int*);
  Result (*cuDeviceGet)(int* device, int ordinal);
  Result (*cuDevicePrimaryCtxGetState)(int device, unsigned* flags, int* is_active);
  Result (*cuDevicePrimaryCtxRetain)(void** context, int device);
  Result (*cuDevicePrimaryCtxRelease_v2)(int device);
  Result (*cuCtxSetCurrent)(void* context);
  Result (*cuCtxSynchronize)();
};

}  // namespace tapeline::gpu::cupti
