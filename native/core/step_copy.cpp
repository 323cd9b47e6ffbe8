#include "core/step_copy.h"

#include <algorithm>
#include <set>

#include "core/clock.h"
#include "gpu/format.h"

namespace tapeline {
namespace {

class Copier {
 public:
  Copier(const StepRecord& step, Contents& contents, size_t most_bytes)
      : start_(step.start), end_(step.end), contents_(contents), most_bytes_(most_bytes) {}

  std::optional<StepCopy> copy(const Carryover& carryover, Tick horizon) {
    if (least_bytes() > most_bytes_) return std::nullopt;
    // Up to the next stretch, so that there is an anchor after the end too.
    notes_ = carryover.notes();
    for (const Chunk* chunk : contents_.chunks(ChunkKind::kNotes, contents_.start_after(end_, 1))) {
      each_note(contents_.read(*chunk), [&](NoteView note) { notes_ += note.bytes; });
    }
    copy_spans();
    copy_moments<PointRecord>(ChunkKind::kPoints, [&](const PointRecord& point) {
      ids_.insert({point.label, point.stack});
    });
    copy_moments<SampleRecord>(ChunkKind::kSamples, [&](const SampleRecord& sample) {
      ids_.insert({sample.stack, sample.library});
      tids_.insert(sample.tid);
    });
    copy_moments<AllocationRecord>(ChunkKind::kAllocations, [&](const AllocationRecord& block) {
      ids_.insert(Id{block.stack});
    });
    copy_moments<FreeRecord>(ChunkKind::kFrees, [](const FreeRecord&) {});
    copy_moments<CoreUseRecord>(ChunkKind::kCoreUse, [](const CoreUseRecord&) {});
    copy_device_work(copy_anchors());
    if (is_too_large()) return std::nullopt;
    copy_state(carryover, horizon);
    return is_too_large() ? std::nullopt : std::optional(std::move(copy_));
  }

 private:
  bool is_within(Tick tick) const { return start_ <= tick && tick < end_; }
  bool is_too_large() const { return copy_.bundle.bytes() > most_bytes_; }

  // From the headers alone, so that a ring whose steps are all too large does not read them all.
  size_t least_bytes() {
    size_t bytes = 0;
    for (const ChunkKind kind : {ChunkKind::kSpans, ChunkKind::kAllocations, ChunkKind::kFrees}) {
      for (const Chunk* chunk : contents_.chunks(kind, end_)) {
        const ChunkHeader head = contents_.head_of(*chunk);
        if (is_within(head.first_tick) && is_within(head.last_tick)) bytes += head.used;
      }
    }
    return bytes;
  }

  template <class Record, class Visit>
  void each_near(ChunkKind kind, Tick from, Tick to, Visit visit) {
    // A span is written when it ends, however much later.
    for (const Chunk* chunk : contents_.chunks(kind, kind == ChunkKind::kSpans ? ~Tick{0} : to)) {
      const ChunkHeader head = contents_.head_of(*chunk);
      if (head.last_tick && (head.last_tick < from || head.first_tick >= to)) continue;
      if (is_too_large()) return;
      each_record<Record>(contents_.read(*chunk),
                          [&](const Record& record) { visit(chunk->head.lane, record); });
    }
  }

  template <class Record, class Visit>
  void copy_moments(ChunkKind kind, Visit on_copied) {
    each_near<Record>(kind, start_, end_, [&](uint32_t lane, const Record& record) {
      if (!is_within(record.tick)) return;
      add(kind, lane, record);
      on_copied(record);
    });
  }

  template <class Record>
  void add(ChunkKind kind, uint32_t lane, const Record& record) {
    copy_.bundle.add(kind, lane, record);
    lanes_.insert(lane);
  }

  void copy_spans() {
    // The slots first, so that a span that ends meanwhile is found in one place or in both.
    std::map<std::pair<uint32_t, Tick>, SpanRecord> open;
    const Tick resumed = contents_.resume_before(start_);
    for (const Chunk* chunk : contents_.chunks(ChunkKind::kOpenSpans, end_)) {
      // A lane that has ended since then says no more than that its spans outlasted the step.
      const Tick present = chunk->is_released ? end_ : now();
      each_record<OpenSpanRecord>(contents_.read(*chunk), [&](const OpenSpanRecord& slot) {
        if (slot.start <= resumed || slot.start >= end_) return;
        open[{chunk->head.lane, slot.start}] = as_span(slot, present);
      });
    }
    const auto copy_span = [&](uint32_t lane, const SpanRecord& span) {
      const Tick end = span.start + span.duration;
      if (end < start_ || span.start >= end_) return;
      const bool is_inside = is_within(span.start) && is_within(end);
      add(is_inside ? ChunkKind::kSpans : ChunkKind::kCrossingSpans, lane, span);
      ids_.insert({Id{span.label}, Id{span.stack}});
      if (span.link && is_within(span.start)) links_.emplace(uint32_t{span.link}, Id{span.label});
    };
    each_near<SpanRecord>(ChunkKind::kSpans, start_, end_, [&](uint32_t lane, SpanRecord span) {
      if (!open.empty()) open.erase({lane, Tick{span.start}});
      copy_span(lane, span);
    });
    for (const auto& [key, span] : open) copy_span(key.first, span);
  }

