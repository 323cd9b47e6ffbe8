#include "core/budget.h"

#include <algorithm>

namespace tapeline {
namespace {

// As in docs/long-jobs.md.
constexpr uint64_t kMostPerHost = 4'000'000'000, kShareOfFree = 10, kMostEndedFiles = 10'000;
constexpr uint64_t kNoLimit = uint64_t{1} << 60;

uint64_t less(uint64_t from, uint64_t taken) { return from - std::min(from, taken); }

}  // namespace

Budget::Budget(Limit limit, uint64_t limit_bytes, std::string ledger, std::string_view path)
    : limit_(limit),
      limit_bytes_(limit_bytes),
      ledger_(std::move(ledger)),
      file_(path.substr(path.rfind('/') + 1)) {}

template <class Work>
void Budget::visit_ledger(os::File::Mode mode, Work work) {
  os::with_descriptors([&] {
    Ledger ledger(ledger_, mode, job_);
    if (ledger.lacks_descriptors()) return EMFILE;
    work(ledger);
    job_ = ledger.job;
    return 0;
  });
}

Budget::Grant Budget::ask(const Request& request) {
  if (limit_ == Limit::kUnlimited) return {kNoLimit, kNoLimit};
  Grant granted{request.held, request.held};
  visit_ledger(os::File::Mode::kUpdateOrCreate, [&](Ledger& ledger) {
    granted = grant(ledger, request, 0);
    ledger.entry_of(file_).bytes = granted.bytes;
  });
  return granted;
}

bool Budget::ask_beside(Request request, uint64_t bytes) {
  if (limit_ == Limit::kUnlimited) return true;
  request.wanted = request.held;
  bool is_granted = false;
  visit_ledger(os::File::Mode::kUpdateOrCreate, [&](Ledger& ledger) {
    is_granted = grant(ledger, request, bytes).bytes >= request.held + bytes;
    if (is_granted) ledger.entry_of(file_).bytes_beside += bytes;
  });
  return is_granted;
}

Budget::Grant Budget::grant(Ledger& ledger, const Request& request, uint64_t beside) {
  Ledger::Entry& mine = ledger.entry_of(file_);
  mine.bytes = request.held;
  mine.ended_ns = 0;  // whatever another process made of it
  ledger.find_ended(mine);
  ledger.count_hosts();
  Ledger::Job& job = ledger.job;
  Ledger::Totals totals = ledger.totals();
  job.most_alive = std::max(job.most_alive, totals.alive);
  const uint64_t tenth = job.free_at_start / kShareOfFree;
  const uint64_t bound = std::min(tenth / job.hosts, kMostPerHost);

  // The most for this process, if the host's files take `bytes` now.
  const auto most_beside = [&](uint64_t bytes) {
    const uint64_t others = less(bytes, mine.all_bytes());
    uint64_t most = limit_bytes_;
    if (limit_ == Limit::kJobBound) most = less(bound, others) / 3 * 2;
    // The processes that have ended share one more ring.
    if (limit_ == Limit::kRing) most = std::min(most, less((job.most_alive + 1) * most, others));
    return less(most, mine.bytes_beside);
  };
  // On a nearly full disk, a file gets only what others give up.
  nearly_full_bytes_ = tenth;
  const uint64_t free = ledger.free_bytes();
  const bool is_full = is_nearly_full(less(free, beside));
  uint64_t freed = 0;
  const auto most = [&] {
    return std::min(most_beside(totals.bytes - freed), is_full ? request.held + freed : kNoLimit);
  };

  const uint64_t wanted = request.wanted + beside;
  const uint64_t attainable = std::min(wanted, most_beside(totals.bytes_alive));
  const bool is_small = request.held < (is_full ? totals.bytes : bound) / totals.alive / 2;
  for (Ledger::Entry* ended; limit_ != Limit::kMaxSize && (ended = ledger.first_ended());) {
    const bool goes_first =
        limit_ == Limit::kRing || is_small || ended->ended_ns < request.oldest_event_ns;
    if ((most() >= attainable || !goes_first) && totals.ended <= kMostEndedFiles) break;
    freed += ended->all_bytes();
    --totals.ended;
    ledger.remove_files_of(*ended);
  }

  uint64_t likely = most_beside(totals.bytes_alive);
  if (limit_ == Limit::kJobBound) likely = std::min(likely, bound / totals.alive);
  // But a new process needs a few pages, if only to say so.
  const uint64_t least = std::min({wanted, most_beside(totals.bytes - freed), free / kShareOfFree});
  const uint64_t bytes = std::max(std::min(wanted, most()), request.held ? request.held : least);
  return {bytes, bytes < wanted ? bytes : std::max(likely, bytes)};
}

void Budget::leave(uint64_t file_bytes) {
  if (limit_ == Limit::kUnlimited) return;
  visit_ledger(os::File::Mode::kUpdate, [&](Ledger& ledger) {
    Ledger::Entry& mine = ledger.entry_of(file_);
    mine.bytes = file_bytes;
    mine.ended_ns = os::monotonic_ns();
    if (!file_bytes) ledger.remove_files_of(mine);  // it had no room for a header
  });
}

}  // namespace tapeline
