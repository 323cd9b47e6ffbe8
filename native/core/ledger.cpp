#include "core/ledger.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

namespace tapeline {
namespace {

constexpr uint64_t kLedgerMagic = 0x31'52'45'47'44'45'4c'54;  // "TLEDGER1"
constexpr size_t kMostEntries = 1 << 16;
// As in layout.py.
constexpr std::string_view kProcessSuffix = ".tapeline", kLedgerSuffix = ".tapeline-job";
constexpr char kKinetoEnding[] = "-kineto";

// These names are what gets removed, so anything else makes the entry a free one.
bool names_process_file(const Ledger::Entry& entry) {
  const std::string_view name(entry.file, strnlen(entry.file, sizeof entry.file));
  return name.size() < sizeof entry.file && name.ends_with(kProcessSuffix) &&
         name.find('/') == name.npos;
}

}  // namespace

// The lock is the folder's, because every filesystem can lock a folder within one host.
Ledger::Ledger(const std::string& path, os::File::Mode mode, const Job& known)
    : job{},
      folder_(path.substr(0, path.rfind('/') + 1)),
      lock_(folder_, os::File::Mode::kRead),
      file_(path, mode),
      lacks_descriptors_(lock_.error() == EMFILE || file_.error() == EMFILE ||
                         os::File("/proc", os::File::Mode::kRead).error() == EMFILE) {
  if (lacks_descriptors_) return;
  // Its holder may have been stopped by a signal, and must not hold up the others for good.
  const int64_t deadline_ns = os::monotonic_ns() + 2'000'000'000;
  while (lock_.try_lock() == EWOULDBLOCK && os::monotonic_ns() < deadline_ns) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  if (file_.read(&job, sizeof job) == sizeof job && job.magic == kLedgerMagic) {
    entries_.resize(std::min(file_.size() / sizeof(Entry), kMostEntries));
    file_.read(entries_.data(), entries_.size() * sizeof(Entry), sizeof job);
    as_read_ = entries_;
    for (Entry& entry : entries_) {
      if (!names_process_file(entry)) entry = {};
    }
  } else {
    job = known;
    job.magic = kLedgerMagic;
  }
  if (job.free_at_start) return;
  job.start_ns = os::monotonic_ns();
  // Files in memory count against the job's limit, however large their filesystem says it is.
  job.free_at_start = free_bytes();
  if (lock_.is_in_memory()) job.free_at_start = std::min(free_bytes(), os::most_memory_bytes());
}

Ledger::~Ledger() {
  if (lacks_descriptors_) return;
  file_.write({os::bytes_of(job)}, 0);
  for (size_t index = 0; index < entries_.size(); ++index) {
    const std::string_view entry = os::bytes_of(entries_[index]);
    if (index < as_read_.size() && entry == os::bytes_of(as_read_[index])) continue;
    file_.write({entry}, sizeof job + index * sizeof(Entry));
  }
  lock_.unlock();  // closing would not do, if another thread has forked meanwhile
}

Ledger::Entry& Ledger::entry_of(std::string_view file) {
  const auto named = [&](std::string_view name) {
    return std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.file == name; });
  };
  if (const auto known = named(file); known != entries_.end()) return *known;
  const auto unused = named("");
  Entry& entry = unused == entries_.end() ? entries_.emplace_back() : *unused;
  file.copy(entry.file, sizeof entry.file - 1);
  entry.process = os::mark_of_process();
  return entry;
}

void Ledger::find_ended(const Entry& mine) {
  for (Entry& entry : entries_) {
    if (!*entry.file || entry.ended_ns || &entry == &mine) continue;
    // Of another container's processes nothing can be seen from here.
    const ProcessMark& process = entry.process;
    if (!process.boot || process.pid_namespace != mine.process.pid_namespace) continue;
    if (process != mine.process && !os::has_ended(process)) continue;
    entry.ended_ns = os::monotonic_ns();
    entry.bytes = os::status_of(folder_ + entry.file).bytes;
  }
}

Ledger::Entry* Ledger::first_ended() {
  Entry* first = nullptr;
  for (Entry& entry : entries_) {
    if (entry.ended_ns && (!first || entry.ended_ns < first->ended_ns)) first = &entry;
  }
  return first;
}

void Ledger::remove_files_of(Entry& entry) {
  os::remove(folder_ + entry.file);
  if (entry.bytes_beside) os::remove(folder_ + entry.file + kKinetoEnding);
  entry = {};
  ++job.dropped_files;
}

void Ledger::count_hosts() {
  const int64_t time_ns = os::monotonic_ns();
  if (job.hosts && time_ns - job.hosts_counted_ns < 1'000'000'000) return;
  job.hosts = std::max<uint64_t>({job.hosts, os::count_files(folder_, kLedgerSuffix), 1});
  job.hosts_counted_ns = time_ns;
}

Ledger::Totals Ledger::totals() const {
  Totals totals{};
  totals.bytes = totals.bytes_alive = sizeof job + entries_.size() * sizeof(Entry);
  for (const Entry& entry : entries_) {
    if (!*entry.file) continue;
    totals.bytes += entry.all_bytes();
    if (!entry.ended_ns) totals.bytes_alive += entry.all_bytes();
    ++(entry.ended_ns ? totals.ended : totals.alive);
  }
  return totals;
}

}  // namespace tapeline
