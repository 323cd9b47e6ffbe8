// Another thread's frames, as they were at about one moment.
#pragma once

#include <algorithm>

#include "core/os.h"
#include "python/cpython.h"

namespace tapeline {

struct FramePosition {
  const cpython::Frame* frame;
  const PyCodeObject* code;
  const void* instruction;
  const void* first_local;
};

// A thread's frames lie next to each other, so a few whole pages are quicker to read than each
// frame on its own, and closer to one moment.
class Snapshot {
 public:
  void clear() { used_ = 0; }

  template <class Value>
  bool read(Value& value, const void* from) {
    auto address = reinterpret_cast<uintptr_t>(from);
    auto* into = reinterpret_cast<char*>(&value);
    for (size_t left = sizeof value; left;) {
      const size_t offset = address % kPageBytes, bytes = std::min(left, kPageBytes - offset);
      const char* page = page_at(address - offset);
      if (!page) return false;
      into = std::copy_n(page + offset, bytes, into);
      address += bytes;
      left -= bytes;
    }
    return true;
  }

 private:
  static constexpr size_t kPageBytes = 4096, kPages = 16;

  const char* page_at(uintptr_t address) {
    for (size_t index = 0; index < std::min(used_, kPages); ++index) {
      if (addresses_[index] == address) return pages_[index];
    }
    const size_t index = used_++ % kPages;
    const bool ok = os::read_memory(pages_[index], reinterpret_cast<void*>(address), kPageBytes);
    addresses_[index] = ok ? address : 1;
    return ok ? pages_[index] : nullptr;
  }

  size_t used_ = 0;
  uintptr_t addresses_[kPages];
  char pages_[kPages][kPageBytes];
};

}  // namespace tapeline
