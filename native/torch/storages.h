// Counts tensors whose allocation was not seen, and says what tensors are for.
#pragma once

#include <c10/core/TensorImpl.h>

#include <mutex>
#include <unordered_map>
#include <utility>

#include "torch/allocator.h"
#include "torch/host.h"

namespace tapeline {

class KnownStorages {
 public:
  static KnownStorages& instance() {
    static auto* const storages = new KnownStorages;
    return *storages;
  }

  void adopt(const Host& host, const c10::TensorImpl& tensor, Role role) {
    c10::StorageImpl* storage = storage_of(tensor);
    if (!storage) return;
    if (!storage->device().is_cpu()) {
      // A device's blocks are found by asking its allocator.
    } else if (WatchingAllocator::instance().adopt(*storage)) {
      host.found(block_of(*storage).get(), storage->nbytes(), true);
    } else if (role == Role::kParameter) {
      follow(host, tensor, true);
    }
    if (role != Role::kUnknown) host.has_role(address_of(*storage), role, 0);
  }

  void note_parameter(const Host& host, const c10::TensorImpl& tensor, Id module) {
    c10::StorageImpl* storage = storage_of(tensor);
    if (!storage) return;
    if (module && is_foreign(*storage)) follow(host, tensor, false);
    host.has_role(address_of(*storage), Role::kParameter, module);
  }

  void poll(const Host& host) {
    const std::lock_guard lock(mutex_);
    // Nothing is erased here: dropping the last weak reference can wait for the GIL.
    for (auto& [address, followed] : foreign_) {
      if (followed.storage.expired() && !std::exchange(followed.is_freed, true))
        host.freed(address);
    }
  }

  void forget() {
    const std::lock_guard lock(mutex_);
    foreign_.clear();
  }

 private:
  struct Followed {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool is_freed = false;
  };

  static c10::StorageImpl* storage_of(const c10::TensorImpl& tensor) {
    c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    return storage && block_of(*storage).get() ? storage : nullptr;
  }

  static bool is_foreign(c10::StorageImpl& storage) {
    return storage.device().is_cpu() && !WatchingAllocator::is_watched(block_of(storage));
  }

  // A foreign block's free is noticed late, when its address may be in use again. The storage's
  // own address is safe for as long as the weak reference lasts.
  static const void* address_of(c10::StorageImpl& storage) {
    return is_foreign(storage) ? &storage : block_of(storage).get();
  }

  // Pretrained weights are usually mapped from a file. Torch tells such blocks by their deleter,
  // so that must stay, and a weak reference is checked from time to time instead.
  void follow(const Host& host, const c10::TensorImpl& tensor, bool is_from_before) {
    const std::lock_guard lock(mutex_);
    c10::StorageImpl* storage = storage_of(tensor);
    if (foreign_.try_emplace(storage, Followed{tensor.unsafe_storage().getWeakStorageImpl()})
            .second) {
      host.found(storage, storage->nbytes(), is_from_before);
    }
  }

  std::mutex mutex_;  // never held across a fork: its users have the GIL, or are stopped for it
  std::unordered_map<const void*, Followed> foreign_;
};

}  // namespace tapeline
