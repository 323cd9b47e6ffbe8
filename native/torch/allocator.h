// Sees every CPU tensor allocation and free, by standing in front of torch's allocator.
//
// Only the deleter of each block is swapped. Parts of torch assume that a block's context is its
// address, so a wrapper with a context of its own breaks convolutions and lazy clones.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <atomic>
#include <utility>

#include "torch/host.h"
#include "torch/versions.h"

namespace tapeline {

class WatchingAllocator final : public c10::Allocator {
 public:
  // Never destroyed: storages keep a pointer to their allocator, and blocks to their deleter.
  static WatchingAllocator& instance() {
    static auto* const allocator = new WatchingAllocator;
    return *allocator;
  }

  void start(const Host* host) {
    if (!inner_deleter_) return;
    host_ = host;
    if (c10::GetCPUAllocator() == inner_) c10::SetCPUAllocator(this, /*priority=*/0);
  }

  // Without, it stays in place: torch frees a raw block through whichever allocator it has then.
  void see_allocations(bool is_wanted) { sees_allocations_ = is_wanted; }

  void stop() {
    host_ = nullptr;
    if (c10::GetCPUAllocator() == this) c10::SetCPUAllocator(inner_, /*priority=*/0);
  }

  // Arranges to see the free of a block that torch's allocator made earlier, if it did make it.
  bool adopt(c10::StorageImpl& storage) {
    if (storage.allocator() == inner_) storage.set_allocator(this);  // for when it is resized
    c10::DataPtr& block = block_of(storage);
    return is_watched(block) || watch(block);
  }
  static bool is_watched(const c10::DataPtr& block) { return block.get_deleter() == &release; }

  // torch 2.3 made this one not const, and added copy_data. So none of these says `override`.
  c10::DataPtr allocate(size_t bytes) { return std::as_const(*this).allocate(bytes); }
  c10::DataPtr allocate(size_t bytes) const {
    c10::DataPtr block = inner_->allocate(bytes);
    if (!sees_allocations_.load(std::memory_order_relaxed)) return block;
    const Host* host = host_.load(std::memory_order_relaxed);
    if (host && block && watch(block)) host->allocated(block.get(), bytes);
    return block;
  }

  void copy_data(void* to, const void* from, size_t bytes) const {
    copy_with(*inner_, to, from, bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

 private:
  WatchingAllocator() : inner_(c10::GetCPUAllocator()) { inner_deleter_ = inner_->raw_deleter(); }

  static bool watch(c10::DataPtr& block) {
    return block.get() == block.get_context() &&
           block.compare_exchange_deleter(inner_deleter_, &release);
  }

  static void release(void* address) {
    // Before the free: after it, another thread could be given the address and record that first.
    if (const Host* host = host_.load(std::memory_order_relaxed)) host->freed(address);
    inner_deleter_(address);
  }

  c10::Allocator* const inner_;
  std::atomic<bool> sees_allocations_{false};
  static inline c10::DeleterFnPtr inner_deleter_ = nullptr;
  static inline std::atomic<const Host*> host_{nullptr};
};

}  // namespace tapeline
