#include "core/lane.h"

#include <algorithm>
#include <utility>

#include "core/os.h"

namespace tapeline {

Lane::Lane(std::shared_ptr<Tape> tape, uint32_t number, uint64_t generation)
    : tape_(tape),
      spans_(*tape, ChunkKind::kSpans, number),
      slots_(*tape, ChunkKind::kOpenSpans, number, Updates::kInPlace),
      notes_(*tape, ChunkKind::kNotes, number),
      points_(*tape, ChunkKind::kPoints, number),
      number_(number),
      generation_(generation),
      created_(now()),
      samples(*tape_, ChunkKind::kSamples, number),
      line_counts(*tape_, ChunkKind::kLineCounts, number, Updates::kInPlace),
      allocations(*tape_, ChunkKind::kAllocations, number),
      frees(*tape_, ChunkKind::kFrees, number),
      core_use(*tape_, ChunkKind::kCoreUse, number),
      awaits(*tape_, ChunkKind::kAwaits, number),
      device_work(*tape_, ChunkKind::kDeviceWork, number) {}

void Lane::give_to_calling_thread() {
  // What the last thread left open stays open in the file, but encloses nothing from now on.
  top_ = nullptr;
  owned_.clear();
  has_owners_ = false;
  model_call = 0;
  handover = {};
  thread_is_named = false;
  const uint32_t tid = os::thread_id();
  latest_ = std::max(latest_ + 1, now());
  note(NoteKind::kThread, {tid, static_cast<int64_t>(latest_), number_}, {os::thread_name(tid)});
}

void Lane::forget_definitions() {
  interned_ = {};
  ++forgettings_;
}

bool Lane::note(NoteKind kind, Numbers numbers, Texts texts) {
  if (is_lasting(kind)) return tape_->note(kind, numbers, texts);
  return write_note(notes_, kind, 0, numbers, texts);
}

Id Lane::define(uint64_t key, NoteKind kind, Numbers numbers, Texts texts) {
  const Id id = tape_->next_id();
  ++definitions_;
  if (!write_note(notes_, kind, id, numbers, texts)) return 0;
  remember(key, id);
  return id;
}

Id Lane::define_label(uint64_t key, LabelKind kind, std::string_view name, std::string_view shapes,
                      std::string_view dtypes, std::string_view args) {
  const size_t longest = tape_->longest_text();
  if (std::max({name.size(), shapes.size(), dtypes.size(), args.size()}) > longest) {
    tape_->count(Loss::kTextCut);
    name = name.substr(0, longest);
    // Half of a JSON value is no use.
    if (std::max(shapes.size(), dtypes.size()) > longest) shapes = dtypes = {};
    if (args.size() > longest) args = {};
  }
  return define(key, NoteKind::kLabel, {static_cast<int64_t>(kind)}, {name, shapes, dtypes, args});
}

void Lane::write_anchor(Tick tick) {
  // Often at first, so that a reader never extrapolates far; then about once a second.
  constexpr Tick kShortest = 1 << 21, kLongest = Tick{1} << 31;
  next_anchor_ = tick + std::clamp(tick - created_, kShortest, kLongest);
  const Anchor anchor = take_anchor();
  note(NoteKind::kAnchor, {static_cast<int64_t>(anchor.tick), anchor.monotonic_ns, anchor.wall_ns});
}

void Lane::point(Id label, Id stack, double value) {
  if (!label) return;
  latest_ = std::max(latest_, now());
  points_.append(PointRecord{latest_, value, label, stack});
  keep_time(latest_);
}

bool Lane::add_slot() {
  if (all_slots_.size() == kMostOpenSpans) {
    tape_->count(Loss::kTooManyOpenSpans);
    return false;
  }
  OpenSpanRecord* record = slots_.append(OpenSpanRecord{});
  if (!record) return false;
  if (!published_latest_) published_latest_ = &slots_.head()->latest;
  free_ = &all_slots_.emplace_back();
  free_->record = record;
  return true;
}

OpenSpan* Lane::top_of(const void* owner) const {
  const auto found = owned_.find(owner);
  return found == owned_.end() ? nullptr : found->second;
}

void Lane::push_aside(OpenSpan* span) {
  span->below = span->detached ? nullptr : std::exchange(owned_[span->owner], span);
  has_owners_ = !owned_.empty();
}

void Lane::unlink(OpenSpan* span) {
  if (span->detached) return;
  const auto owner = owned_.find(span->owner);
  if (span->owner && owner == owned_.end()) return;
  OpenSpan** link = span->owner ? &owner->second : &top_;
  while (*link && *link != span) link = &(*link)->below;
  if (*link) *link = span->below;
  if (span->owner && !owner->second) owned_.erase(owner);
  has_owners_ = !owned_.empty();
}

void Lane::end_from_elsewhere(OpenSpan* span, Tick tick) {
  span->record->ended = tick;
  __atomic_store_n(&span->ended, tick, __ATOMIC_RELEASE);
  has_foreign_ends_.store(true, std::memory_order_release);
}

void Lane::collect_foreign_ends() {
  has_foreign_ends_.exchange(false, std::memory_order_acquire);
  std::vector<std::pair<Tick, OpenSpan*>> ended;
  for (OpenSpan& span : all_slots_) {
    const Tick tick = __atomic_load_n(&span.ended, __ATOMIC_ACQUIRE);
    if (tick && span.start) ended.emplace_back(std::max(tick, span.start), &span);
  }
  std::sort(ended.begin(), ended.end());
  for (const auto& [tick, span] : ended) {
    finish(span, tick);
    span->ended = 0;
    if (!span->start) span->record->ended = 0;
  }
}

}  // namespace tapeline
