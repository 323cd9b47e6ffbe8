// Which file holds the machine code at an address.
//
// It asks /proc and not the loader, whose lock is held for as long as a library takes to load, and
// would stay held in a child that is forked meanwhile.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tapeline::kernel {

class CodeFiles {
 public:
  // Null if no file is known to. Valid until the next call.
  const std::string* file_at(const void* address);

 private:
  struct Mapping {
    uintptr_t start, end;
    std::string file;
  };

  const std::string* find(uintptr_t address) const;
  void read_mappings();

  std::vector<Mapping> mappings_;
  int64_t next_reading_ns_ = 0;
};

}  // namespace tapeline::kernel
