// What a process's file is asked to be.
#pragma once

#include <string>

#include "core/budget.h"

namespace tapeline {

struct TapeOptions {
  std::string path;
  std::string ledger = {};
  // The file of the process that this one was forked from. This tape ends when that one is stopped.
  std::string leader = {};
  Limit limit = Limit::kUnlimited;
  uint64_t limit_bytes = 0;  // for a limit that is a size
  bool is_remote = false;
  bool is_paused = false;
  Id first_id = 1;
};

}  // namespace tapeline
