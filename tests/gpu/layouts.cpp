// Compiles only if tapeline's declarations agree with the CUPTI headers on the include path.
// KERNEL, MEMCPY, PEER and MEMSET name the newest record types that those headers have.
#include <cupti_activity.h>
#include <cupti_version.h>

#include <type_traits>

#include "gpu/cupti_api.h"

using namespace tapeline::gpu::cupti;

#define SAME(Ours, ours, Theirs, theirs)                            \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(Theirs::theirs))
#define WORK(Ours, Theirs)                        \
  SAME(Ours, kind, Theirs, kind);                 \
  SAME(Ours, start, Theirs, start);               \
  SAME(Ours, end, Theirs, end);                   \
  SAME(Ours, device, Theirs, deviceId);           \
  SAME(Ours, stream, Theirs, streamId);           \
  SAME(Ours, correlation, Theirs, correlationId); \
  static_assert(sizeof(Ours) <= sizeof(Theirs))
#define COPY(Ours, Theirs)                 \
  WORK(Ours, Theirs);                      \
  SAME(Ours, direction, Theirs, copyKind); \
  SAME(Ours, from, Theirs, srcKind);       \
  SAME(Ours, to, Theirs, dstKind);         \
  SAME(Ours, bytes, Theirs, bytes)

WORK(Kernel, KERNEL);
SAME(Kernel, name, KERNEL, name);
SAME(Kernel, grid[0], KERNEL, gridX);
SAME(Kernel, grid[2], KERNEL, gridZ);
SAME(Kernel, block[0], KERNEL, blockX);
SAME(Kernel, block[2], KERNEL, blockZ);
COPY(Memcpy, MEMCPY);
COPY(PeerMemcpy, PEER);
WORK(Memset, MEMSET);
SAME(Memset, bytes, MEMSET, bytes);
SAME(Memset, memory, MEMSET, memoryKind);
SAME(Call, is_exit, CUpti_CallbackData, callbackSite);
SAME(Call, correlation, CUpti_CallbackData, correlationId);

#define EQUAL(ours, theirs) static_assert(static_cast<int>(ours) == theirs)
EQUAL(kSuccess, CUPTI_SUCCESS);
EQUAL(kEndOfBuffer, CUPTI_ERROR_MAX_LIMIT_REACHED);
EQUAL(kTakenByAnother, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
EQUAL(kForced, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
EQUAL(Activity::kKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
EQUAL(Activity::kMemcpy, CUPTI_ACTIVITY_KIND_MEMCPY);
EQUAL(Activity::kPeerMemcpy, CUPTI_ACTIVITY_KIND_MEMCPY2);
EQUAL(Activity::kMemset, CUPTI_ACTIVITY_KIND_MEMSET);
EQUAL(Domain::kDriver, CUPTI_CB_DOMAIN_DRIVER_API);
EQUAL(Domain::kRuntime, CUPTI_CB_DOMAIN_RUNTIME_API);
EQUAL(1, CUPTI_API_EXIT);
EQUAL(10, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP);
EQUAL(7, CUPTI_ACTIVITY_MEMORY_KIND_MANAGED_STATIC);
static_assert(CUPTI_API_VERSION >= kOldestVersion && CUPTI_API_VERSION < kFirstUnknownVersion);

// Functions must have as many parameters, each as large, and pointers must point at as much.
template <class Type>
constexpr size_t size_of() {
  using Target = std::remove_pointer_t<Type>;
  if constexpr (std::is_pointer_v<Type> && (std::is_arithmetic_v<Target>))
    return 100 + sizeof(Target);
  return sizeof(Type);
}
template <class A, class... As, class B, class... Bs>
constexpr bool agree(A (*)(As...), B (*)(Bs...)) {
  return ((size_of<As>() == size_of<Bs>()) && ...);
}
#define FUNCTION(name) static_assert(agree(Functions{}.name, decltype (&name)()))
FUNCTION(cuptiGetVersion);
FUNCTION(cuptiGetResultString);
FUNCTION(cuptiGetTimestamp);
FUNCTION(cuptiGetCallbackName);
FUNCTION(cuptiSubscribe);
FUNCTION(cuptiUnsubscribe);
FUNCTION(cuptiEnableCallback);
FUNCTION(cuptiActivityRegisterCallbacks);
FUNCTION(cuptiActivityEnable);
FUNCTION(cuptiActivityDisable);
FUNCTION(cuptiActivityFlushAll);
FUNCTION(cuptiActivityGetNextRecord);
FUNCTION(cuptiActivityGetNumDroppedRecords);
FUNCTION(cuptiFinalize);
FUNCTION(cuDriverGetVersion);
FUNCTION(cuDeviceGetCount);
FUNCTION(cuDeviceGet);
FUNCTION(cuDevicePrimaryCtxGetState);
FUNCTION(cuDevicePrimaryCtxRetain);
FUNCTION(cuDevicePrimaryCtxRelease_v2);
FUNCTION(cuCtxSetCurrent);
FUNCTION(cuCtxSynchronize);
static_assert(agree(OnCall(), CUpti_CallbackFunc()));
static_assert(agree(OnBufferWanted(), CUpti_BuffersCallbackRequestFunc()));
static_assert(agree(OnBufferFilled(), CUpti_BuffersCallbackCompleteFunc()));
