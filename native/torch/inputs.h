// An operator's inputs, as a key on every call and as JSON the first time that the key is seen.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <cstdio>
#include <string>

#include "core/hash.h"
#include "torch/versions.h"

namespace tapeline {

using Inputs = c10::ArrayRef<const c10::IValue>;

inline Inputs items_of(const c10::IValue& list) {
  return Inputs(list.toListRef().data(), list.toListRef().size());
}

// Feeds `sink` one call of tensor(), list() or other() per input.
template <class Sink>
[[gnu::always_inline]] inline void visit_inputs(Inputs inputs, Sink& sink) {
  for (const c10::IValue& input : inputs) {
    if (input.isTensor()) {
      sink.tensor(*input.toTensor().unsafeGetTensorImpl());
    } else if (input.isList() && !input.toListRef().empty() && input.toListRef()[0].isTensor()) {
      sink.list(items_of(input));
    } else {
      sink.other();
    }
  }
}

// Nested tensors and those with symbolic sizes throw, or call into Python, when asked for sizes.
// The stored sizes can be read without a virtual call, but only by a subclass.
struct StoredSizes : c10::TensorImpl {
  static bool exist(const c10::TensorImpl& tensor) {
    return !tensor.has_symbolic_sizes_strides() && !tensor.is_nested();
  }
  static c10::IntArrayRef of(const c10::TensorImpl& tensor) {
    if (!exist(tensor)) return {};
    return (tensor.*&StoredSizes::sizes_and_strides_).sizes_arrayref();
  }
  static bool defined(const c10::TensorImpl& tensor) {
    return &tensor != c10::UndefinedTensorImpl::singleton();
  }
};

struct InputKey {
  uint64_t key;

  void tensor(const c10::TensorImpl& tensor) {
    if (!StoredSizes::defined(tensor)) return other();
    const c10::IntArrayRef sizes = StoredSizes::of(tensor);
    // A chain of its own for each tensor, so that the processor can work on several at once.
    uint64_t shape = sizes.size() << 16 | static_cast<uint64_t>(dtype_of(tensor)) << 8;
    for (const int64_t size : sizes) shape = mix(shape, static_cast<uint64_t>(size));
    key = mix(key, shape);
  }
  [[gnu::noinline]] void list(Inputs items) {
    key = mix(key, uint64_t{items.size() << 8 | 2});
    visit_inputs(items, *this);
  }
  void other() { ++key; }
};

// Shapes as in torch's profiler: `[]` for what is not a tensor, and one level deeper for a list.
struct InputJson {
  std::string shapes = "[", dtypes = "[";

  void tensor(const c10::TensorImpl& tensor) {
    if (!StoredSizes::defined(tensor)) return other();
    shapes += '[';
    for (const int64_t size : StoredSizes::of(tensor)) shapes += std::to_string(size) + ',';
    close(shapes) += ',';
    dtypes += '"' + std::string(c10::toString(dtype_of(tensor))) + "\",";
  }
  [[gnu::noinline]] void list(Inputs items) {
    shapes += '[';
    dtypes += '[';
    visit_inputs(items, *this);
    close(shapes) += ',';
    close(dtypes) += ',';
  }
  void other() {
    shapes += "[],";
    dtypes += "null,";
  }

  static std::string& close(std::string& list) {
    if (list.back() == ',') list.pop_back();
    return list += ']';
  }
};

inline std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char byte : text) {
    if (byte < 0x20 || byte == '"' || byte == '\\') {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", byte);
      json += escape;
    } else {
      json += byte;
    }
  }
  return json + '"';
}

// The integers and flags among the inputs, by position; null for the rest.
inline std::string settings_json(Inputs inputs) {
  std::string json = "[";
  for (const c10::IValue& input : inputs) {
    if (input.isInt()) {
      json += std::to_string(input.toInt());
    } else if (input.isBool()) {
      json += input.toBool() ? "true" : "false";
    } else if (input.isList()) {
      json += settings_json(items_of(input));
    } else {
      json += "null";
    }
    json += ',';
  }
  return InputJson::close(json);
}

}  // namespace tapeline