  static SpanRecord as_span(const OpenSpanRecord& slot, Tick present) {
    const Tick end = std::max(slot.start, slot.ended ? slot.ended : present);
    Tick covered = slot.covered;
    if (slot.open_children && end > slot.covered_since) covered += end - slot.covered_since;
    const uint64_t flags = slot.flags | kOverlaps | (slot.ended ? 0 : uint32_t{kUnfinished});
    return {slot.start,       slot.parent_start,
            end - slot.start, flags << kSpanFlagShift | std::min(covered, end - slot.start),
            slot.label,       slot.stack,
            slot.link};
  }

  // Those in the step, and the nearest on either side. Returns them by tick.
  std::map<Tick, NoteView> copy_anchors() {
    std::map<Tick, NoteView> anchors;
    each_note(notes_, [&](NoteView note) {
      if (note.kind() == NoteKind::kAnchor) anchors[note.number(0)] = note;
    });
    auto first = anchors.lower_bound(start_), last = anchors.lower_bound(end_);
    if (first != anchors.begin()) --first;
    if (last != anchors.end()) ++last;
    for (; first != last; ++first) copy_.bundle.add_notes(first->second.bytes);
    return anchors;
  }

  // What the step launched, and what ran during it. Records come late, and have another clock.
  void copy_device_work(const std::map<Tick, NoteView>& anchors) {
    const auto chunks = contents_.chunks(ChunkKind::kDeviceWork, contents_.start_after(end_, 2));
    if (chunks.empty()) return;
    std::unordered_set<Id> runtime_calls;
    each_note(notes_, [&](NoteView note) {
      if (note.kind() == NoteKind::kLabel && LabelKind(note.number(1)) == gpu::kRuntimeCall) {
        runtime_calls.insert(note.number(0));
      }
    });
    std::erase_if(links_, [&](const auto& link) { return !runtime_calls.contains(link.second); });
    const int64_t start_ns = monotonic_ns_at(start_, anchors);
    const int64_t end_ns = monotonic_ns_at(end_, anchors);
    for (const Chunk* chunk : chunks) {
      each_record<gpu::WorkRecord>(contents_.read(*chunk), [&](const gpu::WorkRecord& work) {
        const auto link = links_.lower_bound({uint32_t{work.launcher}, 0});
        const bool is_launched = work.launcher_start
                                     ? is_within(work.launcher_start)
                                     : link != links_.end() && link->first == work.launcher;
        if (is_launched || (start_ns <= work.start_ns && work.start_ns < end_ns)) {
          add(ChunkKind::kDeviceWork, chunk->head.lane, work);
          ids_.insert({Id{work.label}, Id{work.stream}});
        }
      });
    }
  }

  static int64_t monotonic_ns_at(Tick tick, const std::map<Tick, NoteView>& anchors) {
    const Anchor first = calibration_anchor();
    Anchor near = take_anchor();
    const double rate = double(near.monotonic_ns - first.monotonic_ns) / (near.tick - first.tick);
    if (const auto next = anchors.lower_bound(tick); next != anchors.end()) {
      near = {next->first, next->second.number(1), 0};
    }
    return near.monotonic_ns - int64_t(int64_t(near.tick - tick) * rate);
  }

  // What a ring would restate if its horizon were the step's start, and the notes from then on.
  void copy_state(Carryover state, Tick horizon) {
    for (const ChunkKind kind : {ChunkKind::kAllocations, ChunkKind::kFrees}) {
      for (const Chunk* chunk : contents_.chunks(kind, start_)) {
        const auto add =
            kind == ChunkKind::kFrees ? &Carryover::add_frees : &Carryover::add_allocations;
        (state.*add)(contents_.read(*chunk), horizon, start_);
      }
    }
    state.settle(contents_.resume_before(start_), ~size_t{0});
    for (const AllocationRecord& block : state.allocations()) {
      copy_.bundle.add(ChunkKind::kAllocations, kRestatedLane, block);
    }

    std::string earlier, during;
    each_note(notes_, [&](NoteView note) {
      const NoteKind kind = note.kind();
      const Tick tick = kind == NoteKind::kThread ? note.number(1)
                        : kind == NoteKind::kRole ? note.number(0)
                                                  : 0;
      if (tick >= end_) return;
      (tick < start_ ? earlier : during) += note.bytes;
      if (tick < start_) return;
      if (kind == NoteKind::kRole) ids_.insert(note.number(3));
      if (kind == NoteKind::kThread) tids_.insert(note.number(0));
    });
    each_note(earlier, [&](NoteView note) {
      if (note.kind() == NoteKind::kThread && tids_.contains(note.number(0))) {
        lanes_.insert(note.number(2));
      }
    });
    std::map<int64_t, NoteView> names;
    each_note(notes_, [&](NoteView note) {
      if (note.kind() == NoteKind::kThreadName && tids_.contains(note.number(0))) {
        names[note.number(0)] = note;
      }
    });
    state.keep_notes(earlier, {ids_.begin(), ids_.end()}, lanes_);
    copy_.bundle.add_notes(state.notes());
    copy_.bundle.add_notes(during);
    for (const auto& [tid, name] : names) copy_.bundle.add_notes(name.bytes);
    copy_.ids = state.take_ids();
  }

  const Tick start_, end_;
  Contents& contents_;
  const size_t most_bytes_;
  StepCopy copy_;
  std::string notes_;
  std::unordered_set<Id> ids_;
  std::unordered_set<uint32_t> lanes_, tids_;
  std::set<std::pair<uint32_t, Id>> links_;  // with their spans' labels
};

}  // namespace

std::optional<StepCopy> copy_step(const StepRecord& step, Contents& contents,
                                  const Carryover& carryover, Tick horizon, size_t most_bytes) {
  return Copier(step, contents, most_bytes).copy(carryover, horizon);
}

}  // namespace tapeline
