// What each process of a job has taken of the disk on one host. It is a small file in the tape,
// which the launcher makes and removes. An object holds the lock on it, and saves it when it goes.
#pragma once

#include <string>
#include <vector>

#include "core/format.h"
#include "core/os.h"

namespace tapeline {

class Ledger {
 public:
  struct Job {
    uint64_t magic;
    uint64_t free_at_start;
    int64_t start_ns;  // on the monotonic clock
    uint64_t hosts;    // the most that have shared the tape at once
    int64_t hosts_counted_ns;
    uint64_t most_alive;
    uint64_t dropped_files;
  };

  struct Entry {
    char file[128];  // its name; empty in an entry that is free
    ProcessMark process;
    uint64_t bytes;         // that its file may take, or took
    uint64_t bytes_beside;  // of files whose names begin with its own
    int64_t ended_ns;       // on the monotonic clock; 0 while it lives

    uint64_t all_bytes() const { return bytes + bytes_beside; }
  };

  // A ledger that is missing or damaged starts again from `known`. One that cannot be written
  // works in memory, for this process alone.
  Ledger(const std::string& path, os::File::Mode mode, const Job& known);
  ~Ledger();

  // Then it knows nothing of the others, and must not be used.
  bool lacks_descriptors() const { return lacks_descriptors_; }
  // Adds it if it is new. Valid until the next call.
  Entry& entry_of(std::string_view file);
  // Finds the processes that were killed, or have become another program.
  void find_ended(const Entry& mine);
  Entry* first_ended();
  void remove_files_of(Entry& entry);
  void count_hosts();
  uint64_t free_bytes() const { return lock_.free_bytes(); }

  struct Totals {
    uint64_t bytes, bytes_alive, alive, ended;
  };
  Totals totals() const;

  Job job;

 private:
  const std::string folder_;
  const os::File lock_, file_;
  const bool lacks_descriptors_;
  std::vector<Entry> entries_, as_read_;
};

}  // namespace tapeline
