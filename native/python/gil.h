// Where the GIL is in memory, which tells a wait for it from a wait for any other lock.
#pragma once

#include <optional>

#include "python/cpython.h"

namespace tapeline {

class Gil {
 public:
  // Needs the GIL. Nothing if this Python does not keep it where its headers said.
  static std::optional<Gil> find();

  bool contains(const void* address) const;
  bool is_held_by(const PyThreadState* thread) const;

 private:
  explicit Gil(const void* state) : state_(static_cast<const char*>(state)) {}

  const char* state_;
};

}  // namespace tapeline
