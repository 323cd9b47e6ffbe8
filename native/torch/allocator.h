// Sees every CPU tensor allocation and free, by standing in front of torch's allocator.
//
// Only the deleter of each block is swapped. Parts of torch assume that a block's context is its
// address, so a wrapper with a context of its own breaks convolutions and lazy clones.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <atomic>

#include "torch/host.h"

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

  void stop() {
    host_ = nullptr;
    if (c10::GetCPUAllocator() == this) c10::SetCPUAllocator(inner_, /*priority=*/0);
  }

  // Arranges to see the free of a block that torch's allocator made earlier, if it did make it.
  bool adopt(c10::StorageImpl& storage) {
    if (storage.allocator() == inner_) storage.set_allocator(this);  // for when it is resized
    c10::DataPtr& block = storage._mutable_data_ptr_no_checks();
    return is_watched(block) || watch(block);
  }
  static bool is_watched(const c10::DataPtr& block) { return block.get_deleter() == &release; }

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = inner_->allocate(bytes);
    const Host* host = host_.load(std::memory_order_relaxed);
    if (host && block && watch(block)) host->allocated(block.get(), bytes);
    return block;
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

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
  static inline c10::DeleterFnPtr inner_deleter_ = nullptr;
  static inline std::atomic<const Host*> host_{nullptr};
};

}  // namespace tapeline
