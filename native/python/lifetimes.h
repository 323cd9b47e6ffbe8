// Code objects and modules are cached by address, and a dead object's address is soon reused. Each
// death raises a counter that the address shares with others. Keys include the counter, so a stale
// entry is never found again, and no cache has to be told.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/hash.h"

namespace tapeline {

constexpr size_t kNeighbourhoods = 1024;

inline size_t neighbourhood_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) * 0x9e3779b97f4a7c15 >> 54;
}

inline std::atomic<uint32_t>& deaths_near(const void* address) {
  static std::atomic<uint32_t> deaths[kNeighbourhoods];
  return deaths[neighbourhood_of(address)];
}

// `address` lies within `object`. User addresses leave the top bits free, and the counter reaches
// down into them only after 65,536 deaths.
inline uint64_t identity(const void* address, const void* object) {
  const uint64_t deaths = deaths_near(object).load(std::memory_order_relaxed);
  return reinterpret_cast<uintptr_t>(address) ^ (deaths << 48 | deaths >> 16 << 32);
}

inline uint64_t identity(const void* object) { return identity(object, object); }

// What a key in a lane's cache stands for. Torch's labels start from LabelKind, below these.
enum class Key : uint64_t {
  kStack = 100,
  kFrame,
  kCodeAddress,
  kCodeContent,
  kOrigin,
  kLine,
  kOperands,
  kLibrary,
  kSource,
  kModuleAddress,
  kModuleContent,
  kSharedModule,
  kMethodDepth,
  kAnnotation,
  kCallLabel,
  kCallStack,
  kRole,
  kBatch,
};

template <class... Parts>
uint64_t key_of(Key kind, Parts... parts) {
  uint64_t key = static_cast<uint64_t>(kind);
  ((key = mix(key, parts)), ...);
  return key;
}

}  // namespace tapeline
