// Memory that records are stored into. Forked children do not inherit it.
//
// A store into a mapped file raises SIGBUS once the file was truncated, or its disk has failed. A
// handler then puts plain memory in the mapping's place, so that the store and the program go on.
#pragma once

#include <atomic>

#include "core/os.h"

namespace tapeline {

class Mapping {
 public:
  Mapping() = default;
  ~Mapping() { reset(); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  // Both return 0 or an errno. `has_faulted` is set if the file is lost, and must outlive this.
  int map(const os::File& file, uint64_t offset, size_t bytes, std::atomic<bool>& has_faulted);
  int allocate(size_t bytes);
  void reset();

  char* data() const { return data_; }

  struct Guard;

 private:
  char* data_ = nullptr;
  size_t bytes_ = 0;
  Guard* guard_ = nullptr;
};

// Puts the handler first again. faulthandler and DataLoader workers install their own, which then
// get every SIGBUS that is not about a mapping of ours.
void guard_mappings();

}  // namespace tapeline
