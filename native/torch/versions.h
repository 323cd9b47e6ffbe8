// What differs among the versions of torch that the shim is built against.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/Stream.h>
#include <c10/core/TensorImpl.h>

#include <stdexcept>

namespace tapeline {

// Without copying a storage that is copy-on-write, as torch's usual way in would from 2.3 on.
template <class Storage>
c10::DataPtr& block_of(Storage& storage) {
  if constexpr (requires { storage._mutable_data_ptr_no_checks(); }) {
    return storage._mutable_data_ptr_no_checks();
  } else {
    return storage.mutable_data_ptr();
  }
}

inline c10::ScalarType dtype_of(const c10::TensorImpl& tensor) {
  caffe2::TypeMeta dtype = tensor.dtype();
  return dtype.toScalarType();
}

template <class Allocator>
void copy_with(const Allocator& allocator, void* to, const void* from, size_t bytes) {
  if constexpr (requires { allocator.copy_data(to, from, bytes); }) {
    allocator.copy_data(to, from, bytes);
  }
}

template <class Guard>
bool is_capturing(const Guard& guard, c10::Stream stream) {
  if constexpr (requires { guard.isStreamCapturing(stream); }) {
    return guard.isStreamCapturing(stream);
  }
  return false;
}

template <class Guard>
double elapsed_ms(const Guard& guard, void* from, void* to, int device) {
  if constexpr (requires { guard.elapsedTime(from, to, device); }) {
    return guard.elapsedTime(from, to, device);
  }
  throw std::runtime_error("device events need torch 2.4 or newer");
}

template <class Guard>
void synchronize(const Guard& guard, c10::Device device) {
  if constexpr (requires { guard.synchronizeDevice(device.index()); }) {
    guard.synchronizeDevice(device.index());
  } else {
    guard.synchronizeStream(guard.getStream(device));
  }
}

}  // namespace tapeline
