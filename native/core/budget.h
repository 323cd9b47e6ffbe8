// How large a process's file may grow, given the job's other processes and the disk.
//
// A file never shrinks, so under the job's bound no process may take more than two thirds of what
// the others have left. That leaves room for those that start later. The files of processes that
// have ended are removed when their room is needed, oldest first, as a ring drops its oldest
// events.
#pragma once

#include <atomic>

#include "core/ledger.h"

namespace tapeline {

// As in layout.py.
enum class Limit {
  kJobBound,  // a share of the job's bound; keeps the latest events
  kRing,      // a size for each process; keeps the latest events
  kMaxSize,   // a size for each process; keeps the first events
  kUnlimited,
};

// One thread at a time, but for `is_nearly_full`.
class Budget {
 public:
  Budget(Limit limit, uint64_t limit_bytes, std::string ledger, std::string_view path);

  struct Request {
    uint64_t held, wanted;
    int64_t oldest_event_ns;  // files that ended before it go before the process's own events do
  };
  struct Grant {
    uint64_t bytes;         // no less than was held
    uint64_t likely_bytes;  // how far the file can expect to grow
  };
  Grant ask(const Request& request);
  // For a file beside the process's own.
  bool ask_beside(Request request, uint64_t bytes);
  void leave(uint64_t file_bytes);

  bool is_nearly_full(uint64_t free_bytes) const { return free_bytes < nearly_full_bytes_; }
  const Ledger::Job& job() const { return job_; }

 private:
  template <class Work>
  void visit_ledger(os::File::Mode mode, Work work);
  Grant grant(Ledger& ledger, const Request& request, uint64_t beside);

  const Limit limit_;
  const uint64_t limit_bytes_;
  const std::string ledger_, file_;
  Ledger::Job job_{};
  std::atomic<uint64_t> nearly_full_bytes_{0};
};

}  // namespace tapeline
